"""The official masks of ImageNet-A and -R, under which only 200 of the 1,000 logits compete."""

import re
from dataclasses import replace
from pathlib import Path

from robustlit.data.classes import are_wnids, find_names, match_classes, numbered
from robustlit.data.decoding import FileReader
from robustlit.data.imageset import ImageSet
from robustlit.errors import InputError
from robustlit.settings.catalogue import wnids

_TITLES = {"imagenet_a": "ImageNet-A", "imagenet_r": "ImageNet-R"}
_IMAGENET_FILE = re.compile(r"ILSVRC2012_|n\d{8}_\d+\.")
# Five classes picked at random lie within one of the lists once in some 1,600 times.
_TELLING = 5


def apply_mask(images: ImageSet, mask: str) -> ImageSet:
    """Apply the official list, never the folders at hand: a partial copy would shrink the mask and raise accuracy."""
    if mask == "none" or (mask == "auto" and not are_wnids(images.classes)):
        return images
    if images.classes == numbered(len(images.classes)):
        raise InputError(f"{images.title}: mask={mask} needs classes that are named by WordNet id")
    present = {images.classes[label] for label in images.labels.unique().tolist()}
    fitting = [name for name in _TITLES if present <= set(wnids(name))]
    if mask == "auto":
        if not fitting:
            return images
        if (mask := _recognise(images, fitting, len(present))) == "none":
            return images.noting(f"all logits compete; if this is part of {_TITLES[fitting[0]]}, set mask={fitting[0]}")
    elif mask not in fitting:
        raise InputError(f"{images.title}: {min(present - set(wnids(mask)))!r} is not a class of {_TITLES[mask]}")
    masked = replace(match_classes(images, wnids()), competing=tuple(find_names(wnids(mask), wnids())))
    note = f"only the 200 logits of {_TITLES[mask]} compete; this copy has {len(present)} of its classes"
    return masked.with_origin(mask=mask).noting(note)


def _recognise(images: ImageSet, fitting: list[str], classes: int) -> str:
    first_file = Path(images.title)
    if isinstance(images.read, FileReader):
        first_file = images.read.store.path / images.read.names[0]
    if _IMAGENET_FILE.match(first_file.name):
        return "none"
    for part in reversed(first_file.parts[:-2] if isinstance(images.read, FileReader) else first_file.parts):
        if named := re.search(r"imagenet[-_ ]?([ar])(?![a-z])|sketch", part, re.IGNORECASE):
            mask = f"imagenet_{(named[1] or '').lower()}"
            return mask if mask in fitting else "none"
    if classes < _TELLING:
        return "none"
    if len(fitting) > 1:
        raise InputError(
            f"{images.title} could be part of ImageNet-A or -R; set mask to imagenet_a, imagenet_r or none"
        )
    return fitting[0]
