"""Fetching published sets on request. A set's folder appears only once all of it is verified and unpacked."""

import hashlib
import shutil
import tarfile
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen
from zipfile import BadZipFile, ZipFile

from filelock import FileLock

from robustlit.errors import InputError
from robustlit.files import replacing
from robustlit.progress import progress_bar
from robustlit.settings.catalogue import CATALOGUE

_TIMEOUT_SECONDS = 60


def locate(name: str, root: str, *, download: bool, fill: Callable[[Path], None] | None = None) -> Path:
    """The folder of a published set. If need be, its archives or ``fill`` write it, or its contents, into a draft."""
    folder = Path(root).expanduser() / (CATALOGUE[name].folder or name)
    if folder.is_dir():
        return folder
    if not download:
        raise InputError(f"{name} is not in {folder}; set download=true for this set to fetch it, or set its root")
    draft, archives, lock = (folder.with_name(f".{folder.name}.{use}") for use in ("part", "downloads", "lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):  # the processes of one job all arrive here
            if folder.is_dir():
                return folder
            shutil.rmtree(draft, ignore_errors=True)
            try:
                draft.mkdir()
                if fill:
                    fill(draft)
                for file in [_fetch(url, checksum, archives) for url, checksum in CATALOGUE[name].files.items()]:
                    _unpack(file, draft)
                (draft / folder.name if (draft / folder.name).is_dir() else draft).rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            # Verified archives stay until the set is whole, so that a second try does not fetch them again.
            shutil.rmtree(archives, ignore_errors=True)
    except (OSError, RuntimeError, HTTPException) as error:
        raise InputError(f"cannot download {name}: {' '.join(str(error).split())}") from error
    return folder


def _fetch(url: str, checksum: str, folder: Path) -> Path:
    if (target := folder / url.partition("?")[0].rpartition("/")[2]).is_file():
        return target
    algorithm, _, expected = (checksum or "sha256:").partition(":")
    state = hashlib.new(algorithm, usedforsecurity=False)
    with replacing(target) as draft:
        with (
            urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            draft.open("wb") as file,
            progress_bar(target.name, total=response.length, unit="B") as bar,
        ):
            while chunk := response.read(2**20):
                state.update(chunk)
                bar.update(file.write(chunk))
        if expected and state.hexdigest() != expected:
            got = f"{draft.stat().st_size:,} bytes with the {algorithm} checksum {state.hexdigest()}"
            raise InputError(f"{url} sent {got}, not {expected}; nothing was kept")
    return target


def _unpack(file: Path, folder: Path) -> None:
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
