"""Noise that is independent for every pixel and channel."""

from functools import lru_cache

import numpy as np
import torch
from scipy.special import pdtr
from torch import Tensor

from robustlit.corruptions.filters import WHITE
from robustlit.seeding import Draws

_QUANTILES = 8192


def gaussian_noise(images: Tensor, draws: Draws, sigma: float) -> Tensor:
    return draws.normal(*images.shape[1:]).mul_(sigma * WHITE).add_(images)


def shot_noise(images: Tensor, draws: Draws, photons: int) -> Tensor:
    """Poisson counts, with ``photons`` expected at white; each cumulative probability is right to 1 in 16,384."""
    entries = draws.uniform(*images.shape[1:]).mul_(_QUANTILES).floor_().add_(images, alpha=_QUANTILES)
    return _poisson_quantiles(photons, images.device).index_select(0, entries.int().flatten()).view(images.shape)


@lru_cache(maxsize=16)
def _poisson_quantiles(photons: int, device: torch.device) -> Tensor:
    """Noisy levels by clean level and quantile, flat. Looking up is ten times as fast as ``torch.poisson``."""
    cumulative = pdtr(np.arange(photons), np.arange(256)[:, None] * photons / WHITE)
    ends = np.round(cumulative * _QUANTILES).astype(np.int64)
    shares = np.diff(ends, prepend=0, append=_QUANTILES)
    levels = (np.arange(photons + 1) * 255 // photons).astype(np.uint8)
    return torch.from_numpy(np.tile(levels, 256).repeat(shares.ravel())).to(device)


def impulse_noise(images: Tensor, draws: Draws, share: float) -> Tensor:
    """Turn a share of the values to black or white, half each."""
    chance = draws.uniform(*images.shape[1:])
    return images.masked_fill(chance < share, 0).masked_fill_(chance < share / 2, WHITE)
