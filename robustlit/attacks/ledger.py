"""The searches' working notes on one goal. They only propose points, which the record confirms."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from robustlit.analysis import Goal, Record
from robustlit.attacks.oracle import Oracle
from robustlit.models.classifier import FAR, Purpose

MOST_JUDGEMENTS = 3
"""How often a stage can put an image to a random classifier for one goal, or for each pair where each counts."""

_SCREENING_VOTES = 128
_PROMISING_SHARE = 0.75
"""An iterate is screened in mid-search once its mean softmax gives a wanted class this much."""
_DECISIVE_LEAD = 0.4
"""A lead in the screening, as a share of the votes, that is worth a judgement at once."""
_HOPELESS_LEAD = -0.1


class _Candidate(NamedTuple):
    lead: float
    parameters: Tensor
    by: str


class Ledger:
    """Which of the goal's (image, class) pairs the searches still want, and how near each has come."""

    def __init__(self, record: Record, goal: Goal, *, draws: int, mends: bool = True) -> None:
        self.record, self.threat, self.every_pair = record, record.threat, goal.every_pair
        self.batch = record.batch if goal.away_from is None else record.batch._replace(labels=goal.away_from)
        self.oracle = Oracle(record.classifier, self.batch.images, draws=draws, seed=record.seed, mends=mends)
        self.region = self.threat.around(self.batch.images)
        self.open = record.unmet(goal) & ~record.ruled_out
        self.wins = self.open.clone() if goal.every_pair else goal.classes & self.open.any(dim=1, keepdim=True)
        self.first_gap = torch.full(self.open.shape, FAR, device=record.device)
        """(N, K): how far each class is behind its rivals at the image itself."""
        self.gap = self.first_gap.clone()
        """The least that it has been at any iterate."""
        self.blind = torch.zeros_like(self.open[:, 0])
        """(N,) bool: a gradient search found no gradient to start along."""
        self._telling = record.telling
        self._judgements: Counter[tuple[int, int]] = Counter()
        self._waiting: dict[tuple[int, int], _Candidate] = {}

    def rivals(self, rows: Tensor, targets: Tensor) -> Tensor:
        """The classes that must be beaten. Where any win will do, one target need not beat another."""
        return ~targets if self.every_pair else ~self.wins[rows]

    def progress(self) -> Tensor:
        """(N, K): the share of each open pair's gap that some iterate has closed; -1 for the other pairs."""
        return (1 - self.gap / self.first_gap.clamp_min(1e-30)).clamp_min(0).masked_fill(~self.open, -1)

    @contextmanager
    def set_aside(self, pairs: Tensor) -> Iterator[None]:
        """Hide some (N, K) pairs from the searches in the block."""
        hidden = self.open & pairs
        self.open &= ~hidden
        yield
        self.open |= hidden

    def try_images(self) -> None:
        """The image itself is a point of the threat."""
        rows = self.open.any(dim=1).nonzero()[:, 0]
        self._note(rows, self.oracle.scores(self.batch.images[rows], self.batch.indices[rows], ("image",)))
        self.first_gap = self.gap.clone()
        self.submit(rows, self.region.origin[rows], "image")

    def observe(self, rows: Tensor, parameters: Tensor, scores: Tensor, by: str, purpose: Purpose) -> bool:
        """Take note of iterates and try those that look like news, for any goal. Returns whether there were any."""
        self._note(rows, scores)
        top = scores.max(dim=1)
        if self.oracle.noisy:
            hopeful = self.open[rows, top.indices] & (top.values.exp() >= _PROMISING_SHARE)
        else:
            hopeful = self._telling[rows, top.indices]
        if not hopeful.any():
            return False
        self.submit(rows[hopeful], parameters[hopeful], by, purpose)
        return True

    def submit(self, rows: Tensor, parameters: Tensor, by: str, purpose: Purpose = ()) -> None:
        wanted = self.open[rows].any(dim=1)
        if wanted.any() and self.oracle.noisy:
            self._screen(rows[wanted], parameters[wanted], by, purpose)
        elif wanted.any():
            self._judge(rows[wanted], parameters[wanted], by)

    def close(self) -> None:
        """Spend each goal's last judgement on its best doubtful candidate."""
        device = self.record.device
        for (row, target), candidate in self._waiting.items():
            if self.open[row, target] if self.every_pair else self.open[row].any():
                self._judge(torch.tensor([row], device=device), candidate.parameters[None].to(device), candidate.by)
        self._waiting.clear()

    def _note(self, rows: Tensor, scores: Tensor) -> None:
        rivals = scores if self.every_pair else scores.masked_fill(self.wins[rows], -FAR)
        self.gap[rows] = self.gap[rows].minimum(rivals.amax(dim=1, keepdim=True) - scores)

    def _screen(self, rows: Tensor, parameters: Tensor, by: str, purpose: Purpose) -> None:
        """A cheap vote of our own keeps the judge, which is costly and errs now and then, for the best candidates."""
        points, purpose = self.region[rows].render(parameters), (self.record.seed, "screen", by, *purpose)
        votes = self.record.classifier.votes(points, self.batch.indices[rows], purpose, draws=_SCREENING_VOTES)
        best = votes.masked_fill(~self.open[rows], -1).max(dim=1)
        leads = (best.values - votes.scatter(1, best.indices[:, None], 0).amax(dim=1)) / _SCREENING_VOTES
        now = []
        for place, (row, target, lead) in enumerate(
            zip(rows.tolist(), best.indices.tolist(), leads.tolist(), strict=True)
        ):
            goal = (row, target if self.every_pair else -1)
            if lead >= _DECISIVE_LEAD and self._judgements[goal] < MOST_JUDGEMENTS - 1:
                self._judgements[goal] += 1
                now.append(place)
            elif lead > (self._waiting[goal].lead if goal in self._waiting else _HOPELESS_LEAD):
                self._waiting[goal] = _Candidate(lead, parameters[place].to("cpu", copy=True), by)
        if now:
            self._judge(rows[now], parameters[now], by)

    def _judge(self, rows: Tensor, parameters: Tensor, by: str) -> None:
        self.record.submit(rows, parameters, by)
        self.open &= self.record.unmet(Goal(self.wins, self.every_pair))
        self._telling = self.record.telling
