"""Checking the default attack against stronger searches, and going on to ``strong`` where it falls short.

Survivors are sampled in an order that the seed, their sets and their indices fix, and each decision follows a whole
sample. So batches, processes and interruptions change nothing.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from robustlit.evaluation.examiner import Prospects, Stage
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
        noisy = plan.sigma or self.loop.examiner(suite.clean.images.competing).random
        if plan.settings.attack.suite != "pgd" or not plan.attacked_threat or noisy:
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
            self._revisit(sets, survivors[start:stop], "probe")
            now, sampled = self._prospects(sets), min(stop, len(survivors))
            fallen = before.undecided & ~now.undecided
            expected = fallen.sum(axis=0) * len(survivors) / sampled
            worthwhile = (expected / images).max() >= WORTHWHILE
            if not worthwhile:
                break
        fell = int(fallen.any(axis=1).sum())
        if escalates := worthwhile and fell >= FEWEST_FALLEN:
            self._revisit(sets, np.flatnonzero(now.undecided.any(axis=1) | now.pairs_left).tolist(), "strong")
            fallen = before.undecided & ~self._prospects(sets).undecided
        return Escalation(
            set=family,
            survivors=len(survivors),
            sampled=sampled,
            fell=fell,
            escalated_to="strong" if escalates else None,
            fell_in_all=int(fallen.any(axis=1).sum()),
        )

    def _revisit(self, sets: Sequence[NamedSet], rows: Sequence[int], stage: Stage) -> None:
        """``rows`` count through the sets' measures, end to end."""
        earlier, start = {}, 0
        for named in sets:
            measures = self._measures(named)
            earlier[named.name] = measures[np.isin(np.arange(start, start := start + len(measures)), rows)]
        newer, pictures = self.loop.revisit(earlier, stage)
        self.results |= {name: self.results[name].amended(found) for name, found in newer.items()}
        self.pictures += pictures

    def _prospects(self, sets: Sequence[NamedSet]) -> Prospects:
        parts = [self.loop.examiner(named.images.competing).prospects(self._measures(named)) for named in sets]
        return Prospects(*map(np.concatenate, zip(*parts, strict=True)))

    def _measures(self, named: NamedSet) -> Verdicts:
        measures = self.results[named.name].verdicts
        assert measures is not None
        return measures
