"""Arithmetic on batches, where each row is one vector of any shape."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """(N,) as (N, 1, ...), to broadcast over ``like``."""
    return values.view(-1, *[1] * (like.dim() - 1))


def lengths(offsets: Tensor) -> Tensor:
    """(N, 1, ...) L2 norms."""
    return per_row(offsets.flatten(1).norm(dim=1), offsets)


def unit(offsets: Tensor) -> Tensor:
    """Each row at L2 length 1, however tiny or huge it was; zero stays zero."""
    scaled = offsets / per_row(offsets.flatten(1).abs().amax(dim=1), offsets).clamp_min(1e-38)
    return scaled / lengths(scaled).clamp_min(1e-12)


def dot(coefficients: Tensor, values: Tensor) -> Tensor:
    """(G, S) inner products of (G, S, ...) coefficients with (G, ...) values."""
    values = values.to(coefficients.dtype).expand(len(coefficients), *coefficients.shape[2:])
    return values.reshape(len(values), 1, -1).bmm(coefficients.flatten(2).mT)[:, 0]
