"""The auto_LiRPA engine: any graph that auto_LiRPA converts, on the plain network's own parameters and buffers."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from math import prod
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustlit.certify.engine import BoundEngine, Bounds, Interval, Pairs, UnsupportedNetwork, margin_spec
from robustlit.certify.exactness import as_deployed, probe_images, running_layer, same_logits
from robustlit.certify.lirpa_bridge import convert, is_fixed_affine, kind, perturbed, quietly
from robustlit.settings.certify import BoundMethod
from robustlit.threat import Threat

log = logging.getLogger(__name__)

_METHODS = {"ibp": "IBP", "crown_ibp": "CROWN-IBP", "crown": "CROWN", "dual": "CROWN", "alpha_crown": "CROWN-Optimized"}
_VALUES = 2**25
"""The most row values in one call."""
_BUDGET = 2**28
"""The cascade bounds hidden layers backward only while their rows, all told, hold fewer values than this."""
_READS = {"__bool__", "__float__", "__int__", "item", "tolist", "numpy", "__array__", "equal", "allclose", "is_nonzero"}


class LirpaEngine(BoundEngine):
    name = "auto_lirpa"

    def __init__(self, network: nn.Module, shape: Sequence[int], *, training: bool) -> None:
        super().__init__(network)
        self.shape = tuple(shape)
        self._converted: dict[tuple[torch.device, torch.dtype], Any] = {}
        if training and has_dropout(network):
            log.warning("auto_LiRPA trains with dropout switched off; bounds.engine=native keeps it")
        with as_deployed(network):
            images = probe_images(network, shape, seed=1)
            with _NoBranching(network):
                logits = network(images.clone())
            self.classes = logits.shape[1]
            self._check_logits(images, logits)
            self._check_bounds(images, logits)

    def propagate(self, images: Tensor, threat: Threat, *, around: Tensor | None = None) -> Bounds:
        return _LirpaBounds(self, images, images if around is None else around, threat)

    def pair_bounds(
        self, images: Tensor, pairs: Pairs, threat: Threat, *, method: BoundMethod, goal: Tensor | None = None
    ) -> Tensor:
        lower = images.new_empty(len(pairs.rows))
        cheap = method in ("ibp", "crown_ibp")
        passes = 20 if method == "alpha_crown" else 1
        if not len(lower) or (goal is not None and not cheap and passes * sum(self._sizes) ** 2 / 8 > _BUDGET):
            return lower.fill_(-torch.inf)
        rows, inverse, counts = pairs.rows.unique_consecutive(return_inverse=True, return_counts=True)
        column = torch.arange(len(lower), device=lower.device) - (counts.cumsum(dim=0) - counts)[inverse]
        widest = max(self._sizes)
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
                    lower[here] = _LirpaBounds(self, batch, batch, threat).bound(spec, method).lower.detach()[at]
                except UnsupportedNetwork:
                    self._converted.clear()  # a failed pass leaves its state on the graph
                    raise
        return lower

    def rounding_error(self, images: Tensor, logits: Tensor) -> Tensor:
        """Measured against the same network in float64, with room to spare."""
        self._check_logits(images[:2], logits[:2])
        precise = copy.deepcopy(self.network).double()
        exact = torch.cat([precise(batch.to(torch.float64, copy=True)) for batch in images.split(64)])
        seen = (logits - exact).abs().amax(dim=1, keepdim=True).to(logits.dtype)
        return (8 * seen + 32 * torch.finfo(logits.dtype).eps * logits.abs().amax(dim=1, keepdim=True)).expand_as(
            logits
        )

    def linked(self, images: Tensor) -> Any:
        """The converted graph, pointed at the tensors that the plain network holds now, and in its modes."""
        key = (images.device, images.dtype)
        if key not in self._converted:
            with as_deployed(self.network):
                probe = probe_images(self.network, self.shape, seed=0)
                self._converted[key] = convert(self.network, probe)
        bounded = self._converted[key]
        tensors = dict(chain(self.network.named_parameters(), self.network.named_buffers()))
        for node in bounded.children():
            if kind(node) == "Params":
                node._parameters["param"] = tensors[node.ori_name]
            elif kind(node) == "Buffers":
                node._buffers["buffer"] = tensors[node.ori_name]
            elif kind(node) == "BatchNormalization":
                layer: Any = self.network.get_submodule(node.inputs[3].ori_name.rpartition(".")[0])
                node.training = layer.training
                if layer.training:
                    layer.num_batches_tracked += 1
                    node.momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
        return bounded

    def _check_logits(self, images: Tensor, logits: Tensor) -> None:
        bounds = _LirpaBounds(self, images, images, Threat(eps=0))
        alone = self.network(images[:1].clone())
        if not (same_logits(bounds.logits, logits, slack=1e-6) and same_logits(alone, logits[:1], slack=1e-6)):
            raise UnsupportedNetwork(
                "auto_LiRPA's graph does not give the network's logits; does the network branch on its input, "
                "draw random numbers, or mix the images of a batch?"
            )
        self._sizes = [prod(bounds.bounded[name].output_shape[1:]) for name in bounds.bounded.varying]

    def _check_bounds(self, images: Tensor, logits: Tensor) -> None:
        """Some operators convert, yet cannot be bounded or are bounded wrongly, which must show before work starts."""
        spec = torch.eye(self.classes)[:8].to(logits)
        spec = torch.cat([spec, -spec]).repeat(len(images), 1, 1)  # so that an error of either sign shows
        allowed = logits @ spec[0].T + 1e-3 * logits.abs().amax() + 1e-6
        bounds = _LirpaBounds(self, images, images, Threat(eps=1e-7))
        for method in ("ibp", "crown_ibp"):
            if (bounds.bound(spec, method).lower > allowed).any():
                raise UnsupportedNetwork(f"auto_LiRPA's {method} bounds are wrong on this network")


class _LirpaBounds(Bounds):
    """auto_LiRPA keeps a pass's values on its graph, so only the engine's latest batch can be bounded."""

    def __init__(self, engine: LirpaEngine, images: Tensor, centres: Tensor, threat: Threat) -> None:
        self.bounded = engine.linked(images)
        self.bounded.latest = id(self)
        self.inputs, self.threat = perturbed(centres, threat), threat
        with quietly():
            self.logits = self.bounded(images)
        self._fresh = False  # whether the graph holds this batch's IBP intervals
        for node in _first_layers(self.bounded):
            node.__dict__.pop("interval_propagate", None)
            if threat.norm == "l2":
                node.interval_propagate = _OnEllipsoid(node)

    def bound(self, spec: Tensor, method: BoundMethod) -> Interval:
        if self.bounded.latest != id(self):
            raise RuntimeError("auto_LiRPA can bound only the batch that was propagated last")
        for relu in self.bounded.relus:
            relu.relu_options = "same-slope" if method == "dual" else "adaptive"
        intervals = method in ("ibp", "crown_ibp")
        with quietly(), _tuning_slopes(self.bounded) if method == "alpha_crown" else nullcontext():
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


@contextmanager
def _tuning_slopes(bounded: Any) -> Iterator[None]:
    """auto_LiRPA calls ``backward``, which must not add to the gradients of the network's own weights."""
    nodes = [node for node in bounded.children() if kind(node) == "Params"]
    weights = [node.param for node in nodes]
    try:
        for node in nodes:
            node._parameters["param"] = nn.Parameter(node.param.detach(), requires_grad=False)
        sparse = all(kind(node) == "Relu" for node in bounded.optimizable_activations)  # the others' slopes are dense
        with torch.enable_grad(), patch.dict(bounded.bound_opts, sparse_intermediate_bounds=sparse):
            yield
    finally:
        for node, weight in zip(nodes, weights, strict=True):
            node._parameters["param"] = weight


