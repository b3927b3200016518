"""The elementwise work that dominates a training step, with gradients written out to make few passes over memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from robustlit.certify.native.fusion import fusable
from robustlit.threat.vectors import dot

_where_positive = torch.ops.aten.threshold_backward
_where_between = torch.ops.aten.hardtanh_backward


def _reusing(operator: Callable[..., Tensor], *arguments: Any, **buffer: Tensor) -> Tensor:
    """Write into the buffer, unless compiling: the compiler plans its own, and in torch 2.11 refuses channels-last."""
    return operator(*arguments) if torch.compiler.is_compiling() else operator(*arguments, **buffer)


class _BoxRelu(Function):
    """With h half the upper end, the new centre is max(h, centre) and the new radius min(h, radius)."""

    @staticmethod
    def forward(ctx: Any, centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        half = torch.lerp(centre, radius, 0.5).relu_()
        new_centre = torch.maximum(half, centre)
        new_radius = _reusing(torch.minimum, half, radius, out=half)
        ctx.save_for_backward(new_centre, new_radius)
        return new_centre, new_radius

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_centre: Tensor, by_radius: Tensor) -> tuple[Tensor, Tensor]:
        centre, radius = ctx.saved_tensors
        shared = torch.lerp(by_centre, by_radius, 0.5)
        shared = _reusing(_where_positive, shared, centre, 0, grad_input=shared)
        active = torch.sub(centre, radius).sign_()
        by_centre = _reusing(torch.lerp, shared, by_centre, active, out=torch.empty_like(centre))
        return by_centre, shared.lerp_(by_radius, active)


@fusable
def box_relu(centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    return _BoxRelu.apply(centre, radius.to(centre.dtype))


class _ThroughRelu(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, lower: Tensor, upper: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows, lower, upper, intercept)
        negative = rows.clamp(max=0)
        constant = dot(negative, intercept)
        return negative.mul_(upper - lower).addcmul_(rows, lower), constant

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_rows: Tensor, by_constant: Tensor) -> tuple[Tensor | None, ...]:
        rows, lower, upper, intercept = ctx.saved_tensors
        scratch = rows.clamp(max=0)
        by_intercept = _weighted_sum(by_constant, scratch)
        by_upper = scratch.mul_(by_rows).sum(dim=1, keepdim=True)
        by_lower = (rows.relu() * by_rows).sum_to_size(lower.shape) if ctx.needs_input_grad[1] else None
        scratch = _reusing(torch.mul, by_rows, upper - lower, out=scratch)
        scratch.addcmul_(_per_row(by_constant, rows), intercept[:, None])
        scratch = _reusing(_where_between, scratch, rows, -torch.inf, 0, grad_input=scratch)
        return scratch.addcmul_(by_rows, lower), by_lower, by_upper, by_intercept


@fusable
def through_relu(rows: Tensor, lower_slope: Tensor, upper_slope: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
    """Carry (G, S, ...) rows of a lower bound back through a ReLU, and give the (G, S) constants that they pick up.

    Positive coefficients take the lower line, and negative ones the upper.
    """
    return _ThroughRelu.apply(rows, lower_slope, upper_slope, intercept)


class _OnBox(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows, centre, radius)
        return dot(rows, centre), dot(rows.abs(), radius)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_middle: Tensor, by_reach: Tensor) -> tuple[Tensor | None, ...]:
        rows, centre, radius = ctx.saved_tensors
        by_rows = rows.sign().mul_(radius[:, None]).mul_(_per_row(by_reach, rows))
        return (
            by_rows.addcmul_(_per_row(by_middle, rows), centre[:, None]),
            _weighted_sum(by_middle, rows) if ctx.needs_input_grad[1] else None,
            _weighted_sum(by_reach, rows.abs()) if ctx.needs_input_grad[2] else None,
        )


def on_box(rows: Tensor, centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    """The (G, S) middles of (G, S, ...) linear functions on (G, ...) boxes, and how far they reach from there."""
    return _OnBox.apply(rows, centre, radius)


def _per_row(values: Tensor, rows: Tensor) -> Tensor:
    return values.to(rows.dtype).view(*values.shape, *[1] * (rows.dim() - 2))


def _weighted_sum(weights: Tensor, rows: Tensor) -> Tensor:
    """(G, ...) sums of (G, S, ...) rows under (G, S) weights."""
    if rows.shape[1] == 1:
        return (rows * _per_row(weights, rows))[:, 0]
    return torch.bmm(weights[:, None].to(rows.dtype), rows.flatten(2)).view(len(rows), *rows.shape[2:])
