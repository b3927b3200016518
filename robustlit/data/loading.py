"""From settings to the sets that training and evaluation use."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from robustlit.data.classes import match_classes, with_order
from robustlit.data.datasets import from_python, open_code
from robustlit.data.geometry import AS_IT_IS, Preprocessing
from robustlit.data.identity import pixel_keys
from robustlit.data.imageset import ImageSet, Splits
from robustlit.data.known import open_known
from robustlit.data.masks import apply_mask
from robustlit.data.matching import fit, match_to_model
from robustlit.data.normalised import Denormaliser
from robustlit.data.paths import open_path
from robustlit.data.record import divide, record_splits, record_whole
from robustlit.data.scale import Scale
from robustlit.data.screening import screen
from robustlit.data.splits import split_off
from robustlit.errors import InputError
from robustlit.settings.catalogue import KNOWN_SETS
from robustlit.settings.data import DataSettings, Depth, HeldOut, Order, ShiftSettings, SourceSettings


class TrainingSets(NamedTuple):
    train: ImageSet
    validation: ImageSet


def pin_splits(data: DataSettings, *, seed: int) -> DataSettings:
    """The settings with every split fixed for good. Train with these, and keep them to evaluate that model."""
    seed = seed if data.split_seed is None else data.split_seed
    splits = _open_source(data)
    tested, record = _test_split(splits), None
    if tested is None or "train" in splits:
        train = _whole(splits)
        if tested is None:
            record = record_whole(data, train, seed=seed)
        elif data.name in KNOWN_SETS:
            record = HeldOut(name=data.name, root=data.root)
        else:
            record = record_splits(data, train, _own_validation(splits), splits[tested]())
        record = record.model_copy(update={"shape": _sized(data, train).shape or train.shape})
    return data.model_copy(update={"split_seed": seed, "held_out": record})


def load_training_sets(data: DataSettings, *, seed: int) -> TrainingSets:
    """Training and validation images. Once pinned, they share none with each other or with ``load_test_set(data)``."""
    splits = _open_source(data)
    if _test_split(splits) is None:
        parts = data.held_out and divide(_whole(splits), data.held_out)
        if not parts:
            raise InputError(f"{data.title} has no test split: hold one out first, with robustlit.data.pin_splits")
        train = parts.rest.with_origin(split="train")
    elif "train" in splits:
        train = splits["train"]()
    else:
        raise InputError(f"{data.title} has only test images, and none to train on")
    if len(train.labels.unique()) < 2:
        raise InputError(f"{train.title} has training images of only one class, {train.classes[train.labels[0]]!r}")
    train = fit(train, _sized(data, train))
    if own := _own_validation(splits):
        validation = _without(fit(match_classes(own, train.classes), Preprocessing(train.shape)), train)
        if not len(validation):
            raise InputError(f"{own.title}: its validation split holds only copies of training images; remove it")
    else:
        train, validation = _carve_validation(train, data, seed=seed if data.split_seed is None else data.split_seed)
    return TrainingSets(
        with_order(train, data.order), replace(with_order(validation, data.order), held_out=data.held_out)
    )


def load_test_set(
    source: SourceSettings,
    *,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing = AS_IT_IS,
) -> ImageSet:
    """The whole test split, with its labels matched to ``classes``. No seed moves it."""
    images = open_test_split(source, source.held_out if isinstance(source, DataSettings) else None)
    if preprocessing.shape is None and isinstance(source, DataSettings):
        preprocessing = preprocessing._replace(shape=_sized(source, images).shape)
    return match_to_model(images, classes=classes, preprocessing=preprocessing, by_position=source.match == "position")


def as_image_set(
    data: Any,
    *,
    held_out: HeldOut | None = None,
    white: int | None = None,
    order: Order | None = None,
    like: ImageSet | None = None,
    restore: Denormaliser | None = None,
) -> ImageSet:
    """An ImageSet, ``(images, labels)``, a torch Dataset or DataLoader, or the test split of a path or known name.

    The images that ``held_out``'s training used are left out. ``white`` and ``order`` are the config's keys.
    Pixels that fill as many bits as those of ``like`` take its scale. ``restore`` is for floats in memory.
    """
    stated, precedent = {"white": white, "order": order}, like.depth if like else None
    if isinstance(data, str | os.PathLike):
        place = {"name": data} if isinstance(data, str) and data in KNOWN_SETS else {"path": os.fspath(data)}
        return open_test_split(SourceSettings.parse(stated | place), held_out, precedent)
    source = SourceSettings.parse(stated)
    images = from_python(data, Scale(source.white, (held_out and held_out.depth) or precedent), restore)
    images = apply_mask(images, "auto") if isinstance(data, DataLoader | Dataset) else images
    return with_order(screen(images, held_out), source.order)


def open_test_split(source: SourceSettings, held_out: HeldOut | None, precedent: Depth | None = None) -> ImageSet:
    splits = _open_source(source, (held_out and held_out.depth) or precedent)
    split = _test_split(splits)
    found = splits[split]() if split else _whole(splits)
    images = screen(found, held_out, splits.get("train") if split else None)
    if not split and len(images) == len(found):
        images = images.noting("the set has no test split, so all of its images are used")
    return apply_mask(with_order(images, source.order), source.mask)


def _open_source(source: SourceSettings, precedent: Depth | None = None) -> Splits:
    """``precedent`` is the scale of a related set."""
    scale = Scale(source.white, precedent)
    if source.path is not None:
        return open_path(Path(source.path).expanduser(), scale)
    if source.name is None:
        raise InputError("no data: set data.name or data.path")
    if source.code:
        return open_code(source, scale, "shifts.NAME" if isinstance(source, ShiftSettings) else "data")
    return open_known(source.name, source.root, download=source.download)


def _carve_validation(train: ImageSet, data: DataSettings, *, seed: int) -> tuple[ImageSet, ImageSet]:
    rest, held = split_off(train, data.validation, seed=seed, block=data.block or train.origin.get("block"))
    if data.validation and not len(held):
        raise InputError(f"{train.title} has too few images in each class to hold some out for validation")
    held = held.with_origin(split="validation")
    if not len(held):
        return rest, held
    if len(fresh := _without(held, rest)):
        return rest, fresh
    # In a set that holds everything twice, it is the training side that can spare the copies.
    return _without(rest, held) or rest, held


def _without(images: ImageSet, others: ImageSet) -> ImageSet:
    if images.published:
        return images
    return images.subset(torch.from_numpy(~np.isin(pixel_keys(images), pixel_keys(others))))


def _own_validation(splits: Splits) -> ImageSet | None:
    return splits["validation"]() if "test" in splits and "validation" in splits else None


def _test_split(splits: Splits) -> str | None:
    """Beside training images alone, a validation split is the test set, as with ImageNet."""
    return next((split for split in ("test", "validation") if split in splits), None)


def _whole(splits: Splits) -> ImageSet:
    return splits["train" if "train" in splits else "all"]()


def _sized(data: DataSettings, images: ImageSet) -> Preprocessing:
    if data.size is None:
        return AS_IT_IS
    height, width = (data.size, data.size) if isinstance(data.size, int) else data.size
    return Preprocessing((images.shape[0], height, width))
