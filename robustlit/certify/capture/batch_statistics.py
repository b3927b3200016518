"""Batch norm in training, as an affine map whose factor and shift carry the batch's gradients."""

from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable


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
