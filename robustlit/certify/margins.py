"""The margins between a record's classes at one size of its threat: which are worth a bound, and what bounds proved."""

from functools import partial

import torch
from torch import Tensor

from robustlit.analysis import Record
from robustlit.certify.capture.graph import fold_scales, run
from robustlit.certify.engine import BoundEngine, Pairs
from robustlit.certify.probe import Probe
from robustlit.settings.certify import BoundMethod


class Margins:
    """What the stages of one engine share. Each is ``z[prediction] - z[class]``, and the tensors are (N, K)."""

    def __init__(self, engine: BoundEngine, record: Record) -> None:
        self.engine, self.record, self.images = engine, record, record.batch.images
        self.logits, self.error = self.recorded(engine, record)
        self.winners = record.prediction.clamp_min(0)
        self.probe = Probe(partial(run, fold_scales(engine.capture.graph(self.images))), record, self.logits)
        self.least = self.probe.least_against(self.winners)
        """The least that the probe stage saw."""
        self.best = torch.full_like(self.logits, -torch.inf)
        """The highest lower bound so far."""
        self.hopeless = ~self.logits.isfinite().all(dim=1, keepdim=True).expand_as(self.logits)
        self.waiting = torch.zeros_like(self.hopeless)
        """Those that the last stage left aside."""
        self.bounded = False

    @classmethod
    def of(cls, engine: BoundEngine, record: Record) -> "Margins":
        return record.kept((engine, record.threat.eps), partial(cls, engine, record))

    @staticmethod
    def recorded(engine: BoundEngine, record: Record) -> tuple[Tensor, Tensor]:
        """The logits of the pass whose graph is bounded, and how far rounding may move each."""

        def hold() -> tuple[Tensor, Tensor]:
            logits = record.exits.enter_context(engine.capture.holding(record.batch.images))
            return logits, engine.rounding_error(record.batch.images, logits) if len(logits) else logits

        return record.kept(engine, hold)

    @property
    def targets(self) -> Tensor:
        """The classes that are worth ruling out for their own sake."""
        return self.record.union([goal.classes for goal in self.record.goals if goal.every_pair]) & self.record.open

    def wanted(self, *, unlikely: Tensor | bool = False) -> Tensor:
        """One hopeless margin, or ``unlikely`` one, costs an image its certificate. Then only its targets matter."""
        unproved, hopeless = self.record.open & self.record.all_but(self.winners), self.hopeless | unlikely
        return unproved & ~hopeless & (self.targets | ~(unproved & hopeless).any(dim=1, keepdim=True))

    def bound(self, pairs: Pairs, method: BoundMethod, *, rationed: bool) -> Tensor:
        """(P,) lower bounds. Only a finite one that clears the network's own rounding error rules its loser out."""
        error = self.error[pairs.rows, pairs.winners] + self.error[pairs.rows, pairs.losers]
        goal = error if rationed else None
        lower = self.engine.pair_bounds(self.images, pairs, self.record.threat, method=method, goal=goal)
        proved = pairs.select(lower.isfinite() & (lower > error) & (pairs.of(self.logits) > error))
        losers = torch.zeros_like(self.waiting)
        losers[proved.rows, proved.losers] = True
        self.record.rule_out(losers, method)
        return lower
