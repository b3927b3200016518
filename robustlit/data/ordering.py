"""Which output a class has in a model that states no classes. Where sorting leaves that open, it is never guessed."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from robustlit.data.classes import are_numbers, in_order, match_classes, numbered
from robustlit.data.imageset import ImageSet
from robustlit.errors import InputError
from robustlit.settings.data import Order

_KEY = "data.order (shifts.NAME.order for a shift, order= in Python)"


def with_order(images: ImageSet, order: Order | None) -> ImageSet:
    """The set with its classes sorted as the user says, unless it lists them itself."""
    if order is None:
        return images
    if images.naming == "sorted":
        images = replace(match_classes(images, _sorted(images.classes, order)), naming="sorted")
    return replace(images, order=order)


def match_to_outputs(images: ImageSet, outputs: int, *, by_position: bool = False) -> ImageSet:
    """A network takes the set's own classes if it has as many outputs, and else numbers."""
    if outputs == len(images.classes) or by_position:
        _refuse_open_order(images, images.classes)
    if outputs != len(images.classes):
        target = numbered(outputs) if by_position else _numbered_outputs(images, outputs)
        images = match_classes(images, target, by_position=by_position)
    return replace(images, naming="outputs")


def match_to_clean(images: ImageSet, clean: ImageSet, *, by_position: bool = False) -> ImageSet:
    """A shift in the classes of the clean set, which may be mere positions among the outputs."""
    images = with_order(images, images.order or clean.order)
    if clean.naming == "outputs" and by_position:
        _refuse_open_order(images, images.classes)
    elif clean.naming == "outputs" and clean.classes == numbered(len(clean.classes)):
        return replace(match_classes(images, _numbered_outputs(images, len(clean.classes))), classes=clean.classes)
    return match_classes(images, clean.classes, by_position=by_position)


def _numbered_outputs(images: ImageSet, outputs: int) -> tuple[str, ...]:
    """Classes that are named by number, unpadded, may have been sorted as text along with those that are missing."""
    names = numbered(outputs)
    if not set(images.classes) <= set(names):
        return names
    if images.naming != "sorted":
        if images.classes == in_order(images.classes):
            return names
        images = replace(images, naming="sorted")  # an ImageFolder's list
    _refuse_open_order(images, names)
    return _sorted(names, images.order or "number")


def _refuse_open_order(images: ImageSet, outputs: Sequence[str]) -> None:
    if images.naming != "sorted" or images.order:
        return
    as_text, own = _sorted(outputs, "text"), set(images.classes)
    for order in get_args(Order):
        for place, (first, second) in enumerate(zip(as_text, _sorted(outputs, order), strict=True)):
            if first != second and (first in own or second in own):
                raise InputError(
                    f"{images.title}: the model states no classes, and its output {place} could be {first!r} or "
                    f"{second!r}; set {_KEY} to text for the first, as torchvision's ImageFolder sorts, or to {order} "
                    "for the second, or list model.classes"
                )


def _sorted(names: Sequence[str], order: Order) -> tuple[str, ...]:
    if order == "text":
        return tuple(sorted(names))
    if are_numbers(names):
        return in_order(names)

    def key(name: str) -> tuple[str, str]:
        spelling = name.casefold() if order == "caseless" else name
        return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), spelling), name

    return tuple(sorted(names, key=key))
