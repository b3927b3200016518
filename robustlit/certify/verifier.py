"""Deterministic certificates: one named bound, or a cascade of them from cheapest to tightest."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from robustlit.certify.capture import UnsupportedNetwork
from robustlit.certify.capture.graph import fold_scales, run
from robustlit.certify.certificate import Certificate
from robustlit.certify.engine import Pairs
from robustlit.certify.probe import Probe
from robustlit.certify.selection import make_engine
from robustlit.errors import InputError, nearest
from robustlit.modes import as_deployed
from robustlit.settings.certify import BoundMethod, EngineName
from robustlit.threat import Threat

log = logging.getLogger(__name__)

CASCADE: tuple[BoundMethod, ...] = ("ibp", "crown_ibp", "dual", "crown", "alpha_crown")

_PROBES = 3
"""An image is probed again while each probe makes one of its margins fall, up to this many times."""
_MANY_MARGINS = 20
"""With more open than this, a backward stage bounds the closest first, and the rest only if that is proved."""
_REACH = 1.5
"""Better slopes seldom lift a bound that lies further below 0 than this multiple of the least margin seen."""


class _Batch(NamedTuple):
    images: Tensor
    logits: Tensor
    prediction: Tensor
    error: Tensor
    """(N, K): how far rounding may move each logit."""


class _Proof(NamedTuple):
    ruled_out: Tensor
    stage: Tensor
    """(N,) the stage that certified each image, or -1."""
    probe: Probe


class Verifier:
    """Proves that a network's own prediction stays the same in a ball.

    It works in eval mode at full precision, whatever mode it is called in, and leaves the network as it was. A class
    is ruled out only by a finite bound that clears the network's own rounding error.
    """

    def __init__(
        self,
        network: nn.Module,
        shape: Sequence[int],
        *,
        method: Literal["auto"] | BoundMethod = "auto",
        engine: EngineName = "auto",
    ) -> None:
        if method not in (choices := ("auto", *get_args(BoundMethod))):
            raise InputError(f"unknown bound method {method!r}; {nearest(method, choices)}")
        self.network, self.shape, self.method = network, tuple(shape), method
        self.stages = CASCADE if method == "auto" else (method,)
        self.engine = make_engine(network, shape, engine=engine, training=False)
        self._failed: set[BoundMethod] = set()

    @property
    def engine_name(self) -> str:
        return self.engine.name

    def certify(
        self,
        images: Tensor,
        threat: Threat,
        *,
        radii: Sequence[float] = (),
        targets: Tensor | None = None,
    ) -> Certificate:
        """Certify (N, C, H, W) images at ``threat.eps``, and find the largest of ``radii`` that can be proved.

        ``targets`` (N, K) marks classes worth ruling out even where the image is not certified.
        """
        self._check(images, threat, targets)
        with as_deployed(self.network), self.engine.capture.holding(images.detach()) as logits:
            images = images.detach().clone()  # a tensor made in inference mode cannot take part in alpha_crown
            error = self.engine.rounding_error(images, logits) if len(images) else logits
            batch = _Batch(images, logits, logits.argmax(dim=1), error)
            targets = torch.zeros_like(logits, dtype=torch.bool) if targets is None else targets.to(logits.device)
            rows = torch.arange(len(images), device=images.device)
            proof = self._prove(batch, rows, threat, targets)
            certified = proof.stage >= 0
            self._try_rivals(batch, proof, targets, threat)
            radius = certified.double() * threat.eps
            self._search(batch, rows[certified], sorted({r for r in radii if r > threat.eps}), threat, radius)
            self._search(batch, rows[~certified], sorted({r for r in radii if 0 < r < threat.eps}), threat, radius)
        proved_by = [self.stages[number] if number >= 0 else "" for number in proof.stage.tolist()]
        return Certificate(batch.prediction, certified, radius, proof.ruled_out, proved_by)

    def _prove(self, batch: _Batch, rows: Tensor, threat: Threat, targets: Tensor | None = None) -> _Proof:
        """Show that the prediction beats the other classes, each stage taking only the margins still open."""
        count, classes = batch.logits.shape
        device = rows.device
        others = torch.arange(classes, device=device) != batch.prediction[:, None]
        asked = torch.zeros(count, dtype=torch.bool, device=device).index_fill(0, rows, True)
        asked &= batch.logits.isfinite().all(dim=1)
        targets = torch.zeros_like(others) if targets is None else targets
        ruled_out, hopeless = torch.zeros_like(others), torch.zeros_like(others)
        best = torch.full_like(batch.logits, -torch.inf)
        stage = torch.full((count,), -1, device=device)
        graph = fold_scales(self.engine.capture.graph(batch.images))
        probe = Probe(partial(run, graph), batch.images, batch.logits, threat)

        def wanted() -> Tensor:
            """One hopeless margin costs an image its certificate, after which only its targets matter."""
            unproved = others & ~ruled_out & asked[:, None]
            return unproved & ~hopeless & (targets | ~(unproved & hopeless).any(dim=1, keepdim=True))

        def bound(margins: Tensor, method: BoundMethod) -> None:
            which, losers = margins.nonzero(as_tuple=True)
            lower, proved = self._bound(batch, Pairs(which, batch.prediction[which], losers), threat, method)
            best[which, losers] = torch.fmax(best[which, losers], lower)
            ruled_out[which, losers] = proved

        waiting = torch.zeros_like(others)  # margins that the last stage left aside
        for number, method in enumerate(self.stages):
            if number == 1:
                aims = wanted()
                for _ in range(_PROBES):
                    probe.push(batch.prediction, aims)
                    hopeless = probe.least_against(batch.prediction) <= 0
                    aims = wanted() & (aims & hopeless).any(dim=1, keepdim=True)
            least = probe.least_against(batch.prediction)
            if method == "alpha_crown" and number:
                hopeless |= (best < -_REACH * least) & ~waiting
            margins = wanted()
            if number:
                closest = margins & (least == least.masked_fill(~margins, torch.inf).amin(dim=1, keepdim=True))
                waiting = margins & ~closest & ~targets & (margins.sum(dim=1, keepdim=True) > _MANY_MARGINS)
            bound(margins & ~waiting, method)
            due = waiting & ~(margins & ~waiting & ~ruled_out).any(dim=1, keepdim=True)
            bound(due, method)
            waiting &= ~due
            stage[(ruled_out == others).all(dim=1) & (stage < 0)] = number
        return _Proof(ruled_out, stage, probe)

    def _try_rivals(self, batch: _Batch, proof: _Proof, targets: Tensor, threat: Threat) -> None:
        """A target that the prediction may lose to is still ruled out if a runner-up always beats it."""
        classes, ruled_out = batch.logits.shape[1], proof.ruled_out
        rivals = batch.logits.topk(min(classes, 10 if classes <= 100 else 3), dim=1).indices[:, 1:]
        rows, losers = (targets & ~ruled_out & batch.logits.isfinite().all(dim=1, keepdim=True)).nonzero(as_tuple=True)
        width = rivals.shape[1]
        pairs = Pairs(rows.repeat_interleave(width), rivals[rows].flatten(), losers.repeat_interleave(width))
        pairs = pairs.select(proof.probe.least(pairs) > 0)
        for method in self.stages[:-1] or self.stages:  # the cascade spares them its last stage
            if method == "crown_ibp" and self.method == "auto":
                for _ in range(_PROBES):
                    pairs = proof.probe.sift(pairs)
            proved = self._bound(batch, pairs, threat, method)[1]
            ruled_out[pairs.rows[proved], pairs.losers[proved]] = True
            pairs = pairs.select(~ruled_out[pairs.rows, pairs.losers])

    def _search(self, batch: _Batch, rows: Tensor, radii: list[float], threat: Threat, radius: Tensor) -> None:
        """Bisect the sorted radii: a proof covers all smaller ones, and after a failure no larger one is tried."""
        if not radii or not len(rows):
            return
        middle = len(radii) // 2
        proved = self._prove(batch, rows, threat.at(radii[middle])).stage[rows] >= 0
        radius[rows[proved]] = radii[middle]
        self._search(batch, rows[proved], radii[middle + 1 :], threat, radius)
        self._search(batch, rows[~proved], radii[:middle], threat, radius)

    def _bound(self, batch: _Batch, pairs: Pairs, threat: Threat, method: BoundMethod) -> tuple[Tensor, Tensor]:
        """The lower bounds, and which of them are proofs."""
        error = batch.error[pairs.rows, pairs.winners] + batch.error[pairs.rows, pairs.losers]
        goal = error if self.method == "auto" else None
        lower = torch.full_like(error, -torch.inf)
        if method not in self._failed:
            try:
                lower = self.engine.pair_bounds(batch.images, pairs, threat, method=method, goal=goal)
            except UnsupportedNetwork as refusal:
                if method == self.stages[0]:
                    raise
                self._failed.add(method)
                log.warning(f"the cascade goes on without {method}: {refusal}")
        return lower, lower.isfinite() & (lower > error) & (pairs.of(batch.logits) > error)

    def _check(self, images: Tensor, threat: Threat, targets: Tensor | None) -> None:
        if tuple(images.shape[1:]) != self.shape or not images.is_floating_point():
            got = f"{images.dtype} of shape {tuple(images.shape)}"
            raise InputError(
                f"the verifier takes float images of shape (N, {', '.join(map(str, self.shape))}), not {got}"
            )
        if not threat.admits(images.nan_to_num()):
            raise InputError("images must lie in [0, 1] when threat.clip is true; normalise inside the network")
        if targets is not None and (targets.shape != (len(images), self.engine.classes) or targets.dtype != torch.bool):
            raise InputError(f"targets must be a bool mask of shape {(len(images), self.engine.classes)}")
