"""Image files, decoded on demand in threads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from robustlit.data.classes import are_wnids
from robustlit.data.geometry import AS_IT_IS, Preprocessing, Shape, padded, plan_crop, with_channels
from robustlit.data.imageset import ImageSet, short_hash
from robustlit.data.pictures import MAX_PIXELS, opened, storage_of, stored_values, without_pillow_warnings
from robustlit.data.scale import Levels, Scale, Storage, check_range, depth_of
from robustlit.data.storage import Listing, Store, each_file
from robustlit.errors import InputError

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
)
_SURVEYED = 512
_DECODED_FOR_LEVELS = 64
_LARGEST_COMMON_SIDE = 224
_LARGEST_KEPT_SIDE = 1024


class Survey(NamedTuple):
    """What the headers of a set's files say."""

    shape: Shape
    """The shape that suits them where no model asks for one."""
    size: tuple[int, int] | None
    """Their (H, W), if they all have the same."""
    colour: bool
    examples: Mapping[Storage, Sequence[str]]
    lossless: bool


@dataclass(frozen=True, eq=False)
class FileReader:
    store: Store
    names: tuple[str, ...]
    survey: Survey
    whites: Mapping[Storage, int]
    """The value of white in each kind of file that the survey met."""
    scale: Scale
    """For a file of another kind."""
    imagenet: bool = False
    """Ignore EXIF rotation and transparency, as the loaders behind every published ImageNet figure do."""
    labelling: str = ""
    """A hash of the files' classes: a file that moves to another class may keep its place in the order."""
    to: Preprocessing = AS_IT_IS

    def __call__(self, indices: Tensor) -> Tensor:
        shape = self.to.shape or self.survey.shape
        images = torch.empty(len(indices), *shape)
        names = [self.names[index] for index in indices.tolist()]
        pixels = images.numpy()  # threads do not inherit inference mode, so they write through NumPy

        def decode(row: int) -> None:
            pixels[row] = self._decode(names[row], shape)

        with without_pillow_warnings():
            each_file(decode, range(len(names)), threaded=self.survey.size is None or max(self.survey.size) > 64)
        return images

    def digest(self, needed: Tensor | None = None) -> str:
        reading = (self.to, self.survey.shape, dict(self.whites), self.imagenet, self.labelling)
        return short_hash(reading, Listing(self.store, self.names).digest(needed))

    def original(self, name: str) -> Image.Image | np.ndarray:
        """A file at its own size: an 8-bit image, or (H, W, C) floats in [0, 1]."""
        storage, values = stored_values(self.store, name, as_shown=not self.imagenet)
        white = self.whites.get(storage)
        if storage == "uint8" and white in (None, 255):
            return values
        path, pixels = f"{self.store.path}/{name}", np.atleast_3d(np.asarray(values, np.float32))
        levels = _levels(storage, pixels)
        check_range(levels, white := white or self.scale.white(levels, path), path)
        pixels = (pixels / white).clip(0, 1)
        return pixels[..., :3] * pixels[..., 3:] + (1 - pixels[..., 3:]) if pixels.shape[2] == 4 else pixels

    def _decode(self, name: str, shape: Shape) -> np.ndarray:
        channels, rows, columns = shape
        original = self.original(name)
        deep = isinstance(original, np.ndarray)
        planes = (
            [original] if isinstance(original, Image.Image) else [*map(Image.fromarray, np.moveaxis(original, 2, 0))]
        )
        width, height = planes[0].size
        crop = plan_crop(height, width, shape, self.to)
        if crop.width * crop.height > MAX_PIXELS:
            raise InputError(f"{self.store.path / name} is too long and thin to resize: {height}x{width}")
        if (crop.width, crop.height, columns, rows) != (width, height, width, height):
            resampling = Image.Resampling[self.to.interpolation.upper()]
            planes = [plane.resize((crop.width, crop.height), resampling).crop(crop.box(shape)) for plane in planes]
        if deep:
            pixels = np.stack([np.asarray(plane) for plane in planes]).clip(0, 1)
        else:
            pixels = np.atleast_3d(np.asarray(planes[0], np.float32)).transpose(2, 0, 1) / 255
        if len(pixels) in (1, channels) and not self.to.frame:
            return pixels
        return padded(with_channels(torch.from_numpy(pixels), channels), crop, shape, self.to.frame).numpy()


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def read_files(
    store: Store,
    names: tuple[str, ...],
    labels: Tensor,
    classes: tuple[str, ...],
    scale: Scale,
    *,
    other_splits: Sequence[Sequence[str]] = (),
    surveyed: int = _SURVEYED,
    labelling: str = "",
) -> ImageSet:
    """A set of which only a few files are read now. ``other_splits`` are its other files, which share its scale."""

    def others() -> Iterator[Levels]:
        return (levels for split in other_splits for levels in _sampled_levels(store, _survey(store, split), scale))

    found = _survey(store, names, most=surveyed)
    own = list(_sampled_levels(store, found, scale))
    whites = {levels.storage: scale.white(levels, str(store.path), others) for levels in own}
    depth = next(filter(None, (depth_of(levels, whites[levels.storage]) for levels in own)), None)
    reader = FileReader(store, names, found, whites, scale, are_wnids(classes), labelling)
    return ImageSet(
        reader, labels, torch.arange(len(names)), classes, found.shape, {"path": str(store.path)}, depth=depth
    )


def _survey(store: Store, names: Sequence[str], *, most: int = _SURVEYED) -> Survey:
    """Read the headers of up to ``most`` evenly spread files."""
    sizes, colour, lossless, examples = [], False, True, defaultdict(list)
    with without_pillow_warnings():
        for name in _spread(names, most):
            with opened(store, name) as image:
                examples[storage_of(image)].append(name)
                turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) and image.format != "TIFF"
                sizes.append(image.size if turned else image.size[::-1])
                colour = colour or Image.getmodebase(image.mode) != "L"
                lossless = lossless and image.format in ("PNG", "BMP", "PPM", "GIF")
    size = sizes[0] if len(set(sizes)) == 1 else None
    side = min(median_low(map(min, sizes)), _LARGEST_COMMON_SIDE)
    height, width = size if size and max(size) <= _LARGEST_KEPT_SIDE else (side, side)
    return Survey((3 if colour else 1, height, width), size, colour, dict(examples), lossless)


def _sampled_levels(store: Store, found: Survey, scale: Scale) -> Iterator[Levels]:
    for storage, names in sorted(found.examples.items()):
        ranges = []
        with without_pillow_warnings():
            for name in _spread(names, _DECODED_FOR_LEVELS):
                _, low, high = _levels(
                    storage, np.atleast_3d(np.asarray(stored_values(store, name, as_shown=False)[1]))
                )
                ranges.append((0, 0) if low == high == 1 else (low, high))  # one flat tone is no sign of a mask
                if storage == "uint8" and high > 1 and not scale.doubts_bytes:
                    break
        yield Levels(storage, float(np.min(ranges)), float(np.max(ranges)))


def _levels(storage: Storage, pixels: np.ndarray) -> Levels:
    return Levels(storage, float(pixels[..., :3].min()), float(pixels[..., :3].max()))


def _spread(names: Sequence[str], most: int) -> Sequence[str]:
    return names[:: -(-len(names) // most)]
