"""ImageNet-P's ten sequences (Hendrycks and Dietterich, 2019). Each yields (N, C, H, W) frames in order."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robustlit.corruptions import filters, noise, weather
from robustlit.seeding import Draws

_FRAMES = 31
_ABOUT_ZERO = range(-15, 16)


class Steps(NamedTuple):
    """The parameters in which CIFAR-10-P and ImageNet-P differ."""

    sigma: float
    photons: int
    motion_radius: int
    motion_sigma: float
    motion_degrees: range
    flake_size: float
    snow_radius: int
    snow_sigma: float
    brightness: float
    shifts: range
    tilt_degrees: float
    first_scale: float
    scale_step: float
    field: float
    """The side of the picture that was warped, over the side of the frame cut from it."""


CIFAR_P = Steps(0.02, 700, 6, 1.8, range(-180, 1, 9), 2, 10, 2, 0.015, range(-7, 9), 0.75, 0.7, 0.02, 1)
IMAGENET_P = Steps(0.03, 300, 10, 3, range(-120, 1, 4), 3, 14, 4, 0.02, range(-20, 21), 1, 0.4, 0.025, 256 / 224)


def _gaussian_noise(images: Tensor, draws: Draws, steps: Steps) -> Iterator[Tensor]:
    yield images
    for _ in range(1, _FRAMES):
        yield noise.gaussian_noise(images, draws, steps.sigma)


def _shot_noise(images: Tensor, draws: Draws, steps: Steps) -> Iterator[Tensor]:
    yield images
    for _ in range(1, _FRAMES):
        yield noise.shot_noise(images, draws, steps.photons)


def _motion_blur(images: Tensor, draws: Draws, steps: Steps) -> Iterator[Tensor]:
    for degrees in steps.motion_degrees:
        angles = images.new_full((len(images),), degrees)
        yield filters.streak(images, angles, radius=steps.motion_radius, sigma=steps.motion_sigma).round_()


def _zoom_blur(images: Tensor, draws: Draws, steps: Steps) -> Iterator[Tensor]:
    total = torch.zeros_like(images)
    for frame in range(_FRAMES):
        total += _warp(images, _scaling(1 + 0.004 * frame), steps)
        yield total / (frame + 1)


def _snow(images: Tensor, draws: Draws, steps: Steps) -> Iterator[Tensor]:
    flakes = weather.snowflakes(images, draws, mean=0.05, spread=0.3, size=steps.flake_size, threshold=0.5)
    for frame in range(_FRAMES):
        angles = images.new_full((len(images),), 4 * frame - 150)
        yield weather.snowfall(images, flakes, angles, radius=steps.snow_radius, sigma=steps.snow_sigma, kept=0.85)


def _brightness(images: Tensor, draws: Draws, steps: Steps) -> Iterator[Tensor]:
    for step in _ABOUT_ZERO:
        yield weather.brightness(images, step * steps.brightness)


def _translate(images: Tensor, draws: Draws, steps: Steps) -> Iterator[Tensor]:
    for shift in steps.shifts:
        yield _warp(images, np.array([[1, 0, shift], [0, 1, 0], [0, 0, 1]]), steps)


def _rotate(images: Tensor, draws: Draws, steps: Steps) -> Iterator[Tensor]:
    for degrees in _ABOUT_ZERO:
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        yield _warp(images, np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]), steps)


def _tilt(images: Tensor, draws: Draws, steps: Steps) -> Iterator[Tensor]:
    """Turn the picture about its vertical and horizontal axes, seen from as far as its diagonal is long."""
    focus = math.hypot(*images.shape[2:]) * steps.field
    for step in _ABOUT_ZERO:
        angle = math.radians(step * steps.tilt_degrees)
        cos, sin = math.cos(angle), math.sin(angle)
        # The published picture lies one pixel in front of the axes, which makes the last column.
        turned = np.array([[cos, 0, -sin], [-sin * sin, cos, -sin * cos], [cos * sin, sin, cos * cos + focus]])
        yield _warp(images, np.diag([focus, focus, 1]) @ turned, steps)


def _scale(images: Tensor, draws: Draws, steps: Steps) -> Iterator[Tensor]:
    for frame in range(_FRAMES):
        yield _warp(images, _scaling(steps.first_scale + steps.scale_step * frame), steps)


def _scaling(factor: float) -> np.ndarray:
    return np.diag([factor, factor, 1])


def _warp(images: Tensor, homography: np.ndarray, steps: Steps) -> Tensor:
    """Move each point (x, y, 1), measured from the centre, to where the homography maps it.

    ImageNet-P warps a larger picture and then crops it. We have only the crop, so its mirror image stands in for the
    margin; beyond that all is black, as published.
    """
    height, width = images.shape[2:]
    rows, columns = filters.pixel_grid(images)
    y, x = rows.double() - (height - 1) / 2, columns.double() - (width - 1) / 2
    across, down, depth = (a * x + b * y + c for a, b, c in np.linalg.inv(homography).tolist())
    across, down = across / depth, down / depth
    seen = (across.abs() <= steps.field * width / 2) & (down.abs() <= steps.field * height / 2)
    warped = filters.sample(images, down + (height - 1) / 2, across + (width - 1) / 2, border="reflect")
    return warped.mul_(seen).round_()


SEQUENCES: dict[str, Callable[[Tensor, Draws, Steps], Iterator[Tensor]]] = {
    "gaussian_noise": _gaussian_noise,
    "shot_noise": _shot_noise,
    "motion_blur": _motion_blur,
    "zoom_blur": _zoom_blur,
    "snow": _snow,
    "brightness": _brightness,
    "translate": _translate,
    "rotate": _rotate,
    "tilt": _tilt,
    "scale": _scale,
}
