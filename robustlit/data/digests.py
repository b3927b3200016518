"""Hashes of stored content, so that a copy of a set is the same set and an edit makes another."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from hashlib import blake2b, sha256

import numpy as np
import torch
from torch import Tensor

from robustlit.data.storage import Stamp, Store
from robustlit.progress import progress_bar

KEY = np.dtype("<u8")
"""A hash of one file or image."""
LARGE_BYTES = 2**30
LARGE_FILES = 20_000
_SPREAD = 256
_THREADED_FROM_BYTES = 2**14
_CLOCK_TICK_NS = 20_000_000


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
            # Small files are done faster than threads can hand the interpreter to one another.
            threads = min(torch.get_num_threads(), 16) if self.sizes.mean() >= _THREADED_FROM_BYTES else 1
            bar = progress_bar("Reading files", total=len(missing), unit="file")
            with ThreadPoolExecutor(threads) as pool, bar:
                for start in range(0, len(missing), 1024):
                    part = missing[start : start + 1024]
                    keys[part] = list((pool.map if threads > 1 else map)(compute, (self.names[row] for row in part)))
                    bar.update(len(part))
        return keys[list(rows)]


@lru_cache(maxsize=512)
def _kept(_state: object, _kind: object, count: int) -> np.ndarray:
    """0 stands for a key that is not known yet."""
    return np.zeros(count, KEY)
