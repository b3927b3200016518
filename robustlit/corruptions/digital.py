"""Contrast, elastic warps, pixelation and JPEG."""

from functools import lru_cache

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robustlit.corruptions import filters
from robustlit.seeding import Draws

_FIELD_STEPS = 2048


def contrast(images: Tensor, kept: float) -> Tensor:
    """Pull each channel towards its mean."""
    means = images.sum(dim=(2, 3), keepdim=True, dtype=torch.float64) / images.shape[2:].numel()
    return (images * kept).add_((means * (1 - kept)).float())


def elastic_transform(images: Tensor, draws: Draws, strength: float, smoothness: float, jitter: float) -> Tensor:
    """A random affine map, then displacement by blurred uniform noise. Lengths are shares of the shorter side."""
    side = min(images.shape[2:])
    if jitter:
        images = _random_affine(images, (draws.uniform(3, 2) * 2 - 1) * (jitter * side))
    if not strength:
        return images
    noise = draws.uniform(2, *images.shape[2:]).sub_(0.5).mul_(2 * _FIELD_STEPS).round_()
    field = filters.gaussian(noise, smoothness * side, border="reflect", reach=3).mul_(strength * side / _FIELD_STEPS)
    rows, columns = filters.pixel_grid(images)
    return filters.sample(images, field[:, 0] + rows, field[:, 1] + columns, border="reflect")


def _random_affine(images: Tensor, moves: Tensor) -> Tensor:
    """Warp so that three corners of a central square move by (N, corner, xy) pixels."""
    height, width = images.shape[2:]
    span = 2 * max(min(height, width) // 3, 1)
    lower_right, upper_right, upper_left = moves[..., None, None].unbind(1)
    xx, yx = ((upper_right - upper_left) / span).unbind(1)
    xy, yy = ((lower_right - upper_right) / span).unbind(1)
    xx, yy = xx + 1, yy + 1
    shift_x, shift_y = ((lower_right + upper_left) / 2).unbind(1)
    rows, columns = filters.pixel_grid(images)
    determinant = xx * yy - xy * yx
    x, y = (columns - width // 2 - shift_x) / determinant, (rows - height // 2 - shift_y) / determinant
    return filters.sample(images, (xx * y + height // 2) - yx * x, (yy * x + width // 2) - xy * y, border="mirror")


def pixelate(images: Tensor, scale: float) -> Tensor:
    """Shrink and enlarge with Pillow's box filter."""
    matrices = (_box_matrix(size, scale, images.device) for size in images.shape[2:])
    return filters.separable(images, *matrices).add_(0.5)


@lru_cache(maxsize=32)
def _box_matrix(size: int, scale: float, device: torch.device) -> Tensor:
    identity = Image.fromarray(np.eye(size, dtype=np.float32))
    small = identity.resize((size, max(int(size * scale), 1)), Image.Resampling.BOX)
    return filters.fixed_point(np.asarray(small.resize((size, size), Image.Resampling.BOX)), device)


def jpeg_compression(images: Tensor, quality: int) -> Tensor:
    """A round trip through libjpeg, which runs on the CPU wherever the images are."""
    pictures = images.byte().flip(1).permute(0, 2, 3, 1).contiguous().cpu().numpy()
    for picture in pictures:
        _, encoded = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, quality])
        picture[:] = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED)).reshape(picture.shape)
    return torch.from_numpy(pictures).to(images.device).permute(0, 3, 1, 2).contiguous().flip(1)
