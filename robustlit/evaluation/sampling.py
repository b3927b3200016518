"""Samples in which every image is as likely as any other, so that their figures are unbiased."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robustlit.data import ImageSet
from robustlit.scenario import Game
from robustlit.seeding import generator_for

# A plain sample that expects this many images of a class misses it once in 500 million times.
_SURELY_DRAWN = 20


def sample_for(games: Sequence[Game], images: ImageSet, limit: int | None, *, seed: int) -> ImageSet:
    """Where a plain sample might miss a source, classes keep their shares. Which is used never depends on a draw."""
    counts = images.labels.bincount(minlength=len(images.classes))
    counts = counts[_sources(games, images) & (counts > 0)]
    if limit is None or limit >= len(images) or not (counts * limit < _SURELY_DRAWN * len(images)).any():
        return images.sample(limit, seed=seed)
    generator = generator_for(seed, "sources")
    places = torch.randperm(len(images.classes), generator=generator)
    return images.subset(_in_proportion(places[images.labels], limit, generator).sort().values)


def stand_ins(games: Sequence[Game], images: ImageSet, sample: ImageSet, *, seed: int) -> ImageSet:
    """One image of each source that is too rare to have come into the sample, if the sample had room for all."""
    sources = _sources(games, images)
    missing = sources.index_fill(0, sample.labels, False)
    room = all(int(game.sources.sum()) <= len(sample) for game in games)
    if not (room and missing.any()):
        return images.subset(slice(0))
    rows = torch.randperm(len(images), generator=generator_for(seed, "stand-ins"))
    rows = rows[missing[images.labels[rows]]]
    one_each = dict(zip(images.labels[rows].tolist(), rows.tolist(), strict=True))
    return images.subset(torch.tensor(sorted(one_each.values()), dtype=torch.long))


def sample_first(images: ImageSet, size: int, seed: int) -> ImageSet:
    """Move a sample to the front, in which classes keep their shares."""
    if not 0 < size < len(images):
        return images
    later = torch.ones(len(images), dtype=torch.bool)
    later[_in_proportion(images.labels, size, generator_for(seed, "measured"))] = False
    return images.subset(later.argsort(stable=True))


def _in_proportion(labels: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Rows at even steps through the shuffled classes, from a random start."""
    shuffled = torch.randperm(len(labels), generator=generator)
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    start = torch.randint(len(labels), (), generator=generator)
    return by_class[(start + torch.arange(size) * len(labels)) // size]


def _sources(games: Sequence[Game], images: ImageSet) -> Tensor:
    return torch.stack([torch.zeros(len(images.classes), dtype=torch.bool), *(game.sources for game in games)]).any(0)
