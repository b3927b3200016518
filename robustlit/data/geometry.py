"""What a model takes, and the resize and crop that lead there."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robustlit.errors import InputError
from robustlit.settings.model import Frame, Interpolation

Shape = tuple[int, int, int]


class Preprocessing(NamedTuple):
    shape: Shape | None = None
    """The (C, H, W) that the model takes; ``None`` leaves the set as it is."""
    resize: int | None = None
    """The shorter side before the centre crop; by default, just enough to cover ``shape``."""
    interpolation: Interpolation = "bilinear"
    frame: Frame | None = None
    """Takes the place of ``resize``."""

    def __repr__(self) -> str:
        # Digests hold this text, and saved reports are compared by them.
        frame = f", frame={self.frame}" if self.frame else ""
        return f"Preprocessing(shape={self.shape}, resize={self.resize}, interpolation={self.interpolation!r}{frame})"


AS_IT_IS = Preprocessing()


class Crop(NamedTuple):
    """The size to resize an image to, and the corner of the part to keep, which is negative where it is padded."""

    height: int
    width: int
    top: int
    left: int

    def box(self, shape: Shape) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of what is kept of the resized image."""
        right, bottom = min(self.left + shape[2], self.width), min(self.top + shape[1], self.height)
        return max(self.left, 0), max(self.top, 0), right, bottom


def plan_crop(height: int, width: int, shape: Shape, to: Preprocessing) -> Crop:
    """Rounds as the transforms of torchvision and timm do, by which published figures were obtained."""
    _, rows, columns = shape
    if to.frame:
        height, width = _framed(height, width, to.frame)
    else:
        ratios = [(rows, height), (columns, width), (to.resize or 0, min(height, width))]
        new, old = max(ratios, key=lambda ratio: ratio[0] / ratio[1])
        height, width = height * new // old, width * new // old
    top, left = (round(spare / 2) if spare >= 0 else -(-spare // 2) for spare in (height - rows, width - columns))
    return Crop(height, width, top, left)


def _framed(height: int, width: int, frame: Frame) -> tuple[int, int]:
    rows, columns = frame.size
    if frame.mode == "squash":
        return rows, columns
    if frame.mode == "center" and rows == columns:
        return height * rows // min(height, width), width * rows // min(height, width)
    ratio = (max if frame.mode == "border" else min)(height / rows, width / columns)
    return max(round(height / ratio), 1), max(round(width / ratio), 1)


def padded(kept: Tensor, crop: Crop, shape: Shape, frame: Frame | None) -> Tensor:
    """Fill up the (..., C, H, W) part in ``crop.box`` to ``shape``, whose channels it has."""
    channels, rows, columns = shape
    if frame is None or kept.shape[-2:] == (rows, columns):
        return kept
    fill = with_channels(torch.tensor(frame.fill).view(-1, 1, 1) / 255, channels)
    whole = fill.expand(*kept.shape[:-2], rows, columns).clone()
    top, left = max(-crop.top, 0), max(-crop.left, 0)
    whole[..., top : top + kept.shape[-2], left : left + kept.shape[-1]] = kept
    return whole


def fit_tensor(images: Tensor, to: Preprocessing) -> Tensor:
    """Bring (N, C, H, W) images to ``to.shape``. Images that have its size already are not resampled."""
    if to.shape is None:
        return images
    if images.shape[2:] != to.shape[1:]:
        crop = plan_crop(images.shape[2], images.shape[3], to.shape, to)
        smooth = to.interpolation != "nearest"
        mode = to.interpolation if smooth else "nearest-exact"  # as Pillow's
        images = F.interpolate(images, (crop.height, crop.width), mode=mode, antialias=smooth)
        left, top, right, bottom = crop.box(to.shape)
        kept = with_channels(images[..., top:bottom, left:right].clamp(0, 1), to.shape[0])
        images = padded(kept, crop, to.shape, to.frame)
    return with_channels(images, to.shape[0]).contiguous()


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
