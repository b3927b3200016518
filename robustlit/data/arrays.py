"""Image sets over arrays, in memory or mapped from a file."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustlit.data.classes import check_names, numbered, positions_of
from robustlit.data.imageset import ImageSet
from robustlit.data.scale import UNSTATED, Levels, Scale, Storage, depth_of
from robustlit.data.storage import LARGE_BYTES, file_stamp, is_settled, with_spread
from robustlit.errors import InputError
from robustlit.settings.data import SourceSettings
from robustlit.settings.model import MAX_SIDE

MAX_CLASSES = 100_000
_STORAGES: dict[str, Storage] = {"uint8": "uint8", "uint16": "uint16"}
_MAPPED_DIGESTS: dict[str, str] = {}


@dataclass(eq=False)
class ArrayReader:
    pixels: np.ndarray
    """(N, H, W), or four axes with the channels first or last."""
    channels_last: bool
    white: int

    def __call__(self, indices: Tensor) -> Tensor:
        chosen = self._channels_first(self.pixels[indices.cpu().numpy()])
        images = torch.from_numpy(chosen.astype(np.float32, order="C"))
        return images.div_(self.white).clamp_(0, 1)

    @property
    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self._channels_first(self.pixels[:1]).shape
        return channels, height, width

    def digest(self, needed: Tensor | None = None) -> str:
        header = repr((self.pixels.shape, self.pixels.dtype.str, self.channels_last, self.white))
        if not (mapping := self._mapping()):
            return _digest(header, self.pixels)
        if needed is not None and self.pixels.nbytes > LARGE_BYTES:
            return _digest(header, self.pixels, with_spread(needed, len(self.pixels)))
        stamp = file_stamp(mapping["filename"])
        # A map that can be written to may differ from its file.
        if self.pixels.flags.writeable or not is_settled([stamp]):
            return _digest(header, self.pixels)
        if (state := repr((header, mapping, stamp))) not in _MAPPED_DIGESTS:
            _MAPPED_DIGESTS[state] = _digest(header, self.pixels)
        return _MAPPED_DIGESTS[state]

    def __getstate__(self) -> dict[str, Any]:
        # A loader worker maps the file again, rather than being sent a copy of it.
        return {**vars(self), "pixels": self._mapping() or self.pixels}

    def __setstate__(self, state: dict[str, Any]) -> None:
        pixels = state["pixels"]
        vars(self).update(state, pixels=np.memmap(mode="r", **pixels) if isinstance(pixels, dict) else pixels)

    def _mapping(self) -> dict[str, Any] | None:
        array = self.pixels
        # A view of a map keeps the file name and offset of the whole, so they do not describe it.
        if not isinstance(array, np.memmap) or array.filename is None or isinstance(array.base, np.ndarray):
            return None
        layout = {"dtype": array.dtype, "shape": array.shape, "order": "C" if array.flags.c_contiguous else "F"}
        return {"filename": Path(array.filename), "offset": array.offset, **layout}

    def _channels_first(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.ndim == 3:
            return pixels[:, None]
        return pixels.transpose(0, 3, 1, 2) if self.channels_last else pixels


def from_arrays(
    images: Any,
    labels: Any,
    *,
    classes: Sequence[str] | None = None,
    name: str = "arrays",
    channels_last: bool | None = None,
    white: int | None = None,
) -> ImageSet:
    """A set over NumPy arrays or tensors, which are not copied.

    Images are (N, H, W), (N, C, H, W) or (N, H, W, C): integers from 0 to 255, 16-bit values, or floats in [0, 1].
    Any other scale needs ``white``, the value of full brightness.
    Labels are (N,) or (N, 1) whole numbers or names, or (N, K) one-hot rows.
    """
    scale = Scale(SourceSettings.parse({"white": white}).white)
    return array_set(images, labels, classes=classes, name=name, channels_last=channels_last, scale=scale)


def array_set(
    images: Any,
    labels: Any,
    *,
    classes: Sequence[str] | None = None,
    name: str = "arrays",
    channels_last: bool | None = None,
    scale: Scale = UNSTATED,
    other_splits: Callable[[], Iterable[Levels]] = tuple,
) -> ImageSet:
    pixels = as_array(images, f"{name}: the images")
    if pixels.ndim and not pixels.size:
        raise InputError(f"{name} is empty: it holds no images")
    if channels_last is None:
        channels_last = has_channels_last(pixels.shape, name, is_tensor=isinstance(images, Tensor))
    levels = levels_of(pixels, scale, name)
    reader = ArrayReader(pixels, channels_last, scale.white(levels, name, other_splits))
    if max(reader.shape) > MAX_SIDE:
        raise InputError(f"{name}: images of shape {reader.shape} are past the limit of {MAX_SIDE} pixels a side")
    given = as_array(labels, f"{name}: the labels")
    if given.shape[:1] != pixels.shape[:1]:
        raise InputError(f"{name} has {len(pixels):,} images, but labels of shape {given.shape}")
    positions, names = read_labels(given, classes, name)
    found = ImageSet(reader, positions, torch.arange(len(pixels)), names, reader.shape, {"name": name})
    by_name = classes is None and are_names(given)
    return replace(found, naming="sorted" if by_name else "listed", depth=depth_of(levels, reader.white))


def are_names(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "US" or (labels.dtype.kind == "O" and isinstance(labels.flat[0], str | bytes))


def as_array(values: Any, what: str) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        return np.asanyarray(values)
    except (ValueError, TypeError):
        raise InputError(f"{what} differ in shape; images of mixed sizes can be given as folders") from None


def read_labels(labels: np.ndarray, classes: Sequence[str] | None, name: str) -> tuple[Tensor, tuple[str, ...]]:
    """Each label's position among the classes, and the classes' names."""
    names = None if classes is None else check_names(classes, name)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "biuf":
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise InputError(f"{name}: labels of shape {labels.shape} are not one-hot; give one class for each image")
        labels, names = labels.argmax(1), names or numbered(labels.shape[1])
    if labels.ndim != 1:
        raise InputError(f"{name}: labels must have shape (N,), (N, 1) or (N, classes), not {labels.shape}")
    if labels.dtype.kind in "USO":
        return positions_of(
            [w.decode(errors="replace") if isinstance(w, bytes) else str(w) for w in labels], names, name
        )
    if labels.dtype.kind not in "biuf":
        raise InputError(f"{name}: labels must be whole numbers or names, not {labels.dtype}")
    if labels.dtype.kind == "f" and (broken := labels[labels != np.floor(labels)]).size:
        raise InputError(f"{name}: labels must be whole numbers, but one is {broken[0]:g}")
    count = MAX_CLASSES if names is None else len(names)
    for extreme in (labels.min().item(), labels.max().item()):
        if not 0 <= extreme < count:
            raise InputError(f"{name}: label {extreme} is out of range; labels run from 0 to at most {count - 1:,}")
    return torch.from_numpy(labels.astype(np.int64)), names or numbered(int(labels.max()) + 1)


def _digest(header: str, pixels: np.ndarray, rows: list[int] | None = None) -> str:
    state = sha256(header.encode())
    for start in range(0, len(pixels if rows is None else rows), 256):
        part = slice(start, start + 256)
        state.update(np.ascontiguousarray(pixels[part if rows is None else rows[part]]).data)
    return state.hexdigest()


def has_channels_last(shape: tuple[int, ...], name: str, *, is_tensor: bool) -> bool:
    if len(shape) == 3:
        return False
    if len(shape) != 4:
        raise InputError(f"{name}: images must have shape (N, H, W), (N, C, H, W) or (N, H, W, C), not {shape}")
    first, last = shape[1] in (1, 3), shape[3] in (1, 3)
    if first != last:
        return last
    if is_tensor:  # channels come first by PyTorch's convention
        return False
    cause = "either axis could be the channels" if first else "expected 1 or 3 channels, first or last"
    raise InputError(
        f"{name}: the channel order of shape {shape} is unclear ({cause}); from_arrays takes channels_last"
    )


def levels_of(pixels: np.ndarray, scale: Scale, name: str) -> Levels:
    if pixels.dtype.kind not in "biuf":
        raise InputError(f"{name}: images must be uint8 or floats in [0, 1], not {pixels.dtype}")
    if pixels.dtype == np.uint8 and not scale.doubts_bytes and pixels[:64].max() > 1:  # spares a pass over a file
        return Levels("uint8", 0, 255)
    storage = "floats" if pixels.dtype.kind in "bf" else _STORAGES.get(pixels.dtype.name, "other integers")
    if storage == "uint16" and (high := pixels[:64].max()) >= 2**15 and not scale.stated and not scale.precedent:
        return Levels(storage, 0, float(high))
    return Levels(storage, float(pixels.min()), float(pixels.max()))
