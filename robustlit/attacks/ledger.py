"""The one place where a point becomes a win. Searches only propose."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from robustlit.attacks.examples import ExampleStore
from robustlit.attacks.losses import FAR
from robustlit.attacks.oracle import Oracle, Purpose
from robustlit.data.imageset import Batch
from robustlit.threat import Threat

MOST_JUDGEMENTS = 3
"""How often a random classifier's judge can be asked about an image in ``attack``, or for each target in ``reach``."""

_SCREENING_VOTES = 128
_PROMISING_SHARE = 0.75
"""An iterate is screened in mid-search once its mean softmax gives a wanted class this much."""
_DECISIVE_LEAD = 0.4
"""A lead in the screening, as a share of the votes, that is worth a judgement at once."""
_HOPELESS_LEAD = -0.1


class _Candidate(NamedTuple):
    lead: float
    point: Tensor
    by: str


class Ledger:
    """Which (image, class) pairs are still wanted, how near each has come, and the examples that were confirmed.

    With ``every_pair`` a win settles its own pair; otherwise it settles its image.
    """

    def __init__(self, oracle: Oracle, batch: Batch, wins: Tensor, threat: Threat, *, every_pair: bool) -> None:
        self.oracle = oracle
        self.batch = batch
        self.wins = wins
        self.threat = threat
        self.region = threat.around(batch.images)
        self.every_pair = every_pair
        self.open = wins.clone()
        self.examples = ExampleStore(batch.images)
        self.by: dict[tuple[int, int], str] = {}
        self.first_gap = torch.full(wins.shape, FAR, device=wins.device)
        """(N, K): how far each class is behind its rivals at the image itself."""
        self.gap = self.first_gap.clone()
        """The least that it has been at any iterate."""
        self.blind = torch.zeros_like(wins[:, 0])
        """(N,) bool: a gradient search found no gradient to start along."""
        self.offered: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros_like(self.blind).long())
        """For each outside attack, (N,) how many points it returned."""
        self.thrown_out: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros_like(self.blind).long())
        """How many of those were not in the ball."""
        self.stood_in = torch.zeros_like(self.blind)
        """(N,) bool: no outside attack gave a point of the ball, so one of our suites took their place."""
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
        """The image itself is a point of the ball."""
        rows = self.open.any(dim=1).nonzero()[:, 0]
        images = self.batch.images[rows]
        self._note(rows, self.oracle.scores(images, self.batch.indices[rows], ("image",)))
        self.first_gap = self.gap.clone()
        self.submit(rows, self.region.origin[rows], "image")

    def observe(self, rows: Tensor, parameters: Tensor, scores: Tensor, by: str, purpose: Purpose) -> bool:
        """Take note of iterates and try those that look like wins. Returns whether there were any."""
        self._note(rows, scores)
        top = scores.max(dim=1)
        hopeful = self.open[rows, top.indices]
        if self.oracle.noisy:
            hopeful &= top.values.exp() >= _PROMISING_SHARE
        if not hopeful.any():
            return False
        self.submit(rows[hopeful], parameters[hopeful], by, purpose)
        return True

    def submit(self, rows: Tensor, parameters: Tensor, by: str, purpose: Purpose = ()) -> None:
        """Count the points of the region whose image the deployed classifier, asked afresh, gives a wanted class."""
        valid = self.region[rows].contains(parameters) & self.open[rows].any(dim=1)
        if not valid.any():
            return
        rows = rows[valid]
        points = self.region[rows].render(parameters[valid])
        if self.oracle.noisy:
            self._screen(rows, points, by, purpose)
        else:
            self._judge(rows, points, by)

    def close(self) -> None:
        """Spend each goal's last judgement on its best doubtful candidate."""
        for (row, target), candidate in self._waiting.items():
            if self.open[row, target] if self.every_pair else self.open[row].any():
                device = self.wins.device
                self._judge(torch.tensor([row], device=device), candidate.point[None].to(device), candidate.by)
        self._waiting.clear()

    def _note(self, rows: Tensor, scores: Tensor) -> None:
        rivals = scores if self.every_pair else scores.masked_fill(self.wins[rows], -FAR)
        self.gap[rows] = self.gap[rows].minimum(rivals.amax(dim=1, keepdim=True) - scores)

    def _screen(self, rows: Tensor, points: Tensor, by: str, purpose: Purpose) -> None:
        """A cheap vote of our own keeps the judge, which is costly and errs now and then, for the best candidates."""
        votes = self.oracle.votes(points, self.batch.indices[rows], ("screen", by, *purpose), draws=_SCREENING_VOTES)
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
                self._waiting[goal] = _Candidate(lead, points[place].to("cpu", copy=True), by)
        if now:
            self._judge(rows[now], points[now], by)

    def _judge(self, rows: Tensor, points: Tensor, by: str) -> None:
        answers = self.oracle.judge(points, self.batch.indices[rows])
        won = (answers >= 0) & self.open[rows, answers.clamp_min(0)]
        rows, answers = rows[won], answers[won]
        for row, answer, point in zip(rows.tolist(), answers.tolist(), points[won].cpu(), strict=True):
            self.examples.add(row, answer, point)
            self.by[row, answer] = by
        self.open[rows, answers if self.every_pair else slice(None)] = False
