"""The auto_LiRPA engine behind the shared interface."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from math import prod
from typing import Any

import torch
from torch import Tensor

from robustlit.certify.capture import Capture, UnsupportedNetwork
from robustlit.certify.capture.graph import Graph, fold_scales, is_relu_network, neurons, run, structure, with_constants
from robustlit.certify.capture.refusals import MISMATCH
from robustlit.certify.engine import BoundEngine, Bounds, Interval, Pairs, margin_spec
from robustlit.certify.exactness import aligned, probe_images, same_logits
from robustlit.certify.lirpa.conversion import convert, link
from robustlit.certify.lirpa_bridge import kind, measure_first_layers, perturbed, quietly, relu_lines
from robustlit.modes import as_deployed
from robustlit.settings.certify import BoundMethod
from robustlit.threat import Threat

_METHODS = {"ibp": "IBP", "crown_ibp": "CROWN-IBP", "crown": "CROWN", "dual": "CROWN", "alpha_crown": "CROWN-Optimized"}
_VALUES = 2**25
"""The most row values in one call."""
_BUDGET = 2**28
"""The cascade bounds hidden layers backward only while their rows, all told, hold fewer values than this."""
_KEPT = 8
"""Converted graphs. In training, a network may take another path at each step."""


class LirpaEngine(BoundEngine):
    name = "auto_lirpa"

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._converted: dict[object, Any] = {}
        with as_deployed(self.network):
            self._check(fold_scales(capture.sample), probe_images(self.network, capture.shape, seed=1))

    def propagate(self, images: Tensor, threat: Threat, *, around: Tensor | None = None) -> Bounds:
        graph, logits = self.capture.train(images)
        bounds = _LirpaBounds(
            self, _in_precision(fold_scales(graph), images.dtype), images if around is None else around, threat
        )
        bounds.logits = logits
        return bounds

    def pair_bounds(
        self, images: Tensor, pairs: Pairs, threat: Threat, *, method: BoundMethod, goal: Tensor | None = None
    ) -> Tensor:
        lower = images.new_empty(len(pairs.rows))
        graph = fold_scales(self.capture.graph(images)) if len(lower) else {}
        cheap = method in ("ibp", "crown_ibp")
        passes = 20 if method == "alpha_crown" else 1
        if not len(lower) or (goal is not None and not cheap and passes * neurons(graph) ** 2 / 8 > _BUDGET):
            return lower.fill_(-torch.inf)
        rows, inverse, counts = pairs.rows.unique_consecutive(return_inverse=True, return_counts=True)
        column = torch.arange(len(lower), device=lower.device) - (counts.cumsum(dim=0) - counts)[inverse]
        widest = max(prod(step.shape) for step in graph.values())
        columns = min(int(counts.max()), max(1, _VALUES // widest))
        # With one image a call, its bounds cannot depend on which neurons are open in others.
        size = max(1, min(256, _VALUES // (widest * columns))) if cheap else 1
        for first in range(0, len(rows), size):
            batch = images[rows[first : first + size]]
            for left in range(0, int(counts[first : first + size].max()), columns):
                here = (inverse >= first) & (inverse < first + size) & (column >= left) & (column < left + columns)
                at = inverse[here] - first, column[here] - left
                spec = images.new_zeros(len(batch), int(at[1].max()) + 1, self.classes)
                spec[at] = margin_spec(pairs.winners[here], pairs.losers[here], spec)
                try:
                    bounds = _LirpaBounds(self, graph, batch, threat)
                    lower[here] = bounds.bound(spec, method, published=goal is None).lower.detach()[at]
                except UnsupportedNetwork:
                    self._converted.clear()  # a failed pass leaves its state on the graph
                    raise
        return lower

    def rounding_error(self, images: Tensor, logits: Tensor) -> Tensor:
        """Measured against the same graph in float64, with room to spare."""
        graph = self.capture.graph(images)
        precise = _in_precision(graph, torch.float64)
        ours, exact = (
            torch.cat([run(steps, batch) for batch in points.split(64)])
            for steps, points in ((graph, images), (precise, images.double()))
        )
        own = (ours - exact).abs().amax(dim=1, keepdim=True).to(logits.dtype)
        if not same_logits(ours, logits, slack=32 * own + 1e-4 * ours.abs().amax(dim=1, keepdim=True) + 1e-6):
            raise UnsupportedNetwork(MISMATCH)
        seen = (logits - aligned(exact, logits)).abs().amax(dim=1, keepdim=True).to(logits.dtype).maximum(own)
        size = torch.maximum(logits.abs(), ours.abs()).amax(dim=1, keepdim=True)
        return (8 * seen + 32 * torch.finfo(logits.dtype).eps * size).expand_as(logits)

    def linked(self, graph: Graph, images: Tensor) -> Any:
        """auto_LiRPA's form of the graph, with its weights, and ready for a batch of this size."""
        key = (structure(graph), images.device, images.dtype)
        if key not in self._converted:
            with as_deployed(self.network):
                converted = convert(graph, probe_images(self.network, self.capture.shape, seed=0).to(images))
            self._converted = dict(list(self._converted.items())[1 - _KEPT :]) | {key: converted}
        bounded = self._converted[key]
        link(bounded, graph)
        if bounded.final_node().output_shape[0] != len(images):
            with torch.no_grad(), quietly():
                bounded(images)  # it learns the shapes from a pass
        return bounded

    def _check(self, graph: Graph, images: Tensor) -> None:
        """Some operators convert, yet cannot be bounded or are bounded wrongly, which must show before work starts."""
        graph = _in_precision(graph, images.dtype)
        logits, spec = run(graph, images), torch.eye(self.classes)[:8].to(images)
        spec = torch.cat([spec, -spec]).repeat(len(images), 1, 1)  # so that an error of either sign shows
        allowed = logits @ spec[0].T + 1e-3 * logits.abs().amax() + 1e-6
        bounds = _LirpaBounds(self, graph, images, Threat(eps=1e-7))
        with quietly():
            if not same_logits(bounds.bounded(images), logits, slack=1e-6):
                raise UnsupportedNetwork("auto_LiRPA's graph does not give the network's logits")
        for method in ("ibp", "crown_ibp"):
            if (bounds.bound(spec, method).lower > allowed).any():
                raise UnsupportedNetwork(f"auto_LiRPA's {method} bounds are wrong on this network")


