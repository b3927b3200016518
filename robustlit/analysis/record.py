"""What is known of each (image, class) pair. Only here does a point become an example, or a bound a proof."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from robustlit.analysis.examples import ExampleStore
from robustlit.data.imageset import Batch
from robustlit.models.classifier import ABSTAIN, Classifier
from robustlit.threat import Threat

T = TypeVar("T")


class Goal(NamedTuple):
    classes: Tensor
    """(N, K) bool: what the attacker wins by having each image classified as."""
    every_pair: bool = False
    """Each pair is a question of its own, as teams and risk matrices need. Otherwise one win settles an image."""
    away_from: Tensor | None = None
    """(N,) the classes to leave, where those are not the labels."""


class Example(NamedTuple):
    """A point within a threat of size ``eps`` around image ``row`` that is classified as ``target``."""

    row: int
    target: int
    by: str
    eps: float


class Record:
    """A batch under one kind of threat, at every size of it.

    A pair is *ruled out* once no point of the threat can be given that class, *reached* once one has been, and open
    until then. What holds at one size holds at all smaller, or all larger, ones. The masks are (N, K) bool and speak of
    ``threat`` and ``goals``; ``asking`` gives a view of the same knowledge under others.
    """

    def __init__(
        self, classifier: Classifier, batch: Batch, threat: Threat, goals: Sequence[Goal] = (), *, seed: int = 0
    ) -> None:
        self.classifier, self.threat, self.goals, self.seed = classifier, threat, tuple(goals), seed
        self.device, count = batch.images.device, len(batch.labels)
        # Copies, as autograd refuses tensors that were made in inference mode.
        self.batch = Batch(*(tensor.detach().to(self.device, copy=True) for tensor in batch))
        self.classes = torch.arange(classifier.traits.classes, device=self.device)
        self.prediction = torch.full((count,), ABSTAIN, device=self.device)
        self.safe_within = torch.full((count, len(self.classes)), -torch.inf, dtype=torch.float64)
        """The largest size at which each pair is ruled out."""
        self.reached_within = torch.full_like(self.safe_within, torch.inf)
        """The smallest at which it is reached."""
        self.proved_by: dict[float, list[str]] = defaultdict(lambda: [""] * count)
        """At each size that was asked, the stage that completed each image's certificate."""
        self.examples: list[Example] = []
        self.points = ExampleStore(self.batch.images)
        self.tallies = self._no_tallies()
        """(N,) counts, by what is counted and for which attack."""
        self.exits = ExitStack()
        """For what stages hold until the pipeline ends."""
        self.notes: dict[Hashable, Any] = {}
        """Working state that stages share."""

    def asking(self, threat: Threat, goals: Sequence[Goal]) -> Self:
        view = copy(self)
        view.threat, view.goals = threat, tuple(goals)
        return view

    @contextmanager
    def doubting(self, rows: Tensor) -> Iterator[Self]:
        """A view that knows of no proof for these (N,) images, so that attacks test theirs. That is not tallied."""
        view = copy(self)
        view.safe_within = self.safe_within.masked_fill(rows.cpu()[:, None], -torch.inf)
        view.tallies = self._no_tallies()
        yield view
        for key, counts in view.tallies.items():
            self.tallies[key] += counts * ~rows

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """A note that is made when it is first wanted."""
        if key not in self.notes:
            self.notes[key] = make()
        return self.notes[key]

    def _no_tallies(self) -> dict[tuple[str, str], Tensor]:
        return defaultdict(partial(torch.zeros_like, self.prediction))

    # What is known

    def all_but(self, classes: Tensor) -> Tensor:
        return classes[:, None] != self.classes

    @property
    def ruled_out(self) -> Tensor:
        return (self.safe_within >= self.threat.eps).to(self.device)

    @property
    def reached(self) -> Tensor:
        return (self.reached_within <= self.threat.eps).to(self.device)

    def change(self, rows: Tensor | bool = True) -> Goal:
        """The goal of changing the predictions of these (N,) images."""
        asked = (self.prediction != ABSTAIN) & rows
        return Goal(self.all_but(self.prediction) & asked[:, None], away_from=self.prediction.clamp_min(0))

    def unmet(self, goal: Goal) -> Tensor:
        """The goal's pairs, less those that an example has settled."""
        met = goal.classes & self.reached
        return goal.classes & ~(met if goal.every_pair else met.any(dim=1, keepdim=True))

    @property
    def open(self) -> Tensor:
        """The pairs that some goal still waits for."""
        return self.union([self.unmet(goal) for goal in self.goals]) & ~self.ruled_out

    @property
    def telling(self) -> Tensor:
        """The pairs at which an example would be news: it would meet a goal, or contradict a proof."""
        return (self.open | self.ruled_out) & ~self.reached

    @property
    def radius(self) -> Tensor:
        """(N,) the largest size at which each prediction is proved to stay; -inf where there is none."""
        least = self.safe_within.masked_fill(~self.all_but(self.prediction).cpu(), torch.inf).amin(dim=1)
        return least.masked_fill(self.prediction.cpu() == ABSTAIN, -torch.inf)

    @property
    def proved(self) -> Tensor:
        """(N,) the prediction stays the same throughout the threat. The label plays no part."""
        return (self.radius >= self.threat.eps).to(self.device)

    @property
    def moved(self) -> Tensor:
        """(N,) some point of the threat, perhaps the image itself, is not given the label."""
        return (self.reached & self.all_but(self.batch.labels)).any(dim=1) | (self.prediction == ABSTAIN)

    @property
    def contradictions(self) -> list[Example]:
        return [found for found in self.examples if self.safe_within[found.row, found.target] >= found.eps]

    def union(self, masks: Sequence[Tensor]) -> Tensor:
        nothing = torch.zeros(self.safe_within.shape, dtype=torch.bool, device=self.device)
        return torch.stack([nothing, *masks]).any(dim=0)

    # What stages add

    def answer(self, prediction: Tensor) -> None:
        """Set the classifier's answers for the images themselves, which are points of every threat."""
        self.prediction.copy_(prediction)
        self.reached_within[~self.all_but(prediction).cpu()] = 0

    def rule_out(self, pairs: Tensor, by: str, *, within: Tensor | None = None) -> None:
        """Take a stage's word for these pairs, in the whole threat or ``within`` each image's (N,) size of it."""
        before, sizes = self.proved, self.threat.eps if within is None else within.cpu()[:, None]
        self.safe_within.copy_(self.safe_within.where(~pairs.cpu(), self.safe_within.clamp(min=sizes)))
        for row in (self.proved & ~before).nonzero()[:, 0].tolist():
            self.proved_by[self.threat.eps][row] = by

    def submit(self, rows: Tensor, parameters: Tensor, by: str) -> Tensor:
        """Propose one point of the threat for each of ``rows``: its pixels, or whatever the threat's parameters are.

        Returns what the classifier, asked afresh, says there, or ``ABSTAIN`` for a point that is not in the threat.
        """
        answers = torch.full_like(rows, ABSTAIN)
        region = self.threat.around(self.batch.images[rows])
        if not (inside := region.contains(parameters.detach())).any():
            return answers
        with torch.no_grad():
            rows, points = rows[inside], region.render(parameters.detach())[inside]
            answers[inside] = said = self.classifier.confirm(points, self.batch.indices[rows], seed=self.seed)
        news = (said != ABSTAIN) & self.telling[rows, said]
        for row, target, point in zip(rows[news].tolist(), said[news].tolist(), points[news].cpu(), strict=True):
            self.reached_within[row, target] = self.threat.eps
            self.examples.append(Example(row, target, by, self.threat.eps))
            self.points.add(row, target, point)
        return answers
