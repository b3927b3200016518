"""The native engine behind the shared interface."""

from contextlib import suppress
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from robustlit.certify.capture import Capture, UnsupportedNetwork
from robustlit.certify.capture.graph import Conv, Foreign, Graph, Relu, fold_scales, neurons, output_of
from robustlit.certify.capture.refusals import MISMATCH
from robustlit.certify.engine import BoundEngine, Bounds, Interval, Pairs
from robustlit.certify.exactness import probe_images, same_logits
from robustlit.certify.heap import keep_freed_memory
from robustlit.certify.native.alpha import alpha_crown
from robustlit.certify.native.backward import Backward, Relaxation
from robustlit.certify.native.crown import bound_margins, ibp_stop, relax, rows_at_once
from robustlit.certify.native.fusion import Fuser
from robustlit.certify.native.intervals import propagate
from robustlit.certify.native.rounding import replay
from robustlit.certify.native.windows import Groups, Rows
from robustlit.errors import InputError
from robustlit.modes import as_deployed, device_of, keeping_random_state
from robustlit.settings.certify import BoundMethod
from robustlit.threat import Threat

BUDGET = 2e9
"""Multiplications that a stage of the cascade may spend on the hidden neurons of one image."""


class NativeEngine(BoundEngine):
    name = "native"

    def __init__(self, capture: Capture, *, compile: bool = False) -> None:
        super().__init__(capture)
        _own(capture.sample)
        self._fuser = Fuser(enabled=compile)
        keep_freed_memory()

    def propagate(self, images: Tensor, threat: Threat, *, around: Tensor | None = None) -> Bounds:
        graph, logits = self.capture.train(_laid_out(images, self._layout))
        centres = _laid_out(images if around is None else around)
        return _NativeBounds(fold_scales(_own(graph)), logits, centres, threat, self._fuser)

    def pair_bounds(
        self, images: Tensor, pairs: Pairs, threat: Threat, *, method: BoundMethod, goal: Tensor | None = None
    ) -> Tensor:
        lower = images.new_empty(len(pairs.rows))
        if not len(lower):
            return lower
        graph = fold_scales(_own(self.capture.graph(images)))
        budget = None if goal is None else BUDGET
        rows, inverse, counts = pairs.rows.unique_consecutive(return_inverse=True, return_counts=True)
        starts = [0, *counts.cumsum(dim=0).tolist()]
        size = rows_at_once(neurons(graph), images.device)
        for first in range(0, len(rows), size):
            span = slice(starts[first], starts[min(first + size, len(rows))])
            part = pairs.select(span)._replace(rows=inverse[span] - first)
            batch = _laid_out(images[rows[first : first + size]])
            if method == "alpha_crown":
                aim = None if goal is None else goal[span]
                lower[span] = alpha_crown(graph, batch, part, threat, goal=aim, budget=budget)
            else:
                lower[span] = _bound_pairs(_relaxation(graph, batch, threat, method, budget), part, ibp=method == "ibp")
        return lower

    def rounding_error(self, images: Tensor, logits: Tensor) -> Tensor:
        graph = _own(self.capture.graph(images))
        size = rows_at_once(neurons(graph) // 4, images.device)
        parts = zip(images.split(size), logits.split(size), strict=True)
        return torch.cat([_checked_error(graph, _laid_out(batch), expected) for batch, expected in parts])

    @cached_property
    def _layout(self) -> torch.memory_format:
        """Convolutions are faster channels-last, but a network that flattens with ``view`` cannot run so."""
        network = self.network
        if all(step.op.takes_channels_last for step in self.capture.sample.values() if isinstance(step.op, Conv)):
            with as_deployed(network), keeping_random_state(device_of(network)), suppress(RuntimeError, InputError):
                self.capture.train(_laid_out(probe_images(network, self.capture.shape, seed=0)))
                return torch.channels_last
        return torch.contiguous_format


def _own(graph: Graph) -> Graph:
    for op, _, _ in graph.values():
        if isinstance(op, Foreign):
            raise UnsupportedNetwork(f"the native engine cannot bound {op.layer}: only auto_LiRPA covers its {op.name}")
    return graph


def _checked_error(graph: Graph, images: Tensor, logits: Tensor) -> Tensor:
    ours, error = replay(graph, images)
    if not same_logits(ours, logits, slack=8 * error.amax(dim=1, keepdim=True)):
        raise UnsupportedNetwork(MISMATCH)
    return error + torch.finfo(logits.dtype).eps * logits.abs()


class _NativeBounds(Bounds):
    def __init__(self, graph: Graph, logits: Tensor, centres: Tensor, threat: Threat, fuser: Fuser) -> None:
        self.graph, self.logits, self.centres, self.threat, self.fuser = graph, logits, centres, threat, fuser

    @cached_property
    def _intervals(self) -> Relaxation:
        with self.fuser.active():
            return _relaxation(self.graph, self.centres, self.threat, "ibp")

    def relu_inputs(self) -> list[Interval]:
        boxes = self._intervals.boxes
        return [boxes[step.inputs[0]].ends for step in self.graph.values() if isinstance(step.op, Relu)]

    def _margins(self, reference: Tensor, others: Tensor, method: BoundMethod) -> Tensor:
        if method == "alpha_crown":
            raise InputError("alpha_crown has no gradients; call margin_bounds in eval mode under torch.no_grad()")
        shared = method in ("ibp", "crown_ibp")
        relaxation = self._intervals if shared else _relaxation(self.graph, self.centres, self.threat, method)
        with self.fuser.active():  # not for the hidden neurons' rows, whose number changes at every step
            return bound_margins(relaxation, None, reference[:, None], others, ibp=method == "ibp").lower

    def _margin_intervals(self, reference: Tensor, others: Tensor) -> Interval:
        return bound_margins(self._intervals, None, reference[:, None], others, ibp=True)

    def _crown_ibp(self, spec: Tensor) -> Tensor:
        rows = Rows(spec.to(self.centres.dtype))
        with self.fuser.active():
            return Backward(self._intervals, Groups(None)).bound(output_of(self.graph), rows, exact=True).lower


def _relaxation(
    graph: Graph, images: Tensor, threat: Threat, method: BoundMethod, budget: float | None = None
) -> Relaxation:
    if method in ("ibp", "crown_ibp"):
        return Relaxation(graph, propagate(graph, images, threat), images, threat)
    return relax(graph, images, threat, parallel=method == "dual", budget=budget, both=budget is not None)


def _bound_pairs(relaxation: Relaxation, pairs: Pairs, *, ibp: bool) -> Tensor:
    graph = relaxation.graph
    widest = max(prod(step.shape) for number, step in graph.items() if not ibp or number >= ibp_stop(graph))
    size = rows_at_once(widest, pairs.rows.device)
    parts = zip(*(field.split(size) for field in pairs), strict=True)
    bounds = [bound_margins(relaxation, rows, won[:, None], lost[:, None], ibp=ibp).lower for rows, won, lost in parts]
    return torch.cat(bounds)[:, 0]


def _laid_out(images: Tensor, layout: torch.memory_format = torch.channels_last) -> Tensor:
    """Unlike ``contiguous``, this also marks images of one channel, and so steers the convolutions after them."""
    return torch.empty_like(images, memory_format=layout).copy_(images) if images.dim() == 4 else images
