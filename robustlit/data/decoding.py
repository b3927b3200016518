"""Image files, decoded on demand in threads."""

import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from io import BytesIO
from statistics import median_low
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from robustlit.data.digests import Listing
from robustlit.data.geometry import Preprocessing, Shape, plan_crop, with_channels
from robustlit.data.stores import Store, reading
from robustlit.errors import InputError

MAX_PIXELS = 80_000_000
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
)
# Pillow would otherwise hand a PostScript file with any suffix to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "AVIF")
_SURVEYED = 512
_LARGEST_COMMON_SIDE = 224
_LARGEST_KEPT_SIDE = 1024


class Survey(NamedTuple):
    """What the headers of a set's files say."""

    shape: Shape
    """The shape that suits them where no model asks for one."""
    size: tuple[int, int] | None
    """Their (H, W), if they all have the same."""
    colour: bool


@dataclass(frozen=True, eq=False)
class FileReader:
    store: Store
    names: tuple[str, ...]
    survey: Survey
    to: Preprocessing
    imagenet: bool = False
    """Ignore EXIF rotation and transparency, as the loaders behind every published ImageNet figure do."""
    labelling: str = ""
    """A hash of the files' classes: a file that moves to another class may keep its place in the order."""

    def __call__(self, indices: Tensor) -> Tensor:
        shape = self.to.shape or self.survey.shape
        images = torch.empty(len(indices), *shape)
        names = [self.names[index] for index in indices.tolist()]
        pixels = images.numpy()  # threads do not inherit inference mode, so they write through NumPy

        def decode(row: int) -> None:
            pixels[row] = self._decode(names[row], shape)

        # Tiny files are decoded faster than threads can hand the interpreter to one another.
        tiny = self.survey.size is not None and max(self.survey.size) <= 64
        threads = 1 if tiny else min(torch.get_num_threads(), 16)
        with _without_pillow_warnings(), ThreadPoolExecutor(threads) as pool:
            list((pool.map if threads > 1 else map)(decode, range(len(names))))
        return images

    def digest(self, needed: Tensor | None = None) -> str:
        content = Listing(self.store, self.names).digest(needed)
        return sha256(repr((self.to, self.survey, self.imagenet, self.labelling, content)).encode()).hexdigest()

    def _decode(self, name: str, shape: Shape) -> np.ndarray:
        channels, rows, columns = shape
        with _opened(self.store, name) as image:
            image.load()
            if not self.imagenet:
                ImageOps.exif_transpose(image, in_place=True)
            image = plain_image(image, flatten=not self.imagenet)
        crop = plan_crop(image.height, image.width, shape, self.to.resize)
        if crop.width * crop.height > MAX_PIXELS:
            raise InputError(f"{self.store.path / name} is too long and thin to resize: {image.height}x{image.width}")
        if (crop.width, crop.height, columns, rows) != (*image.size, *image.size):
            image = image.resize((crop.width, crop.height), Image.Resampling[self.to.interpolation.upper()])
            image = image.crop((crop.left, crop.top, crop.left + columns, crop.top + rows))
        pixels: np.ndarray = np.atleast_3d(np.asarray(image, dtype=np.float32)).transpose(2, 0, 1)
        pixels = pixels.clip(0, 1) if image.mode == "F" else pixels / 255
        return pixels if len(pixels) in (1, channels) else with_channels(torch.from_numpy(pixels), channels).numpy()


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def survey(store: Store, names: tuple[str, ...], *, most: int = _SURVEYED) -> Survey:
    """Read the headers of up to ``most`` evenly spread files."""
    sizes, colour = [], False
    with _without_pillow_warnings():
        for name in names[:: -(-len(names) // most)]:
            with _opened(store, name) as image:
                turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) and image.format != "TIFF"
                sizes.append(image.size if turned else image.size[::-1])
                colour = colour or Image.getmodebase(image.mode) != "L"
    size = sizes[0] if len(set(sizes)) == 1 else None
    side = min(median_low(map(min, sizes)), _LARGEST_COMMON_SIDE)
    height, width = size if size and max(size) <= _LARGEST_KEPT_SIDE else (side, side)
    return Survey((3 if colour else 1, height, width), size, colour)


@contextmanager
def _opened(store: Store, name: str) -> Iterator[Image.Image]:
    path = f"{store.path}/{name}"
    too_large = f"{path} is larger than the limit of {MAX_PIXELS // 10**6} megapixels"
    with reading(path):
        try:
            image = Image.open(BytesIO(store.read(name)), formats=_FORMATS)
        except UnidentifiedImageError:
            raise InputError(f"cannot read {path}: it is not an image in a known format") from None
        except Image.DecompressionBombError:
            raise InputError(too_large) from None
        if image.width * image.height > MAX_PIXELS:
            raise InputError(too_large)
        yield image


def plain_image(image: Image.Image, *, flatten: bool = True) -> Image.Image:
    """8-bit grey or RGB, or floats in [0, 1] for deeper grey. What is transparent lies on white."""
    if image.mode.startswith(("I", "F")):
        white = 1 if image.mode == "F" else 65535
        values = np.asarray(image, dtype=np.float32) / white
        if not (values.min() >= 0 and values.max() <= 1):
            raise ValueError(f"its pixels lie outside [0, {white}]")
        return Image.fromarray(values)
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if flatten and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


@contextmanager
def _without_pillow_warnings() -> Iterator[None]:
    """Oversize images are refused here, and damaged EXIF records do not concern the pixels."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        yield