class _OnEllipsoid:
    """The exact interval of a first layer under L2, given the box around its input's axis-aligned ellipsoid."""

    def __init__(self, node: Any) -> None:
        self.node = node

    def __call__(self, *inputs: Any, C: Tensor | None = None) -> Any:
        if C is not None:
            return type(self.node).interval_propagate(self.node, *inputs, C=C)
        (lower, upper), (weight, _), *rest = inputs
        biases = [bias for bias, _ in rest]
        centre = self.node.forward((upper + lower) / 2, weight, *biases)
        squared = self.node.forward(((upper - lower) / 2).square(), weight.square(), *map(torch.zeros_like, biases))
        radius = squared.clamp_min(torch.finfo(squared.dtype).tiny).sqrt()
        return centre - radius, centre + radius


def _first_layers(bounded: Any) -> list[Any]:
    """Convolutions and linear layers with only fixed elementwise maps between them and the image."""

    def plain(node: Any) -> bool:
        elementwise = kind(node) in ("Reshape", "Flatten", "BatchNormalization") or is_fixed_affine(bounded, node)
        sources = [source for source in node.inputs if source.name in bounded.varying]
        return kind(node) == "Input" or (elementwise and len(sources) == 1 and plain(sources[0]))

    layers = [node for node in bounded.children() if kind(node) in ("Conv", "Linear")]
    return [node for node in layers if plain(node.inputs[0]) and node.inputs[1].name not in bounded.varying]


class _NoBranching(TorchFunctionMode):
    """auto_LiRPA would silently keep whichever branch the probe image took."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS:
            raise UnsupportedNetwork(
                f"auto_LiRPA cannot bound {running_layer(self.network)}: it reads a tensor's values"
            )
        return func(*args, **(kwargs or {}))


def has_dropout(network: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0 for module in network.modules())
