"""Deterministic bounds as stages."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robustlit.analysis import Record, Stage
from robustlit.certify.capture import UnsupportedNetwork
from robustlit.certify.engine import BoundEngine, Pairs
from robustlit.certify.margins import Margins
from robustlit.settings.certify import BoundMethod

log = logging.getLogger(__name__)

CASCADE: tuple[BoundMethod, ...] = ("ibp", "crown_ibp", "dual", "crown", "alpha_crown")
"""The bounds, from cheapest to tightest."""
AUTO = ("ibp", "probe", "crown_ibp", "dual", "crown", "rivals", "alpha_crown")

_PROBES = 3
"""An image is probed again while each probe makes one of its margins fall, up to this many times."""
_MANY_MARGINS = 20
"""With more open than this, a backward stage bounds the closest first, and the rest only if that is proved."""
_REACH = 1.5
"""Better slopes seldom lift a bound that lies further below 0 than this multiple of the least margin seen."""


@dataclass
class Bound(Stage):
    """Shows that the prediction beats other classes. Alone, it is the published bound; in a cascade it saves effort."""

    engine: BoundEngine
    method: BoundMethod
    in_cascade: bool
    failed: bool = False
    proves = True

    @property
    def name(self) -> str:
        return self.method

    def run(self, record: Record) -> None:
        margins = Margins.of(self.engine, record)
        least, gated = margins.least, self.method == "alpha_crown" and margins.bounded
        wanted = margins.wanted(unlikely=(margins.best < -_REACH * least) & ~margins.waiting & gated)
        closest = wanted & (least == least.masked_fill(~wanted, torch.inf).amin(dim=1, keepdim=True))
        many = (wanted.sum(dim=1, keepdim=True) > _MANY_MARGINS) & margins.bounded
        waiting = wanted & ~closest & ~margins.targets & many
        self._against_prediction(margins, wanted & ~waiting)
        due = waiting & ~(wanted & ~waiting & ~record.ruled_out).any(dim=1, keepdim=True)
        self._against_prediction(margins, due)
        margins.waiting, margins.bounded = waiting & ~due, True

    def bound(self, margins: Margins, pairs: Pairs) -> Tensor:
        """A method that the engine refuses stops an evaluation only if it is the first."""
        if len(pairs.rows) and not self.failed:
            try:
                return margins.bound(pairs, self.method, rationed=self.in_cascade)
            except UnsupportedNetwork as refusal:
                if not margins.bounded:
                    raise
                self.failed = True
                log.warning(f"the cascade goes on without {self.method}: {refusal}")
        return margins.best.new_full(pairs.rows.shape, -torch.inf)

    def _against_prediction(self, margins: Margins, losers: Tensor) -> None:
        rows, classes = losers.nonzero(as_tuple=True)
        lower = self.bound(margins, Pairs(rows, margins.winners[rows], classes))
        margins.best[rows, classes] = torch.fmax(margins.best[rows, classes], lower)


@dataclass
class Probing(Stage):
    """Finds the margins that no bound can prove, and with them most of the easy examples."""

    engine: BoundEngine
    name = "probe"
    proves = True

    def run(self, record: Record) -> None:
        margins = Margins.of(self.engine, record)
        aims = margins.wanted()
        for _ in range(_PROBES):
            margins.probe.push(margins.winners, aims)
            margins.least = margins.probe.least_against(margins.winners)
            margins.hopeless |= margins.least <= 0
            aims = margins.wanted() & (aims & margins.hopeless).any(dim=1, keepdim=True)


@dataclass
class Rivals(Stage):
    """A target that the prediction may lose to is still ruled out if a runner-up always beats it."""

    bounds: Sequence[Bound]
    name = "rivals"
    proves = True

    def run(self, record: Record) -> None:
        margins = Margins.of(self.bounds[0].engine, record)
        logits, classes = margins.logits, len(record.classes)
        rivals = logits.topk(min(classes, 10 if classes <= 100 else 3), dim=1).indices[:, 1:]
        rows, losers = (margins.targets & logits.isfinite().all(dim=1, keepdim=True)).nonzero(as_tuple=True)
        width = rivals.shape[1]
        pairs = Pairs(rows.repeat_interleave(width), rivals[rows].flatten(), losers.repeat_interleave(width))
        pairs = pairs.select(margins.probe.least(pairs) > 0)
        for place, stage in enumerate(self.bounds):
            for _ in range(_PROBES * (place == 1)):
                pairs = margins.probe.sift(pairs)
            stage.bound(margins, pairs)
            pairs = pairs.select(record.open[pairs.rows, pairs.losers])


def bound_stages(names: Sequence[str], engine: BoundEngine) -> dict[str, Stage]:
    """By name. ``rivals`` uses the bounds that are named, but for the slowest."""
    methods = [method for method in CASCADE if method in names]
    bounds: dict[str, Bound] = {method: Bound(engine, method, len(methods) > 1) for method in methods}
    quick = [stage for method, stage in bounds.items() if method != "alpha_crown"] or list(bounds.values())
    return {**bounds, "probe": Probing(engine), "rivals": Rivals(quick or [Bound(engine, "ibp", False)])}


def stages_for(method: str) -> tuple[str, ...]:
    """The names of the stages that `certify.method` stands for."""
    return AUTO if method == "auto" else (method, "rivals")
