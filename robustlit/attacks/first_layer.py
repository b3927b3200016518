"""A quicker gradient through a network's first convolution on a CPU.

oneDNN pads an image's one or three channels to a whole vector of them, which makes that layer the dearest of the
backward pass in a small network. A matrix product and a fold give the same gradient in a fraction of the time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MOST_CHANNELS = 3
_VALUES_AT_ONCE = 2**20
"""The product is as many times larger than its images as the kernel has taps, so it is made in parts."""


class QuickFirstLayer(TorchFunctionMode):
    """While active, convolutions of images keep their values and input gradients, and give their weights none."""

    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.conv2d or kwargs or len(args) != 7 or not _suits(*args):
            return func(*args, **(kwargs or {}))
        self.used = True
        return _Convolution.apply(*args[:6])


def _suits(images: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> bool:
    *lengths, groups = geometry
    return (
        images.is_cpu
        and images.requires_grad
        and images.ndim == 4
        and images.shape[1] <= _MOST_CHANNELS
        and groups == 1
        and all(isinstance(pair, tuple) and len(pair) == 2 for pair in lengths)
        # A computed weight may depend on the image.
        and all(tensor is None or tensor.is_leaf for tensor in (weight, bias))
        and not torch.is_autocast_enabled("cpu")
    )


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        ctx.weight, ctx.size, ctx.geometry = weight.detach(), images.shape[2:], geometry
        return torch.conv2d(images, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        stride, padding, dilation = ctx.geometry
        taps, outputs = ctx.weight.flatten(1).T, gradients[0].flatten(2)
        parts = [
            F.fold(taps.expand(len(part), -1, -1).bmm(part), ctx.size, ctx.weight.shape[2:], dilation, padding, stride)
            for part in outputs.split(max(1, _VALUES_AT_ONCE // (len(taps) * outputs.shape[2])))
        ]
        return torch.cat(parts), *[None] * 5
