"""Where image files are kept: a folder or a zip archive, behind the same three methods."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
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

    def stamp(self, name: str) -> tuple[int, ...]:
        """Changes when the file does, without reading it."""
        return file_stamp(self.path / name)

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

    def stamp(self, name: str) -> tuple[int, ...]:
        member = self._zip().getinfo(name)
        return member.file_size, member.CRC

    def _zip(self) -> ZipFile:
        return _open_zip(self.path, file_stamp(self.path), os.getpid())


Store = Folder | Archive


def file_stamp(path: Path) -> tuple[int, ...]:
    # The change time moves even when a tool puts the old modification time back.
    with reading(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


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
def _open_zip(path: Path, _stamp: tuple[int, ...], _process: int) -> ZipFile:
    """One handle for each process, because forked loader workers would share a file position."""
    return ZipFile(path)


def _check_size(path: Path | str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB a file")
