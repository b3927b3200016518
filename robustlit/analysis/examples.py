"""Examples for any number of (image, target) pairs, in bounded memory."""

import os
import weakref
from collections.abc import Iterator, Mapping
from tempfile import SpooledTemporaryFile

import torch
from torch import Tensor


class ExampleStore(Mapping[tuple[int, int], Tensor]):
    """From (row of the batch, class) to a (C, H, W) example on the CPU, bit for bit.

    Past ``memory`` bytes the examples move to an unnamed temporary file, which goes when the store does.
    """

    def __init__(self, like: Tensor, *, memory: int = 2**28) -> None:
        self._template = torch.empty(like.shape[1:], dtype=like.dtype)
        self._offsets: dict[tuple[int, int], int] = {}
        self._file = SpooledTemporaryFile(max_size=memory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, row: int, target: int, example: Tensor) -> None:
        self._offsets[row, target] = self._file.seek(0, os.SEEK_END)
        self._file.write(example.cpu().contiguous().view(torch.uint8).numpy().tobytes())

    def __getitem__(self, pair: tuple[int, int]) -> Tensor:
        self._file.seek(self._offsets[pair])
        stored = bytearray(self._file.read(self._template.nbytes))
        return torch.frombuffer(stored, dtype=self._template.dtype).view_as(self._template)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)