class _LirpaBounds(Bounds):
    """auto_LiRPA keeps a pass's values on its graph, so only the engine's latest batch can be bounded."""

    def __init__(self, engine: LirpaEngine, graph: Graph, centres: Tensor, threat: Threat) -> None:
        self.bounded, self.graph = engine.linked(graph, centres), graph
        self.bounded.latest = id(self)
        self.inputs, self.threat = perturbed(centres, threat), threat
        self._fresh = False  # whether the graph holds this batch's IBP intervals
        measure_first_layers(self.bounded, on_ellipsoid=bool(threat.sphere))

    def bound(self, spec: Tensor, method: BoundMethod, *, published: bool = True) -> Interval:
        """Unless ``published``, intervals may settle a ReLU's sign, which is cheaper and seldom looser."""
        if self.bounded.latest != id(self):
            raise RuntimeError("auto_LiRPA can bound only the batch that was propagated last")
        intervals = method in ("ibp", "crown_ibp")
        published = published and method in ("dual", "crown") and is_relu_network(self.graph)
        tuning = _tuning_slopes(self.bounded, self.graph) if method == "alpha_crown" else nullcontext()
        with quietly(), relu_lines(self.bounded, parallel=method == "dual", published=published), tuning:
            if method == "alpha_crown":
                spec = spec.clone().requires_grad_()  # its `backward` fails where no slope matters
            result = self.bounded.compute_bounds(
                x=None if intervals and self._fresh else (self.inputs,),
                C=spec.to(self.inputs.dtype),
                method=_METHODS[method],
                bound_upper=method == "ibp",
            )
        self._fresh = intervals
        return Interval(*result[:2])

    def relu_inputs(self) -> list[Interval]:
        if not self._fresh:
            self.bound(torch.zeros_like(self.logits)[:, None], "ibp")
        return [Interval(*relu.inputs[0].interval) for relu in self.bounded.relus]

    def _margins(self, reference: Tensor, others: Tensor, method: BoundMethod) -> Tensor:
        return self.bound(margin_spec(reference[:, None], others, self.logits), method).lower

    def _margin_intervals(self, reference: Tensor, others: Tensor) -> Interval:
        return self.bound(margin_spec(reference[:, None], others, self.logits), "ibp")

    def _crown_ibp(self, spec: Tensor) -> Tensor:
        return self.bound(spec, "crown_ibp").lower


def _in_precision(graph: Graph, dtype: torch.dtype) -> Graph:
    return with_constants(graph, lambda _, __, tensor: tensor.to(dtype))


@contextmanager
def _tuning_slopes(bounded: Any, graph: Graph) -> Iterator[None]:
    """auto_LiRPA calls ``backward``, which must not add to the gradients of the network's own weights."""
    link(bounded, with_constants(graph, lambda _, __, tensor: tensor.detach()))
    only_relus = all(kind(node) == "Relu" for node in bounded.optimizable_activations)
    bounded.bound_opts["sparse_intermediate_bounds"] = only_relus  # the others' slopes are dense
    try:
        with torch.enable_grad():
            yield
    finally:
        bounded.bound_opts["sparse_intermediate_bounds"] = True
        link(bounded, graph)
