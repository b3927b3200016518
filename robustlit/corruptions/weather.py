"""Snow, frost, fog and brightness."""

import torch
from torch import Tensor

from robustlit.corruptions import filters
from robustlit.corruptions.filters import WHITE
from robustlit.corruptions.ice import ice_sheets
from robustlit.seeding import Draws


def snow(
    images: Tensor,
    draws: Draws,
    mean: float,
    spread: float,
    size: float,
    threshold: float,
    radius: int,
    sigma: float,
    kept: float,
) -> Tensor:
    flakes = snowflakes(images, draws, mean=mean, spread=spread, size=size, threshold=threshold)
    return snowfall(images, flakes, draws.uniform() * 90 - 135, radius=radius, sigma=sigma, kept=kept)


def snowflakes(images: Tensor, draws: Draws, *, mean: float, spread: float, size: float, threshold: float) -> Tensor:
    """(N, 1, H, W): the peaks of normal noise that was enlarged ``size`` times."""
    rows, columns = (filters.zoom_positions(side, size, images.device) for side in images.shape[2:])
    rows, columns = rows - rows[0].floor(), columns - columns[0].floor()
    noise = draws.normal(1, *(int(side / size) + 2 for side in images.shape[2:]))
    field = filters.sample(noise.mul_(spread).add_(mean), rows[:, None], columns, border="nearest")
    return filters.truncate(field * (field >= threshold) * WHITE)


def snowfall(images: Tensor, flakes: Tensor, degrees: Tensor, *, radius: int, sigma: float, kept: float) -> Tensor:
    """Whiten all but a ``kept`` share of the scene, and lay streaked flakes over it, upright and upside down."""
    layer = filters.streak(flakes, degrees, radius=radius, sigma=sigma).round_()
    whitened = torch.maximum(images, filters.luma(images) * 1.5 + WHITE / 2)
    return whitened.mul_(1 - kept).add_(images * kept).add_(layer + layer.flip(2, 3))


def frost(images: Tensor, draws: Draws, kept: float, ice: float, scale: float) -> Tensor:
    """Add a random patch of one of the ice sheets, which are shrunk by ``scale`` and mirrored where too small."""
    sheets = ice_sheets(scale, images.shape[1], *images.shape[2:], images.device)
    patches = sheets.unfold(2, images.shape[2], 1).unfold(3, images.shape[3], 1)
    choices = torch.tensor([len(sheets), *patches.shape[2:4]], device=images.device)
    sheet, top, left = (draws.uniform(3).double() * choices).long().unbind(1)
    return patches[sheet, :, top, left].float().mul_(ice).add_(images * kept)


def fog(images: Tensor, draws: Draws, density: float, decay: float, least_side: int = 2) -> Tensor:
    """Add a corner of a fractal cloud, whose side is a power of two, and dim so that the peak does not rise."""
    height, width = images.shape[2:]
    cloud = plasma(draws, 1 << (max(height, width, least_side) - 1).bit_length(), decay)[:, None, :height, :width]
    peak = images.amax(dim=(1, 2, 3), keepdim=True)
    return (images + cloud * (density * WHITE)).mul_(peak / (peak + density * WHITE))


def plasma(draws: Draws, side: int, decay: float) -> Tensor:
    """(N, side, side) diamond-square fractals on a torus, each spanning 0 to 1.

    As published, roughness falls by the square of ``decay`` at each halving.
    """
    jitter = draws.uniform(side * side).sub_(0.5)
    heights = jitter.new_zeros(len(draws), 1, 1)
    roughness = 1.0
    while (n := heights.shape[1]) < side:
        middle, across, down = (jitter[:, n * n : 4 * n * n] * roughness).view(-1, 3, n, n).unbind(1)
        beside, below = heights + heights.roll(-1, 2), heights + heights.roll(-1, 1)
        centres = (beside + beside.roll(-1, 1)) / 4 + middle
        finer = heights.new_empty(len(draws), 2 * n, 2 * n)
        finer[:, ::2, ::2] = heights
        finer[:, 1::2, 1::2] = centres
        finer[:, ::2, 1::2] = (beside + centres + centres.roll(1, 1)) / 4 + across
        finer[:, 1::2, ::2] = (below + centres + centres.roll(1, 2)) / 4 + down
        heights, roughness = finer, roughness / decay**2
    heights -= heights.amin(dim=(1, 2), keepdim=True)
    return heights.div_(heights.amax(dim=(1, 2), keepdim=True))


def brightness(images: Tensor, gain: float) -> Tensor:
    """Add to HSV's value, keeping hue and saturation."""
    value = images.amax(dim=1, keepdim=True)
    # Black has no hue, and brightens to grey.
    black = (value == 0).float()
    return (images + black).mul_((value + gain * WHITE).clamp_(0, WHITE).div_(value + black))
