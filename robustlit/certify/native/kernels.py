"""The elementwise work that dominates a training step, with gradients written out to make few passes over memory."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from robustlit.certify.ball import dot

_where_positive = torch.ops.aten.threshold_backward


class _BatchStatistics(Function):
    """Gives gradients to the mean and inverse deviation that batch norm has already computed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, mean, inverse)
        return mean.clone(), inverse.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_mean: Tensor, by_inverse: Tensor) -> tuple[Tensor, None, None]:
        x, mean, inverse = ctx.saved_tensors
        count = x.numel() // len(mean)
        factor = -by_inverse * inverse**3 / count
        shift = by_mean / count - mean * factor
        per_channel = (-1, *[1] * (x.dim() - 2))
        return (x * factor.view(per_channel).to(x.dtype)).add_(shift.view(per_channel).to(x.dtype)), None, None


def batch_norm_affine(x: Tensor, mean: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    """The factor and shift that standardise each channel of the batch ``x``."""
    mean, inverse = _BatchStatistics.apply(x, mean.detach(), inverse.detach())
    return inverse, -mean * inverse


class _BoxRelu(Function):
    """With h half the upper end, the new centre is max(h, centre) and the new radius min(h, radius)."""

    @staticmethod
    def forward(ctx: Any, centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        half = torch.lerp(centre, radius, 0.5).relu_()
        new_centre = torch.maximum(half, centre)
        new_radius = torch.minimum(half, radius, out=half)
        ctx.save_for_backward(new_centre, new_radius)
        return new_centre, new_radius

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_centre: Tensor, by_radius: Tensor) -> tuple[Tensor, Tensor]:
        centre, radius = ctx.saved_tensors
        shared = torch.lerp(by_centre, by_radius, 0.5)
        _where_positive.grad_input(shared, centre, 0, grad_input=shared)
        active = torch.sub(centre, radius).sign_()
        return torch.lerp(shared, by_centre, active, out=torch.empty_like(centre)), shared.lerp_(by_radius, active)


def box_relu(centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    return _BoxRelu.apply(centre, radius.to(centre.dtype))


def through_relu(rows: Tensor, lower_slope: Tensor, extra_slope: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
    """Carry (G, S, ...) rows of a lower bound back through a ReLU, and give the (G, S) constants that they pick up.

    Positive coefficients take the lower line, and negative ones the upper, whose slope is greater by ``extra_slope``.
    """
    negative = rows.clamp(max=0)
    return (rows * lower_slope).addcmul_(negative, extra_slope), dot(negative, intercept)
