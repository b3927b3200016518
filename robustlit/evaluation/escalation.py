"""Checking the default attack against stronger searches, and going on to ``strong`` where it falls short.

Survivors are sampled in an order that the seed, their sets and their indices fix, and each decision follows a whole
sample. So batches, processes and interruptions change nothing.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from robustlit.analysis import Record
from robustlit.evaluation.examiner import Harder
from robustlit.evaluation.loop import Loop
from robustlit.evaluation.report import Escalation, Picture
from robustlit.evaluation.results import SetResults, Verdicts
from robustlit.evaluation.sets import NamedSet
from robustlit.seeding import derive_seed

SAMPLES = (64, 192)
"""Escalating is dear, so a larger sample must bear out the first."""
WORTHWHILE = 0.01
"""How far the sample must say that some attacked figure will drop."""
FEWEST_FALLEN = 2


class Prospects(NamedTuple):
    """What a further attack could change. Its G goals are any mistake, and each of the other games."""

    posed: NDArray[np.bool_]
    """(N, G) the image takes part in that game."""
    undecided: NDArray[np.bool_]
    """(N, G) the goal is neither met nor ruled out."""
    pairs_left: NDArray[np.bool_]
    """(N,) the same holds of a pair that a team or the risk matrix needs."""

    @classmethod
    def of(cls, record: Record) -> "Prospects":
        goals = [goal for goal in record.goals if not goal.every_pair]
        pairs = record.asking(record.threat, [goal for goal in record.goals if goal.every_pair])
        posed = torch.stack([goal.classes.any(dim=1) for goal in goals], dim=1)
        posed[:, 0] = True  # an image that is wrong already counts in the accuracy too
        undecided = torch.stack([(record.unmet(goal) & ~record.ruled_out).any(dim=1) for goal in goals], dim=1)
        return cls(*(flags.cpu().numpy() for flags in (posed, undecided, pairs.open.any(dim=1) & record.moved)))


def family_of(named: NamedSet) -> str:
    """The corrupted sets, whose samples are small, are judged and named together."""
    return "corruptions" if named.corruption else named.name


class Escalator:
    """Keeps ``results`` up to date with every further win, and ``pictures`` of those wins."""

    def __init__(self, loop: Loop, results: Mapping[str, SetResults]) -> None:
        self.loop, self.results = loop, dict(results)
        self.pictures: list[Picture] = []

    def run(self) -> list[Escalation]:
        """What was decided for each set whose figures had room to drop. Every process must call this."""
        plan, suite = self.loop.plan, self.loop.suite
        # Noise has already averaged away what the stronger searches look for, and makes each many times as dear.
        noisy = self.loop.examiner.clean.classifier.noisy
        if plan.settings.attack.suite != "pgd" or plan.settings.evaluation.stages or not plan.attacks or noisy:
            return []
        families: dict[str, list[NamedSet]] = defaultdict(list)
        for named in suite.sets:
            if named.measured:
                families[family_of(named)].append(named)
        return [decision for family, sets in families.items() if (decision := self._decide(family, sets))]

    def _decide(self, family: str, sets: Sequence[NamedSet]) -> Escalation | None:
        before = self._prospects(sets)
        images = np.maximum(before.posed.sum(axis=0), 1)
        if (before.undecided.sum(axis=0) / images).max() < WORTHWHILE:
            return None
        seed = self.loop.plan.settings.seed
        keys = [(named.name, index) for named in sets for index in self._measures(named).index.tolist()]
        survivors = np.flatnonzero(before.undecided.any(axis=1)).tolist()
        survivors.sort(key=lambda row: derive_seed(seed, "escalation", *keys[row]))

        for start, stop in pairwise((0, *SAMPLES)):
            self._revisit(sets, survivors[start:stop], "trial")
            now, sampled = self._prospects(sets), min(stop, len(survivors))
            fallen = before.undecided & ~now.undecided
            expected = fallen.sum(axis=0) * len(survivors) / sampled
            worthwhile = (expected / images).max() >= WORTHWHILE
            if not worthwhile:
                break
        fell = int(fallen.any(axis=1).sum())
        if escalates := worthwhile and fell >= FEWEST_FALLEN:
            unsettled = np.concatenate([self.loop.plan.unsettled(self._measures(named)) for named in sets])
            left = now.undecided.any(axis=1) | now.pairs_left | unsettled
            self._revisit(sets, np.flatnonzero(left).tolist(), "strong")
            fallen = before.undecided & ~self._prospects(sets).undecided
        return Escalation(
            set=family,
            survivors=len(survivors),
            sampled=sampled,
            fell=fell,
            escalated_to="strong" if escalates else None,
            fell_in_all=int(fallen.any(axis=1).sum()),
        )

    def _revisit(self, sets: Sequence[NamedSet], rows: Sequence[int], stage: Harder) -> None:
        """``rows`` count through the sets' measures, end to end."""
        earlier, start = {}, 0
        for named in sets:
            measures = self._measures(named)
            earlier[named.name] = measures[np.isin(np.arange(start, start := start + len(measures)), rows)]
        newer, pictures = self.loop.revisit(earlier, stage)
        self.results |= {name: self.results[name].amended(found) for name, found in newer.items()}
        self.pictures += pictures

    def _prospects(self, sets: Sequence[NamedSet]) -> Prospects:
        records = (self.loop.examiner(named.images.competing).restored(self._measures(named)) for named in sets)
        return Prospects(*map(np.concatenate, zip(*map(Prospects.of, records), strict=True)))

    def _measures(self, named: NamedSet) -> Verdicts:
        measures = self.results[named.name].verdicts
        assert measures is not None
        return measures
