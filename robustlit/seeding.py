"""Randomness that depends on the seed and the image, never on batch size, order or process count."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from hashlib import blake2b

import torch
from torch import Tensor


def derive_seed(*parts: int | str) -> int:
    """An independent 63-bit seed for each distinct sequence of parts."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def generator_for(*parts: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(*parts))


class Draws:
    """One stream of random numbers for each image of a batch."""

    def __init__(self, generators: Sequence[torch.Generator], device: torch.device) -> None:
        self.generators = generators
        self.device = device

    @classmethod
    def of(cls, indices: Tensor, *purpose: int | str, device: torch.device) -> Draws:
        """Streams for the images with these indices; ``purpose`` holds the seed and what the numbers are for."""
        return cls([generator_for(*purpose, index, device=device) for index in indices.tolist()], device)

    def __len__(self) -> int:
        return len(self.generators)

    def __getitem__(self, rows: Tensor) -> Draws:
        """The streams of some rows (a mask or positions), which go on from where they are."""
        return Draws([self.generators[row] for row in torch.arange(len(self))[rows.cpu()].tolist()], self.device)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal numbers of shape (N, *shape)."""
        return self._fill(Tensor.normal_, shape)

    def uniform(self, *shape: int) -> Tensor:
        """Uniform numbers in [0, 1) of shape (N, *shape)."""
        return self._fill(Tensor.uniform_, shape)

    def _fill(self, sample: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        numbers = torch.empty(len(self), *shape, device=self.device)
        for row, generator in zip(numbers, self.generators, strict=True):
            sample(row, generator=generator)
        return numbers
