"""From settings to the sets that training and evaluation use."""

from collections.abc import Sequence
from typing import NamedTuple

from robustlit.data.geometry import Preprocessing
from robustlit.data.imageset import ImageSet, Splits
from robustlit.data.masks import apply_mask
from robustlit.data.matching import AS_IT_IS, fit, match_to_model
from robustlit.data.sources import open_source
from robustlit.data.splits import divide, plan_holdout, split_off
from robustlit.errors import InputError
from robustlit.settings.data import DataSettings, HeldOut, SourceSettings


class TrainingSets(NamedTuple):
    train: ImageSet
    validation: ImageSet


def pin_splits(data: DataSettings, *, seed: int) -> DataSettings:
    """The settings with every split fixed for good. Train with these, and keep them to evaluate that model."""
    seed = seed if data.split_seed is None else data.split_seed
    splits = open_source(data)
    record = None
    if _test_split(splits) is None:
        whole = _whole(splits)
        record = plan_holdout(whole, data.holdout, seed=seed, block=data.block or whole.origin.get("block"))
    return data.model_copy(update={"split_seed": seed, "held_out": record})


def load_training_sets(data: DataSettings, *, seed: int) -> TrainingSets:
    """Training and validation images, which share none with each other or with ``load_test_set(data)``."""
    splits = open_source(data)
    tested = _test_split(splits)
    if tested is None:
        parts = data.held_out and divide(_whole(splits), data.held_out)
        if not parts:
            raise InputError(f"{data.path} has no test split: hold one out first, with robustlit.data.pin_splits")
        train = parts.rest
    elif "train" in splits:
        train = splits["train"]()
    else:
        raise InputError(f"{data.name or data.path} has only test images, and none to train on")
    if len(train.labels.unique()) < 2:
        raise InputError(f"{train.title} has training images of only one class, {train.classes[train.labels[0]]!r}")
    train = fit(train, _sized(data, train))
    if tested == "test" and "validation" in splits:
        return TrainingSets(train, fit(splits["validation"](), Preprocessing(train.shape)))
    seed = seed if data.split_seed is None else data.split_seed
    rest, held = split_off(train, data.validation, seed=seed, block=data.block or train.origin.get("block"))
    if data.validation and not len(held):
        raise InputError(f"{train.title} has too few images in each class to hold some out for validation")
    return TrainingSets(rest, held.with_origin(split="validation"))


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


def open_test_split(source: SourceSettings, held_out: HeldOut | None) -> ImageSet:
    splits = open_source(source)
    split = _test_split(splits)
    images = splits[split]() if split else _whole(splits)
    if parts := held_out and divide(images, held_out):
        images = parts.held
    elif not split:
        images = images.noting("the set has no test split, so all of its images are used")
    # Shifts read the record from here, lest one of them be the training folder again.
    images = images.with_origin(held_out=held_out.model_dump(mode="json")) if held_out else images
    return apply_mask(images, source.mask)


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
