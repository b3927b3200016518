"""ImageNet-C's four blurs."""

import cv2
import numpy as np
import torch
from torch import Tensor

from robustlit.corruptions import filters
from robustlit.seeding import Draws


def defocus_blur(images: Tensor, radius: float, softness: float) -> Tensor:
    """Average over a disk whose rim is softened by a Gaussian."""
    # The published kernel leaves no room for the soft rim from radius 8 up, and so sums to a little over 1.
    half = int(radius) + (radius < 8)
    offsets = np.arange(-half, half + 1)
    disk = np.hypot(offsets[:, None], offsets) <= radius
    window = 3 if radius <= 8 else 5
    border = cv2.BORDER_CONSTANT if radius < 8 else cv2.BORDER_REFLECT_101
    kernel = cv2.GaussianBlur(disk / disk.sum(), (window, window), softness, borderType=border)
    return filters.symmetric_filter(images, kernel)


def glass_blur(images: Tensor, draws: Draws, sigma: float, reach: int, passes: int) -> Tensor:
    """Blur, let pixels take their neighbours' colours, and blur again."""
    images = filters.truncate(filters.gaussian(images, sigma))
    for choices in draws.uniform(passes, *images.shape[2:]).unbind(1):
        images = filters.rearrange(images, copy_in_turn(nearby_pixels(choices, reach)))
    return filters.gaussian(images, sigma)


def nearby_pixels(choices: Tensor, reach: int) -> Tensor:
    """From uniform (N, H, W) numbers, a partner for each pixel, offset by -reach to reach - 1 along each axis.

    Partners are (N, H * W) flat positions. A pixel near the edge is its own partner.
    """
    height, width = choices.shape[1:]
    steps = torch.arange(-reach, reach, device=choices.device)
    offsets = (steps[:, None] * width + steps).flatten()
    moves = offsets.index_select(0, (choices * len(offsets)).int().flatten()).view(len(choices), -1)
    inside = torch.zeros(height, width, dtype=torch.long, device=choices.device)
    inside[reach + 1 : max(height - reach + 1, 0), reach + 1 : max(width - reach + 1, 0)] = 1
    return moves.mul_(inside.flatten()).add_(torch.arange(height * width, device=choices.device))


def copy_in_turn(partners: Tensor) -> Tensor:
    """Where each colour comes from if every pixel, last to first, copies its partner's current colour.

    The published script means to swap, but on colour images its assignment aliases and only copies. A partner further
    on has had its turn already, so colours travel along chains, which doubling follows in a few steps.
    """
    chain = torch.maximum(partners, torch.arange(partners.shape[1], device=partners.device))
    while not torch.equal(further := chain.gather(1, chain), chain):
        chain = further
    return partners.gather(1, chain)


def motion_blur(images: Tensor, draws: Draws, radius: int, sigma: float) -> Tensor:
    return filters.streak(images, draws.uniform() * 90 - 45, radius=radius, sigma=sigma)


def zoom_blur(images: Tensor, step: float, count: int) -> Tensor:
    """The mean of the image and its enlargements by 1, 1 + step, ..., ``count`` in all."""
    total = images * 2
    for factor in np.arange(1, 2, step)[1:count].tolist():
        rows, columns = (filters.zoom_positions(size, factor, images.device) for size in images.shape[2:])
        total += filters.sample(images, rows[:, None], columns, border="nearest")
    return total.div_(count + 1)
