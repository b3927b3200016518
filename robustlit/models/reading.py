"""Reading a model file as untrusted data."""

import hashlib
import pickle
import re
import warnings
import zipfile
from io import BytesIO
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from robustlit.errors import InputError
from robustlit.plugins.importing import blamed_on, search_last

MAX_MODEL_BYTES = 16 * 2**30

# What training scripts commonly save beside their weights. Each is read as a placeholder, and none is imported.
_BOOKKEEPING = {
    "argparse": "Namespace",
    "builtins": "dict float int list object str",
    "collections": "defaultdict",
    "datetime": "date datetime timedelta",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode StringNode",
    "pathlib": "PosixPath WindowsPath",
    "torch.torch_version": "TorchVersion",
    "types": "SimpleNamespace",
    "typing": "Any",
}


class NeedsTrust(InputError):
    def __init__(self, path: Path, what: str) -> None:
        super().__init__(
            f"{path} {what}, and loading that can run any code; "
            "use a state dict instead, or add model.trust=true if you trust the file"
        )


def read_model_file(path: Path, *, trust: bool = False) -> tuple[Any, str]:
    """A file's content, on the CPU, and its SHA-256. Without ``trust``, no code that it names is run.

    The file is read once, so the hash is of the very bytes that were loaded, even if training replaces it meanwhile.
    """
    data = _read_bytes(path)
    with blamed_on(f"{path} is cut off, damaged or not a model file"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _decode(data, path, trust=trust), hashlib.sha256(data).hexdigest()


def _read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise InputError(f"{path} is not a model file" if path.exists() else f"there is no model file {path}")
        _refuse_oversize(path.stat().st_size, path)
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _refuse_oversize(size: int, path: Path) -> None:
    if size > MAX_MODEL_BYTES:
        raise InputError(f"{path} holds more than the limit of {MAX_MODEL_BYTES / 2**30:g} GiB")


def _decode(data: bytes, path: Path, *, trust: bool) -> Any:
    if data[8:9] == b"{":
        return safetensors.torch.load(data)
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model; run git lfs pull")
    if not data.startswith((b"PK", b"\x80")):
        raise InputError(f"{path} is {'not a PyTorch or safetensors file' if data else 'empty'}")
    members = _verified_members(data, path) if data.startswith(b"PK") else set()
    if members & {"archive_format", "serialized_exported_program.json"}:
        # torch.export.load unpickles weights and example inputs without restriction, and evaluates shape expressions.
        if not trust:
            raise NeedsTrust(path, "is a torch.export program")
        return torch.export.load(BytesIO(data))
    if "constants.pkl" in members:
        if not trust:
            raise NeedsTrust(path, "is a TorchScript program")
        return torch.jit.load(BytesIO(data), map_location="cpu")
    return _unpickle(data, path, trust=trust)


def _verified_members(data: bytes, path: Path) -> set[str]:
    """The file names in an archive. torch reads past a failed checksum, and would return altered weights."""
    with zipfile.ZipFile(BytesIO(data)) as archive:
        members = archive.infolist()
        _refuse_oversize(sum(member.file_size for member in members), path)
        for member in members:
            if member.CRC:  # torch can be told to write none
                with archive.open(member) as stream:
                    while stream.read(2**22):
                        pass
    return {member.filename.rpartition("/")[2] for member in members}


class _Placeholder:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _unpickle(data: bytes, path: Path, *, trust: bool) -> Any:
    names = [f"{module}.{name}" for module, members in _BOOKKEEPING.items() for name in members.split()]
    try:
        with torch.serialization.safe_globals([(_Placeholder, name) for name in names]):
            return torch.load(BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not trust:
            named = re.search(r"GLOBAL ([\w.]{1,200})", str(error))
            what = f"holds a pickled {named[1]}" if named else "is pickled in a way that is not just tensors"
            raise NeedsTrust(path, what) from error
    search_last(Path.cwd())
    with blamed_on(f"cannot unpickle {path}; its classes must be importable"):
        return torch.load(BytesIO(data), map_location="cpu", weights_only=False)
