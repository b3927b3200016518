"""The two sets that ship inside the package, and so work offline."""

from functools import partial

import torch
import torch.nn.functional as F

from robustlit.data.arrays import from_arrays
from robustlit.data.imageset import ImageSet, Splits
from robustlit.data.names import ASSETS
from robustlit.data.npz import open_npz
from robustlit.data.splits import split_off
from robustlit.seeding import derive_seed

_BADGES = tuple(f"{number:02}" for number in range(60))
_BADGES_A_CLASS = {"train": 200, "validation": 15, "test": 25}


def digits() -> Splits:
    return {split: partial(_digits, split) for split in ("train", "test")}


def badges() -> Splits:
    return {split: partial(_badges, split) for split in _BADGES_A_CLASS}


def _digits(split: str) -> ImageSet:
    return open_npz(ASSETS / "digits.npz")[split]().with_origin(name="digits", path=None)


def _badges(split: str) -> ImageSet:
    """Two digits side by side. No handwritten digit appears in more than one split."""
    if split == "test":
        source = _digits("test")
    else:
        parts = split_off(_digits("train"), 0.15, seed=0)
        source = parts.rest if split == "train" else parts.held
    # MNIST's outer two pixels are all but blank, and at 16 pixels a digit is as legible for a third of the work.
    small = F.interpolate(source.read(source.indices)[..., 2:26, 2:26], 16, mode="bilinear", antialias=True)
    small = small.mul(255).round().byte()
    labels = torch.arange(len(_BADGES)).repeat(_BADGES_A_CLASS[split])
    wanted = torch.stack([labels // 10, labels % 10])
    rows = torch.empty_like(wanted)
    for digit in range(10):
        pool, places = (source.labels == digit).nonzero()[:, 0].tolist(), wanted == digit
        # Dealt like a deck that is reshuffled when it runs out, by hashes, which no library version changes.
        deals = range(-(-int(places.sum()) // len(pool)))
        dealt = [row for deal in deals for row in sorted(pool, key=partial(derive_seed, "badges", deal))]
        rows[places] = torch.tensor(dealt[: int(places.sum())])
    images = from_arrays(torch.cat([small[rows[0]], small[rows[1]]], dim=3), labels, classes=_BADGES, name="badges")
    reuse = f"{len(labels):,} badges share {len(source):,} handwritten digits, so intervals are somewhat too narrow"
    return images.with_origin(split=split).noting(reuse)
