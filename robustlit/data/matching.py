"""Bringing a set to a model: its classes, its size and its channels, each change noted for the report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from robustlit.data.classes import match_classes
from robustlit.data.decoding import FileReader
from robustlit.data.geometry import AS_IT_IS, Preprocessing, fit_tensor
from robustlit.data.imageset import ImageSet, short_hash
from robustlit.errors import InputError

_SIZE_NOTE, _CHANNEL_NOTE = "images of ", "the channels "
_IMAGENET_CROP, _IMAGENET_RESIZE = (224, 224), 256


@dataclass(frozen=True, eq=False)
class _Fitted:
    source: ImageSet
    to: Preprocessing

    def __call__(self, indices: Tensor) -> Tensor:
        return fit_tensor(self.source.read(indices), self.to)

    def digest(self, needed: Tensor | None = None) -> str:
        return short_hash(self.source.digest(needed), self.to)


def unfitted(images: ImageSet) -> ImageSet:
    """A set of arrays in the size and channels in which it is stored."""
    while isinstance(images.read, _Fitted):
        images = replace(images.read.source, labels=images.labels, indices=images.indices)
    return images


def match_to_model(
    images: ImageSet,
    *,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing = AS_IT_IS,
    by_position: bool = False,
) -> ImageSet:
    """The set with labels that are positions in ``classes``, and images of the shape that the model takes."""
    return fit(match_classes(images, classes, by_position=by_position), preprocessing)


def check_published_size(title: str, size: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if size != wanted:
        raise InputError(
            f"{title} has {size[0]}x{size[1]} images but the model takes {wanted[0]}x{wanted[1]}; "
            "resizing would change what is measured, so generate them at the model's size instead"
        )


def fit(images: ImageSet, to: Preprocessing) -> ImageSet:
    """Resize and centre-crop, unless all the images have the model's size already: those pass pixel for pixel."""
    if to.shape is None:
        return images
    channels, rows, columns = to.shape
    to = to._replace(shape=(channels, rows, columns))
    if images.origin.get("pixel_for_pixel"):
        check_published_size(images.title, images.shape[1:], (rows, columns))
    reader: FileReader | _Fitted
    if isinstance(images.read, FileReader):
        # Files are resampled once, from their own pixels, so an earlier fit and its notes no longer apply.
        own_channels, size = images.read.survey.shape[0], images.read.survey.size
        if size == (rows, columns):
            to = to._replace(resize=None, frame=None)
        elif images.read.imagenet and (rows, columns) == _IMAGENET_CROP:
            to = to._replace(resize=to.resize or _IMAGENET_RESIZE)
        reader = replace(images.read, to=to)
        notes = [note for note in images.origin.get("notes", ()) if not note.startswith((_SIZE_NOTE, _CHANNEL_NOTE))]
        images = images.with_origin(notes=notes)
    elif images.shape == to.shape:
        return images
    else:
        own_channels, size = images.shape[0], images.shape[1:]
        reader = _Fitted(images, to)
    if size != (rows, columns):
        before = "mixed sizes" if size is None else f"{size[0]}x{size[1]} pixels"
        images = images.noting(f"{_SIZE_NOTE}{before} were {_resizing(to)} to {rows}x{columns}")
    if own_channels != channels:
        change = "from colour to grey" if channels == 1 else "from grey to colour"
        images = images.noting(f"{_CHANNEL_NOTE}were converted {change}")
    return replace(images, read=reader, shape=(channels, rows, columns))


def _resizing(to: Preprocessing) -> str:
    if to.frame is None:
        return f"resized {f'to a shorter side of {to.resize}' if to.resize else 'in proportion'} and centre-cropped"
    verb = {"center": "resized to cover", "squash": "squashed to", "border": "resized to fit"}[to.frame.mode]
    return f"{verb} {to.frame.size[0]}x{to.frame.size[1]} and centre-cropped or padded"
