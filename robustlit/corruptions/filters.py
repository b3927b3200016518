"""The image operations that corruptions are made of. Images are (N, C, H, W) grey levels, 0 to 255.

Matrix products, transforms and reductions add up in an order that changes with the batch size, and a last-bit
difference becomes a whole grey level once truncated. So filters take whole numbers and fixed-point weights, in
float64, where every sum is exact in any order. Elsewhere generators keep to single elementwise operations.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from scipy import fft, ndimage
from torch import Tensor

WHITE = 255.0
# Two such weights and a 12-bit value fit float64's 53 bits.
_UNIT = 2.0**20

Border = Literal["nearest", "reflect", "mirror"]
"""As in scipy.ndimage: aa|abc, ba|abc and cb|abc."""


def truncate(images: Tensor) -> Tensor:
    """Whole grey levels, rounded down as in the published sets. The margin keeps 99.9999 from becoming 99."""
    return (images.float() + 0.01).clamp_(0, WHITE).floor_()


def luma(images: Tensor) -> Tensor:
    """(N, 1, H, W) brightness by ITU-R BT.601."""
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return red * 0.299 + green * 0.587 + blue * 0.114


def fixed_point(weights: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.round(weights.astype(np.float64) * _UNIT) / _UNIT).to(device)


def separable(images: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Apply a fixed-point (new size, old size) matrix along each axis; exact on whole numbers below 4096."""
    return (vertical @ (images.double() @ horizontal.T)).float()


@lru_cache(maxsize=32)
def gaussian_matrix(size: int, sigma: float, border: str, reach: float, device: torch.device) -> Tensor:
    return fixed_point(ndimage.gaussian_filter(np.eye(size), (sigma, 0), mode=border, truncate=reach), device)


def gaussian(
    images: Tensor, sigma: float | tuple[float, float], *, border: str = "nearest", reach: float = 4
) -> Tensor:
    """Gaussian blur of whole numbers, cut off at ``reach`` sigmas. A pair of sigmas is (vertical, horizontal)."""
    sigmas = sigma if isinstance(sigma, tuple) else (sigma, sigma)
    sides = zip(images.shape[-2:], sigmas, strict=True)
    return separable(images, *(gaussian_matrix(size, width, border, reach, images.device) for size, width in sides))


def positions(start: Tensor | int, length: int, size: int, border: Border, device: torch.device) -> Tensor:
    """``length`` positions from ``start`` on an axis of ``size`` pixels, however far past its ends they go."""
    places = torch.arange(length, device=device) + start
    if border == "nearest":
        return places.clamp(0, size - 1)
    period = 2 * size if border == "reflect" else max(2 * size - 2, 1)
    places = places % period
    return torch.minimum(places, period - places - int(border == "reflect"))


def correlate(images: Tensor, kernels: Tensor, *, anchor: tuple[int, int], border: Border) -> Tensor:
    """Filter whole numbers with (N or 1, 1, h, w) fixed-point kernels, whose ``anchor`` lies on the output pixel."""
    height, width = images.shape[-2:]
    rows, columns = (
        positions(-before, fft.next_fast_len(size + extent - 1, real=True), size, border, images.device)
        for size, extent, before in zip((height, width), kernels.shape[-2:], anchor, strict=True)
    )
    shape = len(rows), len(columns)
    padded = images.index_select(3, columns).index_select(2, rows).double()
    spectrum = torch.fft.rfft2(padded).mul_(torch.fft.rfft2(kernels * _UNIT, s=shape).conj_physical())
    # The true answer is a whole number, so rounding removes the transform's error altogether.
    return torch.fft.irfft2(spectrum, s=shape)[..., :height, :width].round().float().div_(_UNIT)


def streak(images: Tensor, degrees: Tensor, *, radius: int, sigma: float) -> Tensor:
    """ImageMagick's motion blur: half a Gaussian along a ray, at one angle for each image."""
    curve = np.exp(-0.5 * (np.arange(2 * radius + 1) / sigma) ** 2)
    weights = fixed_point(np.trim_zeros(np.where(curve > 1 / _UNIT, curve / curve.sum(), 0)), images.device)
    steps = torch.arange(len(weights), device=images.device)
    angles = degrees.double().deg2rad()[:, None]
    down, right = ((steps * part - 0.5).ceil().long() for part in (angles.sin(), angles.cos()))
    top, left, bottom, far = torch.stack([down.min(), right.min(), down.max(), right.max()]).tolist()
    shape = bottom - top + 1, far - left + 1
    kernels = weights.new_zeros(len(images), math.prod(shape))
    kernels.scatter_add_(1, (down - top) * shape[1] + right - left, weights.expand(len(images), -1))
    return correlate(images, kernels.view(-1, 1, *shape), anchor=(-top, -left), border="nearest")


def pixel_grid(images: Tensor) -> tuple[Tensor, Tensor]:
    """Row numbers (H, 1) and column numbers (W,)."""
    rows, columns = (torch.arange(size, device=images.device, dtype=torch.float32) for size in images.shape[-2:])
    return rows[:, None], columns


def sample(images: Tensor, rows: Tensor, columns: Tensor, *, border: Border | Literal["black"]) -> Tensor:
    """Bilinear values at pixel positions that broadcast to (N, h, w)."""
    corners = border == "mirror"
    axes = [
        place * (2 / max(size - 1, 1)) - 1 if corners else place * (2 / size) + (1 / size - 1)
        for place, size in ((columns, images.shape[3]), (rows, images.shape[2]))
    ]
    grid = torch.stack(torch.broadcast_tensors(*axes), dim=-1).float()
    padding = {"black": "zeros", "nearest": "border"}.get(border, "reflection")
    if grid.dim() == 3:
        # With one grid for all, images can pose as channels and share the work of finding neighbours.
        planes = F.grid_sample(images.flatten(0, 1)[None], grid[None], padding_mode=padding, align_corners=corners)
        return planes.view(*images.shape[:2], *grid.shape[:2])
    return F.grid_sample(images, grid, padding_mode=padding, align_corners=corners)


def zoom_positions(size: int, factor: float, device: torch.device) -> Tensor:
    """Where each pixel comes from when the middle of an axis is enlarged to fill it, as ImageNet-C does."""
    kept = math.ceil(size / factor)
    enlarged = round(kept * factor)
    steps = np.arange(size) + (enlarged - size) // 2
    places = (size - kept) // 2 + steps * (kept - 1) / max(enlarged - 1, 1)
    return torch.from_numpy(places.astype(np.float32)).to(device)


def rearrange(images: Tensor, sources: Tensor) -> Tensor:
    """Give each pixel the colour of the pixel that (N, H * W) ``sources`` names."""
    return images.flatten(2).gather(2, sources[:, None].expand(-1, images.shape[1], -1)).view(images.shape)
