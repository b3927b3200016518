"""What people call splits, and holding one out: stratified, seeded, and in runs of neighbouring images."""

import re
from functools import partial
from typing import NamedTuple

import torch

from robustlit.data.imageset import ImageSet
from robustlit.seeding import derive_seed

_RUN = 30
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "eval"),
}


class Parts(NamedTuple):
    rest: ImageSet
    held: ImageSet


def split_named(word: str) -> str | None:
    """The split that a folder or a cell stands for, as in ``Test``, ``val``, ``seg_train`` or ``training_set``."""
    bare = re.sub(r"set|data|images?|imgs?|split|seg|[\s_-]", "", word.lower())
    return next((split for split, words in SPLIT_WORDS.items() if bare in words), None)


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
