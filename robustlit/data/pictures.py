"""Opening one image file, and getting at the values that it stores."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from robustlit.data.scale import Storage
from robustlit.data.storage import Store, reading
from robustlit.errors import InputError

MAX_PIXELS = 80_000_000
# Pillow would otherwise hand a PostScript file with any suffix to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "AVIF")


@contextmanager
def opened(store: Store, name: str) -> Iterator[Image.Image]:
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


def storage_of(image: Any) -> Storage:
    """Of a file that is open and not loaded yet. Pillow's mode does not show the depth of colour."""
    if image.mode.startswith(("I", "F")):
        return "floats" if image.mode == "F" else "16-bit files"
    if image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "TIFF", "PPM"):
        return "uint8"
    if image.format == "TIFF":
        deep = 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    else:
        deep = any(args[-1] == 65535 or args[-4:] == ";16B" for *_, args in image.tile)
    return "16-bit files" if deep else "uint8"


def stored_values(store: Store, name: str, *, as_shown: bool) -> tuple[Storage, Image.Image | np.ndarray]:
    """An 8-bit grey or RGB image, or else an (H, W, C) array of grey, RGB or RGBA.

    ``as_shown`` applies EXIF rotation and keeps transparency, which in 8 bits is laid on white here.
    """
    with opened(store, name) as image:
        storage = storage_of(image)
        if storage != "uint8" and image.mode in ("RGB", "RGBA"):
            return storage, _deep_colour(image, store.read(name), as_shown=as_shown)
        image.load()
        if as_shown:
            ImageOps.exif_transpose(image, in_place=True)
        return storage, plain_image(image, flatten=as_shown) if storage == "uint8" else np.atleast_3d(np.asarray(image))


def plain_image(image: Image.Image, *, flatten: bool = True) -> Image.Image:
    """8-bit grey or RGB, where what is transparent lies on white. Deeper grey stays as it is."""
    if image.mode.startswith(("I", "F")):
        return image
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if flatten and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


@contextmanager
def without_pillow_warnings() -> Iterator[None]:
    """Oversize images are refused here, and damaged EXIF records do not concern the pixels."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        yield


def _deep_colour(image: Image.Image, content: bytes, *, as_shown: bool) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour, which of 12 bits leaves four."""
    import cv2

    exif = image.getexif()
    if exif.get(ExifTags.Base.PlanarConfiguration) == 2:
        raise ValueError("its 16-bit colours lie in separate planes; save it interleaved, or as PNG")
    if (values := cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
        raise ValueError("its pixels cannot be decoded")
    planes = [Image.fromarray(values[..., at]) for at in (2, 1, 0, 3)[: values.shape[2] if as_shown else 3]]
    if as_shown and image.format != "TIFF":  # OpenCV turns a TIFF by itself
        for plane in planes:
            plane.info["exif"] = exif.tobytes()
            ImageOps.exif_transpose(plane, in_place=True)
    return np.dstack([np.asarray(plane) for plane in planes])
