"""Where image files are kept: a folder or a zip archive, behind the same three methods."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

from robustlit.errors import InputError

MAX_DEPTH = 16
MAX_FILE_BYTES = 512 * 2**20
_SYSTEM_FILES = {
    "__macosx",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "thumbs.db",
    "desktop.ini",
    "icon\r",
}


class Stamp(NamedTuple):
    """Changes when a file does, without reading it. A copy has another."""

    size: int
    changed: int
    """In nanoseconds. It moves even when a tool puts the old modification time back."""
    modified: int
    inode: int


@dataclass(frozen=True)
class Folder:
    path: Path

    def names(self) -> list[str]:
        """Sorted paths of the files below, without hidden and system files. An empty folder ends in a slash."""
        with reading(self.path):
            return sorted(self._walk(""))

    def read(self, name: str) -> bytes:
        path = f"{self.path}/{name}"  # building a Path takes as long as decoding a small image
        with reading(path), open(path, "rb", buffering=0) as file:  # noqa: PTH123
            _check_size(path, os.fstat(file.fileno()).st_size)
            return file.readall()

    def stamps(self, names: Iterable[str]) -> list[Stamp]:
        return [file_stamp(f"{self.path}/{name}") for name in names]

    def _walk(self, prefix: str) -> Iterator[str]:
        if prefix.count("/") > MAX_DEPTH:
            raise InputError(f"{self.path / prefix} is nested deeper than the limit of {MAX_DEPTH} folders")
        with os.scandir(self.path / prefix) as scan:
            entries = [(entry.name, entry.is_dir()) for entry in scan if not is_stray(entry.name)]
        if prefix and not entries:
            yield prefix
        for name, is_folder in entries:
            yield from self._walk(f"{prefix}{name}/") if is_folder else (prefix + name,)


@dataclass(frozen=True)
class Archive:
    """Read in place: nothing is ever unpacked."""

    path: Path

    def names(self) -> list[str]:
        with reading(self.path):
            return sorted({name for name in self._zip().namelist() if not any(map(is_stray, name.split("/")))})

    def read(self, name: str) -> bytes:
        with reading(self.path / name):
            archive = self._zip()
            _check_size(self.path / name, archive.getinfo(name).file_size)
            return archive.read(name)

    def stamps(self, names: Iterable[str]) -> list[Stamp]:
        archive, whole = self._zip(), file_stamp(self.path)
        return [whole._replace(size=archive.getinfo(name).file_size) for name in names]

    def _zip(self) -> ZipFile:
        return _open_zip(self.path, file_stamp(self.path), os.getpid())


Store = Folder | Archive


def file_stamp(path: Path | str) -> Stamp:
    with reading(path):
        status = os.stat(path)  # noqa: PTH116
    return Stamp(status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino)


def is_stray(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turn the many ways in which a file can be broken into one line that names it."""
    try:
        yield
    except InputError:
        raise
    except (OSError, EOFError, ValueError, SyntaxError, RuntimeError, BadZipFile, zlib.error) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise InputError(f"cannot read {path}: {cause}") from error


@lru_cache(maxsize=16)
def _open_zip(path: Path, _stamp: Stamp, _process: int) -> ZipFile:
    """One handle for each process, because forked loader workers would share a file position."""
    return ZipFile(path)


def _check_size(path: Path | str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB a file")
