"""Keeping a model's training images out of a test set, or refusing the set where they cannot be picked out."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from robustlit.data.geometry import Preprocessing
from robustlit.data.identity import input_keys, own_size, pixel_keys
from robustlit.data.imageset import ImageSet
from robustlit.data.known import open_known
from robustlit.data.matching import fit
from robustlit.data.paths import open_path
from robustlit.data.record import holdout, is_related, recognise
from robustlit.data.scale import Scale
from robustlit.data.splits import split_named
from robustlit.errors import InputError
from robustlit.settings.catalogue import DEFAULT_ROOT, KNOWN_SETS
from robustlit.settings.data import HeldOut

_CURE = "set data.held_out=null (held_out=None in Python) to use all of its images"


def screen(images: ImageSet, record: HeldOut | None, beside: Callable[[], ImageSet] | None = None) -> ImageSet:
    """The set without the images that ``record``'s training used. ``beside`` opens the set's own training split.

    The record itself knows the sets that training met. Any other is compared with the training set, pixel for pixel,
    if that can still be had, and else with the record's sketches.
    """
    if record is None or images.held_out == record:
        return images
    images = replace(images, held_out=record)
    if images.published:
        return _with_copies_noted(images, record)
    seen = recognise(images, record)
    here = str(Path(images.title).absolute()) if record.path else images.title
    if seen is not None and (source := record.path or record.name) not in (None, here):
        images = images.with_origin(copy_of=source)
    divided = seen is not None and record.share is not None
    seen = _compare(images, record, beside) if seen is None else seen
    fresh = images.subset(torch.from_numpy(~seen))
    if not len(fresh):
        if divided:
            raise InputError(f"{images.title} has too few distinct images in each class to hold out a test part")
        what = "its test split" if beside else "it"
        raise InputError(
            f"{images.title}: {what} holds only images that the model was trained on; give others, or {_CURE}"
        )
    copies = len(holdout(images, record).held if divided else images) - len(fresh)
    if divided:
        note = f"the set has no test split: these are the {len(fresh):,} of {len(images):,} that training held out"
        fresh = fresh.with_origin(split="test").noting(note)
    return fresh.noting(f"{copies:,} exact copies of training images were dropped") if copies > 0 else fresh


def _compare(images: ImageSet, record: HeldOut, beside: Callable[[], ImageSet] | None) -> np.ndarray:
    if record.name in KNOWN_SETS:
        return _copies_of_published(images, record)
    recorded = list(_at_recorded_path(record, images))
    training = _training_among(recorded, record)
    own = list(_readable(beside)) if beside and not training else []
    if training := training or _training_among(own, record):
        return _copies(images, training, record)
    nothing = np.zeros(len(images), bool)
    if not (record.known or record.fingerprint):  # only the place of the training split is on record
        place = Path(images.title).absolute()
        if not recorded and split_named(place.name) == "train" and place.parent.name == Path(record.path or "").name:
            return ~nothing  # the set has moved, and this is its training folder
        return np.any([nothing, *(_copies(images, part, record) for part in (*own, *recorded))], axis=0)
    # Files that were re-saved with loss match nothing, but are as many as before.
    altered = (part for part in recorded if record.count in (None, len(part)) or is_related(part, record))
    related = any(is_related(part, record) for part in (images, *own))
    if related or any(_copies(images, part, record).any() for part in altered):
        raise InputError(
            f"{images.title} may hold images that the model was trained on, and they cannot be picked out: "
            f"{record.path or record.name or 'the training set'} is gone or has changed; restore it, or {_CURE}"
        )
    return nothing


def _training_among(candidates: list[ImageSet], record: HeldOut) -> ImageSet | None:
    """The training images, if one of these sets is as it was. A test split is recognised too, and is not it."""
    for candidate in candidates:
        if (used := recognise(candidate, record)) is not None and (record.share or used.all()):
            return candidate.subset(torch.from_numpy(used))
    return None


def _copies(images: ImageSet, training: ImageSet, record: HeldOut) -> np.ndarray:
    copies = np.isin(pixel_keys(images), pixel_keys(training))
    if record.shape and (own_size(images) == record.shape[1:]) != (own_size(training) == record.shape[1:]):
        # One of the two may be the other as the model gets it, such as a Dataset that resizes the training folder.
        to = Preprocessing(record.shape)
        copies |= np.isin(input_keys(fit(images, to)), input_keys(fit(training, to)))
    return copies


def _copies_of_published(images: ImageSet, record: HeldOut) -> np.ndarray:
    """Its test split stays whole, in whatever form it is given."""
    with suppress(InputError):
        splits = open_known(str(record.name), record.root or DEFAULT_ROOT, download=False)
        if "train" in splits and (copies := _copies(images, splits["train"](), record)).any():
            return copies & ~_copies(images, splits["test"](), record) if "test" in splits else copies
    return np.zeros(len(images), bool)


def _with_copies_noted(images: ImageSet, record: HeldOut) -> ImageSet:
    training = _training_among(list(_at_recorded_path(record, images)), record)
    if count := int(_copies(images, training, record).sum()) if training else 0:
        return images.noting(f"{count:,} images are copies of training images, and were kept: the split is published")
    return images


def _at_recorded_path(record: HeldOut, like: ImageSet) -> Iterator[ImageSet]:
    """What lies now where the training images were. A checkpoint may name anything, a pipe included."""
    with suppress(InputError, OSError, ValueError):
        if record.path and (Path(record.path).is_dir() or Path(record.path).is_file()):
            depth = record.depth if record.count else like.depth  # version 0.1.0 recorded neither
            splits = open_path(Path(record.path), Scale(depth.white if depth else None))
            for split, open_split in splits.items():
                if record.share or split == "train":
                    yield from _readable(open_split)


def _readable(open_split: Callable[[], ImageSet]) -> Iterator[ImageSet]:
    """A training set that cannot be read any more is as good as gone."""
    with suppress(InputError):
        pixel_keys(images := open_split())
        yield images
