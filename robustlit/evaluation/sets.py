"""The named test sets of an evaluation: clean, shifted and corrupted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from robustlit.corruptions import FAMILIES, corrupt
from robustlit.data import Batch, ImageSet, Preprocessing, load_corrupted_sets
from robustlit.data.imageset import short_hash
from robustlit.evaluation.plan import Plan
from robustlit.evaluation.sampling import sample_first, sample_for, stand_ins
from robustlit.settings.data import SourceSettings
from robustlit.settings.evaluation import CorruptionSettings


class Corruption(NamedTuple):
    name: str
    severity: int


class CorruptionMaker:
    """Corrupts clean batches, and keeps what it made for the next checkpoint until its memory is full."""

    def __init__(self, settings: CorruptionSettings, *, seed: int, keeps: bool) -> None:
        self.family, self.elastic, self.seed = settings.family, settings.elastic, seed
        self.room = settings.cache_mb * 2**20 if keeps else 0
        self._made: dict[tuple[Corruption, bytes], Tensor] = {}

    def __call__(self, clean: Batch, corruption: Corruption) -> Tensor:
        key = corruption, clean.indices.cpu().numpy().tobytes()
        if (levels := self._made.get(key)) is None:
            images = corrupt(
                clean.images,
                *corruption,
                indices=clean.indices,
                seed=self.seed,
                family=self.family,
                elastic=self.elastic,
            )
            levels = images.mul(255).round().to(torch.uint8)
            # Every checkpoint asks in the same order, so evicting an old batch for a new one would never hit.
            if levels.nbytes <= self.room:
                self.room -= levels.nbytes
                self._made[key] = levels.cpu()
        return levels.to(clean.images.device) / 255


@dataclass(frozen=True, eq=False)
class NamedSet:
    name: str
    kind: Literal["clean", "shift", "corruption"]
    images: ImageSet
    """The images to evaluate. Generated sets share the clean set's, so that each is decoded once."""
    size: int
    """Of the whole set."""
    count: int
    """How many of ``images`` to classify, from the first."""
    measured: int
    """How many of those to certify and attack."""
    corruption: Corruption | None = None
    maker: CorruptionMaker | None = None
    stand_ins: int = 0
    """How many of ``images``, from the last, are outside the sample and there to play a scenario's rare sources."""
    _digests: dict[bytes, str] = field(default_factory=dict)
    """Of ``images``. Generated sets share the clean set's."""

    @property
    def sample(self) -> ImageSet:
        return self.images.subset(slice(len(self.images) - self.stand_ins))

    def finish(self, batch: Batch) -> Batch:
        """This set's version of a batch of ``images``."""
        return batch._replace(images=self.maker(batch, self.corruption)) if self.maker and self.corruption else batch

    @cached_property
    def digest(self) -> str:
        """Of the whole set, whatever the sample and the seed of its corruption. A large set is read only in part."""
        return self._digest(self.images.indices[:0])

    @cached_property
    def fingerprint(self) -> str:
        """Covers every image that is evaluated, however large the set."""
        indices, order = self.images.indices[: self.count].sort()
        labels = self.images.labels[order]
        return short_hash(
            self._digest(indices), self.maker and self.maker.seed, indices.numpy().tobytes(), labels.numpy().tobytes()
        )

    def _digest(self, needed: Tensor) -> str:
        made = (self.maker.family, self.maker.elastic, self.corruption) if self.maker else ()
        if (key := needed.numpy().tobytes()) not in self._digests:
            self._digests[key] = self.images.digest(needed)
        return short_hash(self._digests[key], self.images.shape, self.images.competing, made)


@dataclass(frozen=True)
class EvaluationSets:
    sets: list[NamedSet]
    family: str | None = None
    """The family of the corrupted sets, if there are any."""
    covered: int = 0
    """How many classes have an image in the clean set and in each corrupted one, before any sample."""

    @classmethod
    def of(
        cls,
        clean: ImageSet,
        shifts: Mapping[str, ImageSet],
        plan: Plan,
        source: SourceSettings,
        *,
        preprocessing: Preprocessing,
        cap: int | None = None,
        reused: bool = False,
    ) -> EvaluationSets:
        """``cap`` limits every set, beyond ``source.limit``. ``reused`` keeps generated sets for further models."""
        settings, corruptions = plan.settings, plan.settings.corruptions
        sampled = corruptions.source != "none" and (plan.sigma or (plan.measures and corruptions.measure))
        sample = corruptions.sample if sampled else 0

        def named(name: str, kind: Any, images: ImageSet, limit: int | None, **more: Any) -> NamedSet:
            games, seed = plan.named_games, settings.seed
            chosen = sample_for(games, images, min(filter(None, (limit, cap)), default=None), seed=seed)
            chosen = sample_first(chosen, sample, seed)
            extra = stand_ins(() if cap or kind == "corruption" else games, images, chosen, seed=seed)
            labels, indices = torch.cat([chosen.labels, extra.labels]), torch.cat([chosen.indices, extra.indices])
            chosen = replace(chosen, labels=labels, indices=indices)
            if len(extra):
                chosen = chosen.noting(f"{len(extra):,} images outside the sample play a scenario's rare sources")
            counts = len(images), len(chosen), len(chosen) * plan.measures
            return NamedSet(name, kind, chosen, *counts, stand_ins=len(extra), **more)

        def corrupted(whole: NamedSet, corruption: Corruption, **more: Any) -> NamedSet:
            name = f"corruptions/{corruption.name}/{corruption.severity}"
            # A smoothed classifier's every answer is costly, so there the sample holds for accuracy too.
            count = min(sample, len(whole.sample)) if plan.sigma else len(whole.sample)
            measured = min(sample, whole.measured, count) * corruptions.measure
            return replace(
                whole,
                name=name,
                kind="corruption",
                corruption=corruption,
                count=count,
                measured=measured,
                stand_ins=0,
                **more,
            )

        sets = [named("clean", "clean", clean, source.limit)]
        family: str | None = None
        wholes = [clean]
        for name, images in shifts.items():
            own_limit = settings.shifts[name].limit if name in settings.shifts else None
            sets.append(named(name, "shift", images, own_limit or source.limit))
        if corruptions.source == "generated":
            family = corruptions.family
            maker = CorruptionMaker(corruptions, seed=settings.seed, keeps=reused)
            kinds = [Corruption(name, severity) for name, levels in FAMILIES[family].items() for severity in levels]
            sets += [corrupted(sets[0], corruption, maker=maker) for corruption in kinds]
        elif corruptions.source != "none":
            published = load_corrupted_sets(
                corruptions.source, clean, root=source.root, download=source.download, preprocessing=preprocessing
            )
            family = published.family
            wholes += published.sets.values()
            for key, images in published.sets.items():
                sets.append(corrupted(named("", "corruption", images, source.limit), Corruption(*key)))
        return cls(sets, family, min(len(whole.labels.unique()) for whole in wholes))

    @property
    def clean(self) -> NamedSet:
        return self.sets[0]

    @property
    def corrupted(self) -> list[NamedSet]:
        return [named for named in self.sets if named.corruption]
