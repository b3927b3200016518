"""A hash of each image, by which copies are told. These stay in memory: one would show that its image was used."""

from collections.abc import Iterator
from math import prod

import numpy as np
from PIL import Image

from robustlit.data.decoding import FileReader
from robustlit.data.imageset import ImageSet
from robustlit.data.matching import unfitted
from robustlit.data.pictures import without_pillow_warnings
from robustlit.data.storage import KEY, Listing, key_of

_VALUES_AT_ONCE = 2**22
_BYTES_AS_HALVES = (np.arange(256) / 255).astype(np.float16).astype(np.float32)


def pixel_keys(images: ImageSet) -> np.ndarray:
    """Equal for the same pixels at their own size, whatever the file's format or the array's type."""
    if not isinstance(reader := images.read, FileReader):
        return input_keys(unfitted(images))
    with without_pillow_warnings():
        return Listing(reader.store, reader.names).keys(
            images.indices.tolist(),
            lambda name: _pixel_key(reader.original(name)),
            kind=repr((reader.whites, reader.scale, reader.imagenet)),
        )


def input_keys(images: ImageSet) -> np.ndarray:
    """The same, of the images as the model gets them."""
    return np.array([_pixel_key(image.transpose(1, 2, 0)) for image in _each(images)], KEY)


def stored_keys(images: ImageSet) -> np.ndarray:
    """Of each file's bytes, which unlike a JPEG's pixels are the same on every machine, or of an array's values."""
    if isinstance(reader := images.read, FileReader):
        return Listing(reader.store, reader.names).file_keys(images.indices.tolist())
    return np.array([key_of(image.tobytes()) for image in _each(unfitted(images))], KEY)


def views(images: ImageSet) -> Iterator[np.ndarray]:
    """Every kind of key by which a set may be recognised, the cheapest first."""
    if isinstance(images.read, FileReader):
        yield stored_keys(images)
    yield pixel_keys(images)


def own_size(images: ImageSet) -> tuple[int, ...] | None:
    """The (H, W) in which the images are stored, unless they differ."""
    return images.read.survey.size if isinstance(images.read, FileReader) else unfitted(images).shape[1:]


def _each(images: ImageSet) -> Iterator[np.ndarray]:
    for batch in images.batches(max(_VALUES_AT_ONCE // prod(images.shape), 1)):
        yield from batch.images.numpy(force=True)


def _pixel_key(image: Image.Image | np.ndarray) -> int:
    """Of an 8-bit image or of (H, W, C) floats, as 16-bit levels. Grey is the same in one channel as in three."""
    pixels = _unrounded(np.atleast_3d(np.asarray(image)))
    levels = (
        pixels.astype("<u2") * np.uint16(257) if pixels.dtype == np.uint8 else np.rint(pixels * 65535).astype("<u2")
    )
    if all(np.array_equal(levels[..., 0], levels[..., channel]) for channel in range(1, levels.shape[2])):
        levels = levels[..., :1]
    return key_of(repr(levels.shape).encode() + levels.tobytes())


def _unrounded(pixels: np.ndarray) -> np.ndarray:
    """The 8-bit image, if these are its values in float16: that loses none of them, but misses their 16-bit levels."""
    if pixels.dtype == np.uint8:
        return pixels
    nearest = np.rint(pixels * 255).astype(np.uint8)
    return nearest if np.array_equal(_BYTES_AS_HALVES[nearest], pixels) else pixels
