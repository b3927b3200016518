"""Holding out part of a set: stratified, seeded, and in runs of neighbouring images."""

from functools import partial
from hashlib import blake2b, sha256
from typing import NamedTuple

import torch

from robustlit.data.decoding import FileReader
from robustlit.data.imageset import ImageSet
from robustlit.errors import InputError
from robustlit.seeding import derive_seed
from robustlit.settings.data import HeldOut

_RUN = 30
_WITNESSES = 16


class Parts(NamedTuple):
    rest: ImageSet
    held: ImageSet


def split_off(images: ImageSet, share: float, *, seed: int, block: int | None = None) -> Parts:
    """Hold out ``share`` of each class: at least one image, and never its last.

    Neighbouring images are often near-duplicates (frames of a video, shots of one object), so they leave in runs.
    With ``block``, runs have that length and are never cut. The choice rests on hashes, not on a library's generator,
    so that it is the same in years to come.
    """
    held = torch.zeros(len(images), dtype=torch.bool)
    by_class = images.labels.argsort(stable=True).split(images.labels.bincount().tolist())
    for label, rows in enumerate(by_class):
        wanted = min(max(round(share * len(rows)), 1), len(rows) - 1)
        if share == 0 or wanted < 1:
            continue
        runs = rows.split(block or min(_RUN, wanted))
        order = sorted(range(len(runs)), key=partial(derive_seed, seed, "split", images.classes[label]))
        shuffled = torch.cat([runs[run] for run in order])
        if block:
            wanted = sum(len(runs[run]) for run in order[: min(max(round(wanted / block), 1), len(runs) - 1)])
        held[shuffled[:wanted]] = True
    return Parts(images.subset(~held), images.subset(held))


def plan_holdout(images: ImageSet, share: float, *, seed: int, block: int | None) -> HeldOut:
    """The record from which ``divide`` finds the same test part again."""
    keys = _content_keys(images)
    training = split_off(images, share, seed=derive_seed(seed, "test"), block=block).rest
    witnesses = sorted({keys[index] for index in training.indices.tolist()})[:_WITNESSES]
    fingerprint = _fingerprint(images, keys)
    return HeldOut(share=share, seed=seed, block=block, fingerprint=fingerprint, witnesses=tuple(witnesses))


def divide(images: ImageSet, record: HeldOut) -> Parts | None:
    """The training and test parts of the set that ``record`` was made for, wherever it is kept now.

    ``None`` for an unrelated set. A set that has changed is refused, since its test part cannot be told any more.
    """
    keys = _content_keys(images)
    if _fingerprint(images, keys) != record.fingerprint:
        if set(record.witnesses).isdisjoint(keys.values()):
            return None
        raise InputError(
            f"{images.title} holds images that the model was trained on, and is no longer the set that training "
            "divided; restore it, or set data.held_out=null to use all of its images"
        )
    rest, held = split_off(images, record.share, seed=derive_seed(record.seed, "test"), block=record.block)
    seen = {keys[index] for index in rest.indices.tolist()}
    fresh = torch.tensor([keys[index] not in seen for index in held.indices.tolist()], dtype=torch.bool)
    if not fresh.any():
        raise InputError(f"{images.title} has too few distinct images in each class to hold out a test part")
    note = f"the set has no test split: these are the {int(fresh.sum()):,} of {len(images):,} that training held out"
    test = held.subset(fresh).with_origin(split="test").noting(note)
    if not fresh.all():
        test = test.noting(f"{int((~fresh).sum()):,} exact copies of training images were dropped")
    return Parts(rest.with_origin(split="train"), test)


def _content_keys(images: ImageSet) -> dict[int, str]:
    """A hash of each image by index: of the file's bytes, which unlike decoded pixels are the same everywhere."""
    if isinstance(reader := images.read, FileReader):
        contents = (reader.store.read(reader.names[index]) for index in images.indices.tolist())
    else:
        contents = (image.numpy().tobytes() for batch in images.batches(256) for image in batch.images)
    # The letter keeps a hash from being read back from YAML as a number.
    hashes = (f"h{blake2b(content, digest_size=8).hexdigest()}" for content in contents)
    return dict(zip(images.indices.tolist(), hashes, strict=True))


def _fingerprint(images: ImageSet, keys: dict[int, str]) -> str:
    labels = [images.classes[label] for label in images.labels.tolist()]
    return f"h{sha256(ascii((list(keys.values()), labels)).encode()).hexdigest()[:32]}"
