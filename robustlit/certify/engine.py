"""What the two bound engines share: their interface, and the margins and losses built on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robustlit.certify.capture import Capture
from robustlit.certify.capture.graph import output_of
from robustlit.settings.certify import BoundMethod
from robustlit.threat import Threat


class Interval(NamedTuple):
    lower: Tensor
    upper: Tensor


class Pairs(NamedTuple):
    """P margins to bound, each ``z[winner] - z[loser]`` on one image. All fields are (P,), sorted by row."""

    rows: Tensor
    winners: Tensor
    losers: Tensor

    def select(self, which: Tensor | slice) -> "Pairs":
        return Pairs(self.rows[which], self.winners[which], self.losers[which])

    def of(self, logits: Tensor) -> Tensor:
        return logits[self.rows, self.winners] - logits[self.rows, self.losers]


class Bounds(ABC):
    """One clean pass over a batch, and differentiable bounds over its balls, each computed when first asked for.

    In training mode, batch norm is the affine map given by the clean batch's statistics, and gradients flow through
    those statistics. Running statistics are updated once, by the clean pass.
    """

    logits: Tensor
    """(N, K) on the clean images."""

    def margins(self, reference: Tensor, *, method: BoundMethod) -> Tensor:
        """(N, K) lower bounds of ``z[reference] - z[j]``, and 0 at ``j = reference``."""
        others = self._others(reference)
        lower = _at_least_float32(self._margins(reference, others, method))
        return lower.new_zeros(self.logits.shape).scatter(1, others, lower)

    def fused_loss(self, labels: Tensor) -> Tensor:
        """(N,) upper bounds of the cross-entropy, by CROWN-IBP with loss fusion (Xu et al., 2020).

        Each ``exp(z[j] - z[label])`` lies below its chord over its IBP interval. The chords sum to one linear function
        of the logits, so one row is propagated backward whatever the number of classes.
        """
        others = self._others(labels)
        margins = self._margin_intervals(labels, others)
        low, high = -_at_least_float32(margins.upper), -_at_least_float32(margins.lower)
        width = (high - low).clamp_min(1e-4)
        shift = high.detach().amax(dim=1, keepdim=True).clamp_min(0)  # keeps exp from overflowing
        top = (high - shift).exp()
        slopes = top * -torch.expm1(-width) / width
        spec = slopes.new_zeros(self.logits.shape).scatter(1, others, -slopes)
        spec = spec.scatter(1, labels[:, None], slopes.sum(dim=1, keepdim=True))
        chords = (top - slopes * high).sum(dim=1) - self._crown_ibp(spec[:, None])[:, 0]
        return (chords + (-shift[:, 0]).exp()).clamp_min(1e-30).log() + shift[:, 0]

    @abstractmethod
    def relu_inputs(self) -> list[Interval]:
        """The IBP interval of what enters each ReLU, in the order that they run."""

    @abstractmethod
    def _margins(self, reference: Tensor, others: Tensor, method: BoundMethod) -> Tensor:
        """Lower bounds of ``z[reference] - z[others]``, shaped like ``others``."""

    @abstractmethod
    def _margin_intervals(self, reference: Tensor, others: Tensor) -> Interval:
        """Both ends of the same margins, by IBP."""

    @abstractmethod
    def _crown_ibp(self, spec: Tensor) -> Tensor:
        """(N, S) lower bounds of ``spec @ z`` for an (N, S, K) ``spec``."""

    def _others(self, reference: Tensor) -> Tensor:
        return other_classes(reference, self.logits.shape[1])


class BoundEngine(ABC):
    """Bounds a captured network, whose parameters, buffers, device and mode it follows. It has no state to save."""

    name: str

    def __init__(self, capture: Capture) -> None:
        self.capture, self.network = capture, capture.network
        (self.classes,) = capture.sample[output_of(capture.sample)].shape

    @abstractmethod
    def propagate(self, images: Tensor, threat: Threat, *, around: Tensor | None = None) -> Bounds:
        """Run the network on ``images``, ready to bound it on the balls around them, or around other points."""

    @abstractmethod
    def pair_bounds(
        self, images: Tensor, pairs: Pairs, threat: Threat, *, method: BoundMethod, goal: Tensor | None = None
    ) -> Tensor:
        """(P,) lower bounds of the margins, for a network in eval mode, in bounded memory.

        With a (P,) ``goal`` the caller only asks whether each bound exceeds it, so the engine may ration its work.
        """

    @abstractmethod
    def rounding_error(self, images: Tensor, logits: Tensor) -> Tensor:
        """(N, K) generous estimates of how far floating point may move each of the network's logits."""

    def margin_bounds(self, images: Tensor, reference: Tensor, threat: Threat, *, method: BoundMethod) -> Tensor:
        """(N, K) lower bounds of ``z[reference] - z[j]`` over each ball, and 0 at ``j = reference``."""
        if torch.is_grad_enabled() or any(module.training for module in self.network.modules()):
            return self.propagate(images, threat).margins(reference, method=method)
        others = other_classes(reference, self.classes)
        rows = torch.arange(len(images), device=images.device).repeat_interleave(self.classes - 1)
        lower = self.pair_bounds(images, Pairs(rows, reference[rows], others.flatten()), threat, method=method)
        return lower.new_zeros(len(images), self.classes).scatter(1, others, lower.view_as(others))


def other_classes(reference: Tensor, classes: int) -> Tensor:
    """(N, K - 1): every class but the reference."""
    steps = torch.arange(classes - 1, device=reference.device)
    return steps + (steps >= reference[:, None])


def margin_spec(winners: Tensor, losers: Tensor, like: Tensor) -> Tensor:
    """(..., K) rows that take ``z[winner] - z[loser]`` from logits such as ``like``."""
    spec = like.new_zeros(*losers.shape, like.shape[-1]).scatter(-1, losers[..., None], -1.0)
    return spec.scatter_add(-1, winners.expand_as(losers)[..., None], torch.ones_like(spec[..., :1]))


def transpose(linear: Callable[..., Tensor], rows: Tensor, shapes: Sequence[Sequence[int]]) -> Sequence[Tensor]:
    """Carry rows back through a fixed linear map, to each of its inputs of these shapes."""
    with torch.enable_grad():
        inputs = [rows.new_zeros(len(rows), *shape).requires_grad_() for shape in shapes]
        output = linear(*inputs)
    return torch.autograd.grad(output, inputs, rows.to(output.dtype), create_graph=rows.requires_grad)


def _at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
