"""Fetching published sets on request. A set's folder appears only once all of it is verified and unpacked."""

import hashlib
import shutil
import tarfile
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen
from zipfile import BadZipFile, ZipFile

from filelock import FileLock

from robustlit.errors import InputError
from robustlit.files import replacing
from robustlit.progress import progress_bar

_TIMEOUT_SECONDS = 60


class Remote(NamedTuple):
    url: str
    checksum: str | None
    """``md5:...`` or ``sha256:...``. Only a zip may go without, since it checks each of its own members."""

    @property
    def file_name(self) -> str:
        return self.url.partition("?")[0].rpartition("/")[2]


def _zenodo(record: int, **md5: str) -> tuple[Remote, ...]:
    return tuple(Remote(f"https://zenodo.org/record/{record}/files/{name}.tar", f"md5:{md5[name]}") for name in md5)


_CIFAR10_1 = "https://github.com/modestyachts/CIFAR-10.1/blob/master/datasets/cifar10.1_v6_{}.npy?raw=true"
_BERKELEY = "https://people.eecs.berkeley.edu/~hendrycks"
REMOTES: dict[str, tuple[Remote, ...]] = {
    "mnist_c": (
        Remote(
            "https://zenodo.org/record/3239543/files/mnist_c.zip",
            "sha256:af9ee8c6a815870c7fdde5af84c7bf8db0bcfa1f41056db83871037fba70e493",
        ),
    ),
    "cifar10_c": (
        Remote(
            "https://zenodo.org/record/2535967/files/CIFAR-10-C.tar",
            "sha256:c72763e101c723b7c507b96205f7e938912a5d587376173b825850cf3cb876a7",
        ),
    ),
    "cifar100_c": (
        Remote("https://zenodo.org/record/3555552/files/CIFAR-100-C.tar", "md5:11f0ed0f1191edbf9fa23466ae6021d3"),
    ),
    "cinic10": (
        Remote(
            "https://datashare.ed.ac.uk/bitstream/handle/10283/3192/CINIC-10.tar.gz",
            "md5:6ee4d0c996905fe93221de577967a372",
        ),
    ),
    "cifar10_1": (
        Remote(_CIFAR10_1.format("data"), "sha256:2997188e5816f5bd545dc77771b6227828c28146049fcecf3fa10775474cacc6"),
        Remote(_CIFAR10_1.format("labels"), "sha256:ae40beda001693674edc94d925ee8268cfe68905f8f9aff800c8dcdfcd6c9448"),
    ),
    "imagenet_c": _zenodo(
        2235448,
        noise="e80562d7f6c3f8834afb1ecf27252745",
        blur="2d8e81fdd8e07fef67b9334fa635e45c",
        weather="33ffea4db4d93fe4a428c40a6ce0c25d",
        digital="89157860d7b10d5797849337ca2e5c03",
        extra="d492dfba5fc162d8ec2c3cd8ee672984",
    ),
    "imagenet_p": _zenodo(
        3565846,
        noise="619b37b5139ce764f77ce3bed3aee837",
        blur="869b2d2fb1604d1baa4316b5ecc9fdea",
        weather="a597ff6db8c6fb0dbcd6eb12ed620002",
        digital="8c1f73e4912812788e2fdb637cd55372",
    ),
    "imagenet_a": (Remote(f"{_BERKELEY}/imagenet-a.tar", "md5:c3e55429088dc681f30d81f4726b6595"),),
    "imagenet_r": (Remote(f"{_BERKELEY}/imagenet-r.tar", "md5:a61312130a589d0ca1a8fca1f2bd3337"),),
    "imagenet_sketch": (
        Remote("https://huggingface.co/datasets/songweig/imagenet_sketch/resolve/main/data/ImageNet-Sketch.zip", None),
    ),
}
FOLDERS = {
    "mnist_c": "mnist_c",
    "cifar10_c": "CIFAR-10-C",
    "cifar100_c": "CIFAR-100-C",
    "cinic10": "CINIC-10",
    "cifar10_1": "CIFAR-10.1",
    "imagenet_c": "ImageNet-C",
    "imagenet_p": "ImageNet-P",
    "imagenet_a": "imagenet-a",
    "imagenet_r": "imagenet-r",
    "imagenet_sketch": "sketch",
}
"""Where each set lies under the root: the folder that its archive unpacks to, if it has one."""


def locate(name: str, root: str, *, download: bool) -> Path:
    """The folder of a published set."""
    folder = Path(root).expanduser() / FOLDERS[name]
    archives = folder.parent / f".{folder.name}.downloads"

    def fill(draft: Path) -> None:
        # Verified archives stay until the set is whole, so that a second try does not fetch them again.
        for file in [fetch(remote, archives / remote.file_name) for remote in REMOTES[name]]:
            unpack(file, draft)
        shutil.rmtree(archives)

    return ensure_folder(name, folder, fill, download=download)


def ensure_folder(name: str, folder: Path, fill: Callable[[Path], None], *, download: bool) -> Path:
    """``folder``, which is made if need be by letting ``fill`` write it, or its contents, into a draft."""
    if folder.is_dir():
        return folder
    if not download:
        raise InputError(f"{name} is not in {folder}; set download=true for this set to fetch it, or set its root")
    draft = folder.with_name(f".{folder.name}.part")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):  # the processes of one job all arrive here
            if folder.is_dir():
                return folder
            shutil.rmtree(draft, ignore_errors=True)
            try:
                draft.mkdir()
                fill(draft)
                (draft / folder.name if (draft / folder.name).is_dir() else draft).rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except (OSError, RuntimeError, HTTPException) as error:
        raise InputError(f"cannot download {name}: {' '.join(str(error).split())}") from error
    return folder


def fetch(remote: Remote, target: Path) -> Path:
    if target.is_file():
        return target
    algorithm, _, expected = (remote.checksum or "sha256:").partition(":")
    state = hashlib.new(algorithm, usedforsecurity=False)
    with replacing(target) as draft:
        with (
            urlopen(remote.url, timeout=_TIMEOUT_SECONDS) as response,
            draft.open("wb") as file,
            progress_bar(remote.file_name, total=response.length, unit="B") as bar,
        ):
            while chunk := response.read(2**20):
                state.update(chunk)
                bar.update(file.write(chunk))
        if expected and state.hexdigest() != expected:
            got = f"{draft.stat().st_size:,} bytes with the {algorithm} checksum {state.hexdigest()}"
            raise InputError(f"{remote.url} sent {got}, not {expected}; nothing was kept")
    return target


def unpack(file: Path, folder: Path) -> None:
    """Members that would land outside ``folder``, links that lead out of it and device files are refused."""
    try:
        with (
            file.open("rb") as raw,
            progress_bar(f"unpacking {file.name}", total=file.stat().st_size, unit="B") as bar,
        ):
            if file.suffix == ".npy":
                shutil.copy(file, folder)
            elif file.suffix == ".zip":
                with ZipFile(raw) as zipped:
                    for name in zipped.namelist():
                        if not (folder / name).resolve().is_relative_to(folder.resolve()):
                            raise BadZipFile(f"{name!r} would be extracted outside the destination")
                        zipped.extract(name, folder)
                        bar.update(zipped.getinfo(name).compress_size)
            else:
                with tarfile.open(fileobj=raw) as tarred:
                    for member in tarred:
                        tarred.extract(member, folder, filter="data")
                        bar.update(raw.tell() - bar.n)
    except (BadZipFile, tarfile.TarError, EOFError) as error:
        file.unlink()
        raise InputError(f"cannot unpack {file.name}: {' '.join(str(error).split())}") from error
