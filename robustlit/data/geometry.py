"""What a model takes, and the resize and centre crop that lead there without squashing the image."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robustlit.errors import InputError
from robustlit.settings.model import Interpolation

Shape = tuple[int, int, int]


class Preprocessing(NamedTuple):
    shape: Shape | None = None
    """The (C, H, W) that the model takes; ``None`` leaves the set as it is."""
    resize: int | None = None
    """The shorter side before the centre crop; by default, just enough to cover ``shape``."""
    interpolation: Interpolation = "bilinear"


class Crop(NamedTuple):
    """The size to resize an image to, and the corner of the part to keep."""

    height: int
    width: int
    top: int
    left: int


def plan_crop(height: int, width: int, shape: Shape, resize: int | None) -> Crop:
    """Rounds as torchvision's ``Resize`` and ``CenterCrop`` do, by which published figures were obtained."""
    _, rows, columns = shape
    ratios = [(rows, height), (columns, width), (resize or 0, min(height, width))]
    to, of = max(ratios, key=lambda ratio: ratio[0] / ratio[1])
    height, width = height * to // of, width * to // of
    return Crop(height, width, round((height - rows) / 2), round((width - columns) / 2))


def fit_tensor(images: Tensor, to: Preprocessing) -> Tensor:
    """Bring (N, C, H, W) images to ``to.shape``. Images that have its size already are not resampled."""
    if to.shape is None:
        return images
    channels, rows, columns = to.shape
    if images.shape[2:] != (rows, columns):
        crop = plan_crop(images.shape[2], images.shape[3], to.shape, to.resize)
        smooth = to.interpolation != "nearest"
        mode = to.interpolation if smooth else "nearest-exact"  # as Pillow's
        images = F.interpolate(images, (crop.height, crop.width), mode=mode, antialias=smooth)
        images = images[..., crop.top : crop.top + rows, crop.left : crop.left + columns].clamp(0, 1)
    return with_channels(images, channels).contiguous()


def with_channels(images: Tensor, channels: int) -> Tensor:
    own = images.shape[-3]
    if own == channels:
        return images
    if own == 1:
        return images.repeat_interleave(channels, dim=-3)
    if (own, channels) != (3, 1):
        raise InputError(f"images with {own} channels cannot be given to a model that takes {channels}")
    # ITU-R 601 luma, arranged so that a grey pixel keeps its value exactly.
    red, green, blue = images.split(1, dim=-3)
    return torch.clamp(green + 0.299 * (red - green) + 0.114 * (blue - green), 0, 1)
