"""The image operations that corruptions are made of. Images are (N, C, H, W) grey levels, 0 to 255.

Matrix products and reductions add up in an order that changes with the batch size, and a last-bit difference becomes
a whole grey level once truncated. So filters take whole numbers and fixed-point weights, whose sums are exact in any
order, with or without fused multiply-adds. Elsewhere generators keep to single elementwise operations.
"""

import math
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

WHITE = 255.0
# Two such weights and a 12-bit value fit float64's 53 bits.
_UNIT = 2.0**20
# One such weight and an 8-bit value fit float32's 24.
_TAP_UNIT = 2.0**15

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


def positions(start: int, length: int, size: int, device: torch.device) -> Tensor:
    """``length`` positions from ``start`` on an axis of ``size`` pixels, mirrored however far past its ends they go."""
    period = max(2 * size - 2, 1)
    places = torch.arange(start, start + length, device=device) % period
    return torch.minimum(places, period - places)


def symmetric_filter(images: Tensor, kernel: np.ndarray) -> Tensor:
    """Filter whole numbers, mirrored at the edges, with a square kernel that is symmetric about both axes."""
    half, (height, width) = len(kernel) // 2, images.shape[2:]
    weights = np.round(kernel * _TAP_UNIT)
    rows, columns = (positions(-half, size + 2 * half, size, images.device) for size in (height, width))
    padded = images[:, :, rows[:, None], columns]
    # Pixels that share a weight are added first, which leaves a quarter of the work.
    pairs = [padded.narrow(3, half - k, width) + padded.narrow(3, half + k, width) for k in range(1, half + 1)]
    pairs.insert(0, padded.narrow(3, half, width))
    total = torch.zeros_like(images)
    for offset, row in enumerate(weights[half:, half:].tolist()):
        band = pairs[0] * row[0]
        for pair, weight in zip(pairs[1:], row[1:], strict=True):
            if weight:
                band.add_(pair, alpha=weight)
        for top in {half - offset, half + offset}:
            total += band.narrow(2, top, height)
    return total.mul_(kernel.sum() / weights.sum())


def streak(images: Tensor, degrees: Tensor, *, radius: int, sigma: float) -> Tensor:
    """ImageMagick's motion blur of whole numbers: half a Gaussian along a ray, at one angle for each image."""
    curve = np.exp(-0.5 * (np.arange(2 * radius + 1) / sigma) ** 2)
    weights = np.trim_zeros(np.round(curve / curve.sum() * _TAP_UNIT)).tolist()
    reach = len(weights) - 1
    steps, angles = torch.arange(len(weights), device=images.device)[:, None], degrees.double().deg2rad()
    tops, lefts = ((steps * part - 0.5).ceil().long() + reach for part in (angles.sin(), angles.cos()))
    shifted = F.pad(images, (reach,) * 4, mode="replicate").unfold(2, images.shape[2], 1).unfold(3, images.shape[3], 1)
    each = torch.arange(len(images), device=images.device)
    total = torch.zeros_like(images)
    for top, left, weight in zip(tops, lefts, weights, strict=True):
        total.add_(shifted[each, :, top, left], alpha=weight)
    return total.div_(sum(weights))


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
