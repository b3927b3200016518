"""Files in a folder or a zip, and hashes of their content, so that a copy is the same set and an edit is not."""

import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b, sha256
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from torch import Tensor

from robustlit.errors import InputError
from robustlit.progress import progress_bar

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
KEY = np.dtype("<u8")
"""A hash of one file or image."""
LARGE_BYTES = 2**30
LARGE_FILES = 20_000
_SPREAD = 256
_THREADED_FROM_BYTES = 2**14
_CLOCK_TICK_NS = 20_000_000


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


def each_file(work: Callable[[Any], Any], items: Iterable[Any], *, threaded: bool) -> list[Any]:
    """Small files are done faster than threads can hand the interpreter to one another."""
    with ThreadPoolExecutor(threads := min(torch.get_num_threads(), 16)) as pool:
        return list((pool.map if threaded and threads > 1 else map)(work, items))


def key_of(content: bytes) -> int:
    return int.from_bytes(blake2b(content, digest_size=KEY.itemsize).digest())


def with_spread(needed: Tensor, count: int) -> list[int]:
    """The rows that stand for a large set: those that are needed, and some from all over it."""
    return sorted({*needed.tolist(), *range(0, count, -(-count // _SPREAD))})


def is_settled(stamps: Iterable[Stamp]) -> bool:
    """Whether another write would show in the stamps: the file system's clock moves in ticks."""
    now = time.time_ns()
    return all(abs(now - stamp.changed) > _CLOCK_TICK_NS for stamp in stamps)


class Listing:
    """Some files as they are now. What is computed from one is kept for this process, until any of them changes."""

    def __init__(self, store: Store, names: Sequence[str]) -> None:
        self.store, self.names = store, names
        stamps = store.stamps(names)
        self.sizes = np.array([stamp.size for stamp in stamps], KEY)
        self._state = sha256(ascii((store, names, stamps)).encode()).digest() if is_settled(stamps) else object()

    def digest(self, needed: Tensor | None) -> str:
        rows: Sequence[int] = range(len(self.names))
        if needed is not None and (len(rows) > LARGE_FILES or self.sizes.sum() > LARGE_BYTES):
            rows = with_spread(needed, len(rows))
        return sha256(self.sizes.tobytes() + self.file_keys(rows).tobytes()).hexdigest()

    def file_keys(self, rows: Sequence[int]) -> np.ndarray:
        return self.keys(rows, lambda name: key_of(self.store.read(name)), kind="bytes")

    def keys(self, rows: Sequence[int], compute: Callable[[str], int], *, kind: object) -> np.ndarray:
        """``compute`` of the name in each row. ``kind`` tells that function from others."""
        keys = _kept(self._state, kind, len(self.names))
        if missing := [row for row in rows if not keys[row]]:
            threaded = self.sizes.mean() >= _THREADED_FROM_BYTES
            with progress_bar("Reading files", total=len(missing), unit="file") as bar:
                for start in range(0, len(missing), 1024):
                    part = missing[start : start + 1024]
                    keys[part] = each_file(compute, [self.names[row] for row in part], threaded=threaded)
                    bar.update(len(part))
        return keys[list(rows)]


@lru_cache(maxsize=512)
def _kept(_state: object, _kind: object, count: int) -> np.ndarray:
    """0 stands for a key that is not known yet."""
    return np.zeros(count, KEY)
