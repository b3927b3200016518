"""The corruptions that only MNIST-C has (Mu and Gilmer, 2019). Lengths are published for 28 pixels."""

import math
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from robustlit.corruptions import filters
from robustlit.corruptions.blur import nearby_pixels
from robustlit.corruptions.filters import WHITE
from robustlit.seeding import Draws

_SIDE = 28
_FINE = 16


def glass_blur(images: Tensor, draws: Draws, sigma: float, passes: int) -> Tensor:
    """On grey images the published script blurs only vertically, and really swaps; half the pixels take a turn."""
    height, width = images.shape[2:]
    here = torch.arange(height * width, device=images.device)
    sources = here.repeat(len(images), 1)
    for choices in draws.uniform(passes, 2, height, width).unbind(1):
        partners = torch.where(choices[:, 0].flatten(1) < 0.5, nearby_pixels(choices[:, 1], 1), here)
        sources = sources.gather(1, swap_in_turn(partners, width))
    blurred = filters.truncate(filters.gaussian(images, (sigma, 0)))
    return filters.gaussian(filters.rearrange(blurred, sources), (sigma, 0))


def swap_in_turn(partners: Tensor, width: int) -> Tensor:
    """Where each colour comes from if every pixel, last to first, swaps with a partner at most one up and one left."""
    here = torch.arange(partners.shape[1], device=partners.device)
    sources = here.repeat(len(partners), 1)
    # Pixels a knight's move apart touch nothing in common, so a whole slanted front can go at once.
    front = 2 * (here // width) + here % width
    for pixels in reversed(front.argsort().split(front.bincount().tolist())):
        others, colours = partners[:, pixels], sources[:, pixels]
        sources[:, pixels] = sources.gather(1, others)
        sources.scatter_(1, others, colours)
    return sources


def _signs(draws: Draws) -> Tensor:
    return torch.where(draws.uniform(1, 1) < 0.5, -1.0, 1.0)


def _about_centre(images: Tensor, xx: float, xy: Tensor | float, yx: Tensor | float, yy: float) -> Tensor:
    """Fill each pixel from the place that a matrix maps it to."""
    middle_row, middle_column = ((size - 1) / 2 for size in images.shape[2:])
    rows, columns = filters.pixel_grid(images)
    y, x = rows - middle_row, columns - middle_column
    return filters.sample(images, yx * x + yy * y + middle_row, xx * x + xy * y + middle_column, border="black")


def shear(images: Tensor, draws: Draws, radians: float) -> Tensor:
    """Shear as scikit-image defined it in 2019, which also stretches vertically by 1 / cos."""
    return _about_centre(images, 1, _signs(draws) * math.sin(radians), 0, math.cos(radians))


def rotate(images: Tensor, draws: Draws, radians: float) -> Tensor:
    sine = _signs(draws) * math.sin(radians)
    return _about_centre(images, math.cos(radians), -sine, sine, math.cos(radians))


def scale(images: Tensor, factor: float) -> Tensor:
    return _about_centre(images, 1 / factor, 0, 0, 1 / factor)


def translate(images: Tensor, draws: Draws, pixels: int) -> Tensor:
    """Move diagonally, in one of the four directions."""
    down, right = (_signs(draws) * max(round(pixels * size / _SIDE), 1) for size in images.shape[2:])
    rows, columns = filters.pixel_grid(images)
    return filters.sample(images, rows + down, columns + right, border="black").round_()


def stripe(images: Tensor) -> Tensor:
    """Invert the left and right quarters."""
    width = images.shape[3]
    _, columns = filters.pixel_grid(images)
    return torch.where((columns - (width - 1) / 2).abs() >= width / 4, WHITE - images, images)


def spatter(images: Tensor, draws: Draws) -> Tensor:
    """Blots of mud, where smoothed noise stays above its mean over a wide enough patch."""
    wet = filters.gaussian(draws.normal(1, *images.shape[2:]).mul_(WHITE).round_(), 1) > 0
    cover = filters.gaussian(wet, 1.5)
    cover *= cover >= 0.8
    return images * (1 - cover) + cover * 63


def _canvas(images: Tensor) -> tuple[Tensor, Tensor]:
    """Where pixels fall on the 28-pixel canvas on which lines are laid out."""
    rows, columns = filters.pixel_grid(images)
    return rows.double() * _SIDE / len(rows), columns.double() * _SIDE / len(columns)


def _stroke(images: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """(N, 1, H, W) ink of a soft line from left to right, between (N,) points given as column + row * 1j."""
    rows, columns = _canvas(images)
    start, end = start.view(-1, 1, 1, 1), end.view(-1, 1, 1, 1)
    slope = (end.imag - start.imag) / (end.real - start.real).clamp_min(1e-9)
    distance = (rows - start.imag - slope * (columns - start.real)).abs()
    ink = ((1 - distance / 2.3).clamp_min(1e-9).log() + 1).clamp_min(0)
    spanned = (columns >= start.real.floor()) & (columns < end.real.ceil()) & (end.real > start.real)
    return (ink * spanned * WHITE).float()


def dotted_line(images: Tensor, draws: Draws) -> Tensor:
    first, last = (draws.uniform(2).double() * 27).floor().unbind(1)
    _, columns = _canvas(images)
    return images + _stroke(images, first * 1j, last * 1j + 27) * (columns % 4 >= 2)


def zigzag(images: Tensor, draws: Draws) -> Tensor:
    """Teeth 2 pixels to either side of a line from column 2 to column 25, which rises or falls by up to 5."""
    first, tilt = draws.uniform(2).double().unbind(1)
    origin, line = (first * 27).floor() * 1j + 2, ((tilt * 10).floor() - 5) * 1j + 23
    length = line.abs()
    teeth = [complex(4 * tooth + 2, 2 * (-1) ** tooth) for tooth in range(6)]
    corners: list[Tensor | complex] = [0, *teeth, length - 1j / (length - 20)]
    # Dividing the parts keeps a level line's corners on whole columns, which complex division may not.
    heading = torch.complex(line.real / length, line.imag / length)
    points = [origin + corner * heading for corner in corners]
    for start, end in pairwise(points):
        images = images + _stroke(images, start, end)
    return images


def canny_edges(images: Tensor) -> Tensor:
    """White edges by Canny's method, with scikit-image's defaults: sigma 1 and thresholds 0.1 and 0.2."""
    grey = (filters.luma(images) * _FINE).round()
    weight = filters.gaussian(torch.ones_like(grey[:1]), 1, border="constant")
    smooth = F.pad(filters.gaussian(grey, 1, border="constant").double() / weight, (1, 1, 1, 1), mode="replicate")
    across, down = smooth[..., 2:] - smooth[..., :-2], smooth[:, :, 2:] - smooth[:, :, :-2]
    dx = across[:, :, :-2] + 2 * across[:, :, 1:-1] + across[:, :, 2:]
    dy = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    strength = (dx * dx + dy * dy).sqrt() / (WHITE * _FINE)
    ridges = strength * _is_ridge(strength, dy, dx)
    # Weak edges count where they touch a strong one; SciPy finds the connected pieces, on the CPU.
    strong, weak = ((ridges[:, 0] >= threshold).cpu().numpy() for threshold in (0.2, 0.1))
    edges = ndimage.binary_propagation(strong, np.ones((1, 3, 3), bool), mask=weak)
    return (torch.from_numpy(edges).to(images)[:, None] * WHITE).expand_as(images)


def _is_ridge(strength: Tensor, dy: Tensor, dx: Tensor) -> Tensor:
    """Pixels, off the image's edge, that are at least as strong as their two neighbours along the gradient."""
    steep, falling = dy.abs() > dx.abs(), dy * dx > 0
    slant = torch.minimum(dy.abs(), dx.abs()) / torch.maximum(dy.abs(), dx.abs()).clamp_min(1e-12)
    ridge = torch.zeros_like(steep)
    ridge[..., 1:-1, 1:-1] = True
    for step in (1, -1):
        vertical = strength.roll(step, 2)
        straight = torch.where(steep, vertical, torch.where(falling, strength.roll(step, 3), strength.roll(-step, 3)))
        diagonal = torch.where(falling, vertical.roll(step, 3), vertical.roll(-step, 3))
        ridge &= straight * (1 - slant) + diagonal * slant <= strength
    return ridge
