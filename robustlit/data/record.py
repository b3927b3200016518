"""The record that a training leaves of its images, and recognising a set by it."""

from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch

from robustlit.data.decoding import FileReader
from robustlit.data.identity import pixel_keys, stored_keys, views
from robustlit.data.imageset import ImageSet
from robustlit.data.sketches import describe, look_up, shares_a_triple, sketch
from robustlit.data.splits import Parts, split_off
from robustlit.errors import InputError
from robustlit.seeding import derive_seed
from robustlit.settings.data import DataSettings, Depth, HeldOut


def record_whole(data: DataSettings, whole: ImageSet, *, seed: int) -> HeldOut:
    """For a set with no test split, of which a part is held out."""
    block = data.block or whole.origin.get("block")
    plan = HeldOut(share=data.holdout, seed=seed, block=block, fingerprint=_fingerprint(whole))
    seen = _seen_by_plan(whole, plan)
    return _filled(plan, data, [whole], known=[(whole, seen)], sketched=[whole.subset(torch.from_numpy(seen))])


def record_splits(data: DataSettings, train: ImageSet, validation: ImageSet | None, test: ImageSet) -> HeldOut:
    """A copy of a validation image is no test image either, since those chose the checkpoint."""
    used = [train, validation] if validation else [train]
    copies = np.isin(pixel_keys(test), np.concatenate([pixel_keys(images) for images in used]))
    if copies.all():
        raise InputError(
            f"{test.title}: its test split holds only copies of training {'or validation ' * bool(validation)}images; "
            "replace it, or remove it and training will hold one out"
        )
    known = [(train, np.ones(len(train), bool)), (test, copies)]
    # Copies can be found only in the very same test split, so an altered one must be recognised as well.
    return _filled(HeldOut(), data, [*used, test], known=known, sketched=[train, test] if copies.any() else [train])


def record_in(config: Mapping[str, Any], shape: tuple[int, int, int] | None) -> HeldOut | None:
    """The record in a checkpoint's config. Where that says too little, the place of the training set is evidence."""
    if not isinstance(data := config.get("data"), dict) or not (data.get("name") or data.get("path")):
        return None
    place = {key: data.get(key) for key in (("name", "root") if data.get("name") else ("path",))}
    record = data.get("held_out") or {}
    return HeldOut.parse(
        {**place, "shape": shape} | record if isinstance(record, dict) else record,
        source="the checkpoint's data.held_out",
    )


def divide(whole: ImageSet, record: HeldOut) -> Parts | None:
    """The part to train on and the part that is held out, if these are the very images that ``record`` divided."""
    return holdout(whole, record) if record.fingerprint and record.fingerprint == _fingerprint(whole) else None


def holdout(whole: ImageSet, record: HeldOut) -> Parts:
    return split_off(whole, record.share or 0, seed=derive_seed(record.seed, "test"), block=record.block)


def recognise(images: ImageSet, record: HeldOut) -> np.ndarray | None:
    """Which images training used, if this is a set that it met: in any format and order, and under any names."""
    for keys in views(images) if record.known else ():
        if (seen := look_up(keys, images.labels.numpy(), record.known)) is not None:
            return seen
    return _seen_by_plan(images, record) if divide(images, record) else None


def is_related(images: ImageSet, record: HeldOut) -> bool:
    """Whether the record shows that the set holds training images, though not which."""
    if record.witnesses and not set(record.witnesses).isdisjoint(_names_of_keys(images)):
        return True
    return any(
        shares_a_triple(keys, kept) for keys in (views(images) if record.sketches else ()) for kept in record.sketches
    )


def _filled(
    record: HeldOut,
    data: DataSettings,
    splits: list[ImageSet],
    *,
    known: list[tuple[ImageSet, np.ndarray]],
    sketched: list[ImageSet],
) -> HeldOut:
    described = (describe(keys, images.labels.numpy(), seen) for images, seen in known for keys in views(images))
    sketches = [sketch(pixel_keys(images)) for images in sketched]
    sketches += [sketch(stored_keys(images)) for images in sketched if _may_decode_otherwise(images)]
    depths = [images.depth for images in splits if images.depth]
    facts = {
        "path": data.path and str(Path(data.path).expanduser().resolve()),
        "name": data.code and data.title,
        "count": len(splits[0]),
        "depth": Depth(white=depths[0].white, bits=tuple(depth.bits[0] for depth in depths)) if depths else None,
        "known": tuple(filter(None, described)),
        "sketches": tuple(sketches),
    }
    return record.model_copy(update=facts)


def _may_decode_otherwise(images: ImageSet) -> bool:
    return isinstance(images.read, FileReader) and not images.read.survey.lossless


def _seen_by_plan(whole: ImageSet, record: HeldOut) -> np.ndarray:
    keys, trained = pixel_keys(whole), torch.isin(whole.indices, holdout(whole, record).rest.indices)
    return np.isin(keys, keys[trained.numpy()])


def _names_of_keys(images: ImageSet) -> list[str]:
    return [f"h{key:016x}" for key in stored_keys(images).tolist()]


def _fingerprint(images: ImageSet) -> str:
    labels = [images.classes[label] for label in images.labels.tolist()]
    return f"h{sha256(ascii((_names_of_keys(images), labels)).encode()).hexdigest()[:32]}"
