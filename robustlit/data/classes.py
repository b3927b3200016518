"""Class names, and which of a model's outputs each is. Where sorting leaves that open, it is never guessed."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar, get_args

import torch
from torch import Tensor

from robustlit.data.imageset import ImageSet
from robustlit.errors import InputError, nearest
from robustlit.settings.catalogue import wnids
from robustlit.settings.data import Order

Images = TypeVar("Images", bound=ImageSet)
# In the order of the published labels.
CIFAR10: tuple[str, ...] = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
FASHION = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
_KEY = "data.order (shifts.NAME.order for a shift, order= in Python)"


def numbered(count: int) -> tuple[str, ...]:
    """What classes without names are called."""
    return tuple(map(str, range(count)))


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Numbers by value; anything else as torchvision's ``ImageFolder`` sorts it, to suit models trained that way."""
    distinct = sorted(set(names))
    return tuple(sorted(distinct, key=int) if are_numbers(distinct) else distinct)


def composed(name: str) -> str:
    """One spelling for accented letters, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", name)


def check_names(classes: Iterable[object], source: str) -> tuple[str, ...]:
    names = tuple(composed(name.decode(errors="replace") if isinstance(name, bytes) else str(name)) for name in classes)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{source}: the class name {repeated[0]!r} is given twice")
    return names


def positions_of(words: Sequence[str], classes: tuple[str, ...] | None, source: str) -> tuple[Tensor, tuple[str, ...]]:
    """Labels given as names, as positions among ``classes`` (by default, the names that occur)."""
    names = classes or in_order(map(composed, words))
    position = {name: index for index, name in enumerate(names)}
    try:
        return torch.tensor([position[composed(word)] for word in words], dtype=torch.long), names
    except KeyError as error:
        raise InputError(f"{source}: the label {error} is not a class; {nearest(error.args[0], names)}") from None


def find_names(names: Iterable[str], classes: Sequence[str]) -> list[int]:
    """Each name's position among ``classes``, or -1. Case, separators and leading zeros count only to break a tie."""
    exact = {composed(name): index for index, name in enumerate(classes)}
    folded = [_fold(name) for name in classes]
    counts = Counter(folded)
    loose = {name: index for index, name in enumerate(folded) if counts[name] == 1}
    return [exact.get(composed(name), loose.get(_fold(name), -1)) for name in names]


def match_classes(images: Images, classes: Sequence[str] | None, *, by_position: bool = False) -> Images:
    """Relabel the set so that a label is a position in ``classes``. An image of any other class is refused."""
    if classes is None or tuple(classes) == images.classes:
        return images
    target = tuple(classes)
    mapping, note = _correspondence(images, target, by_position=by_position)
    table = torch.tensor(mapping)
    labels = table[images.labels]
    if (labels < 0).any():
        raise InputError(_why_unknown(images, images.classes[int(images.labels[labels < 0][0])], target))
    competing = images.competing and tuple(sorted(mapping[i] for i in images.competing if mapping[i] >= 0))
    matched = replace(images, labels=labels, classes=target, competing=competing, naming="listed")
    return matched.noting(note) if note else matched


def _correspondence(images: ImageSet, target: tuple[str, ...], *, by_position: bool) -> tuple[list[int], str | None]:
    own = images.classes
    in_place = [index if index < len(target) else -1 for index in range(len(own))]
    if by_position:
        return in_place, "classes were matched to the model's outputs by position, as asked"
    if are_wnids(own) and _is_imagenet_by_another_name(target):
        return find_names(own, wnids()), None
    if images.competing and target == numbered(len(images.competing)):
        return find_names(own, [own[index] for index in images.competing]), None
    by_name = find_names(own, target)
    # Position is trusted only if one side has no names at all and both have the same number of classes. Otherwise,
    # 200 classes numbered from 0 would quietly pass for the first 200 of ImageNet's 1,000.
    if len(own) == len(target) and max(by_name) < 0:
        if _are_positions(in_order(own) if images.order else own) and not are_numbers(target):
            return in_place, "the labels have no names, and were taken as positions among the model's classes"
        if _are_positions(target) and own in (CIFAR10, FASHION):
            return in_place, "the model's classes have no names, and were taken to be in the set's published order"
    return by_name, None


def _why_unknown(images: ImageSet, name: str, target: tuple[str, ...]) -> str:
    start, count = f"{images.title}:", len(target)
    if are_numbers([name]) and _are_positions(target):
        return f"{start} label {name} is out of range; the model has {count:,} classes, 0 to {count - 1:,}"
    cure = "if they are in the order of the model's outputs, set match=position for this set"
    if are_numbers(images.classes) != are_numbers(target):
        whose = "its" if are_numbers(images.classes) else "the model's"
        sizes = f"its {len(images.classes):,} classes cannot be matched to the model's {count:,}"
        return f"{start} {sizes}, because {whose} classes have no names; {cure}"
    return f"{start} the model has no class {name!r}; {nearest(name, target)}"


def _is_imagenet_by_another_name(classes: tuple[str, ...]) -> bool:
    in_words = classes[0].startswith("tench") and classes[-1].startswith("toilet")
    return len(classes) == len(wnids()) and (in_words or _are_positions(classes))


def _fold(name: str) -> str:
    return str(int(name)) if are_numbers([name]) else re.sub(r"[\s_]+", " ", composed(name).casefold()).strip()


def are_wnids(names: tuple[str, ...]) -> bool:
    """Whether each name is one of ImageNet-1k's."""
    return set(names) <= set(wnids())


def are_numbers(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names)


def _are_positions(names: Sequence[str]) -> bool:
    return are_numbers(names) and all(int(name) == index for index, name in enumerate(names))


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
