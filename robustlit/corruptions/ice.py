"""Procedural sheets of frost, in place of ImageNet-C's photographs.

Each sheet is feathery crystals over cloudy glass. Its tint, and its contrast in each octave, are set to those of one
kind of photograph; no pixel comes from one.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from robustlit.corruptions.filters import luma, positions
from robustlit.seeding import generator_for

_SIDE = 448
_OCTAVES = (1, 2, 4, 8, 16, 32)


class Ice(NamedTuple):
    tint: tuple[int, int, int]
    fronds: int
    length: int
    contrast: tuple[float, ...]
    """Deviation, in grey levels, of the detail between successive Gaussian blurs, finest first."""


_KINDS = (
    Ice((78, 149, 166), 1200, 44, (5.8, 3.1, 2.1, 1.9, 2.3, 2.8, 12.2)),
    Ice((201, 205, 214), 750, 66, (6.3, 4.2, 4.0, 3.5, 2.8, 2.4, 14.6)),
    Ice((201, 205, 214), 500, 88, (6.3, 4.2, 4.0, 3.5, 2.8, 2.4, 14.6)),
    Ice((138, 153, 165), 2500, 22, (10.5, 6.5, 5.3, 4.2, 2.9, 2.4, 17.4)),
    Ice((112, 123, 135), 660, 55, (12.8, 8.1, 8.1, 7.9, 7.3, 5.3, 26.0)),
    Ice((71, 95, 105), 200, 110, (11.9, 7.9, 6.9, 6.3, 6.4, 7.9, 23.4)),
)


@lru_cache(maxsize=4)
def ice_sheets(scale: float, channels: int, height: int, width: int, device: torch.device) -> Tensor:
    """(sheets, channels, at least height, at least width) grey levels, the same in every run."""
    shrunk = np.stack([cv2.resize(_sheet(number), None, fx=scale, fy=scale) for number in range(len(_KINDS))])
    sheets = torch.from_numpy(shrunk).permute(0, 3, 1, 2).to(device)
    side = sheets.shape[2]
    rows, columns = (positions(0, max(side, size + side // 2), side, device) for size in (height, width))
    return (luma(sheets) if channels == 1 else sheets).round().byte()[:, :, rows[:, None], columns].contiguous()


@cache
def _sheet(number: int) -> np.ndarray:
    kind, generator = _KINDS[number], generator_for("ice", number)
    shade = _crystals(kind, generator) * (1 + 0.2 * torch.randn(_SIDE, _SIDE, generator=generator).numpy())
    # Bands overlap, so setting one disturbs its neighbours a little; repeating settles that.
    for _ in range(3):
        bands = zip(octaves(shade), kind.contrast, strict=True)
        shade = np.sum([(band - band.mean()) * (contrast / band.std()) for band, contrast in bands], axis=0)
    return np.clip(shade[..., None] + np.array(kind.tint, np.float32), 0, 255)


def octaves(plane: np.ndarray) -> list[np.ndarray]:
    """Bands of detail that sum to the plane, finest first."""
    blurred = [plane, *(cv2.GaussianBlur(plane, (0, 0), sigma) for sigma in _OCTAVES)]
    return [*-np.diff(blurred, axis=0), blurred[-1]]


def _crystals(kind: Ice, generator: torch.Generator) -> np.ndarray:
    """Curved stems with barbs at up to sixty degrees on both sides. Points are complex numbers."""
    canvas = np.zeros((_SIDE, _SIDE), np.uint8)
    along = np.linspace(0, 1, kind.length // 4 + 2)
    for numbers in torch.rand(kind.fronds, 7 + 2 * len(along), generator=generator).numpy():
        x, y, heading, bend, size, glint, splay = numbers[:7]
        length = kind.length * (0.5 + size)
        direction = np.exp(1j * (2 * np.pi * heading + (bend - 0.5) * along))
        stem = _SIDE * complex(x, y) + (np.cumsum(direction) - direction.sum() / 2) * length / len(along)
        sides = np.exp(1j * (0.3 + 0.75 * splay) * np.array([[1], [-1]]))
        tips = stem + direction * sides * (1.1 - along) * (0.1 + 0.25 * numbers[7:].reshape(2, -1)) * length
        barbs = np.stack([np.tile(stem, 2), tips.ravel()], axis=1)
        # A shadow under each frond hides older ones, which gives the sheet depth.
        for offset, level, thickness in ((1 + 1j, 50 * glint, 2), (0, 90 + 165 * glint, 1)):
            for lines in (barbs, stem[None]):
                points = ((lines + offset)[..., None].view(np.float64) * 16).astype(np.int32)
                cv2.polylines(canvas, list(points), False, (float(level),), thickness, cv2.LINE_AA, shift=4)
    return canvas.astype(np.float32)
