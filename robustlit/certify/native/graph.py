"""A recorded network: a list of steps, each one of a few operations."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Pair = tuple[int, int]


@dataclass
class Conv:
    weight: Tensor
    bias: Tensor | None
    stride: Pair
    padding: Pair
    dilation: Pair = (1, 1)
    groups: int = 1

    def __call__(self, x: Tensor) -> Tensor:
        return self.using(x, self.weight, self.bias)

    def using(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.conv2d(self.laid_out(x), weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def laid_out(self, x: Tensor) -> Tensor:
        return x if self.takes_channels_last else x.clone(memory_format=torch.contiguous_format)

    @cached_property
    def takes_channels_last(self) -> bool:
        """oneDNN corrupts memory in the weight gradient of a strided 1x1 kernel on fewer channels than a register's."""
        return self.span != (1, 1) or self.stride == (1, 1) or self.weight.shape[1] >= 16

    @cached_property
    def matrices(self) -> dict[Pair, Tensor]:
        """Its transpose as a matrix, for each size of window that has needed one."""
        return {}

    @cached_property
    def span(self) -> Pair:
        """The height and width that one output sees."""
        height, width = self.weight.shape[2:]
        return self.dilation[0] * (height - 1) + 1, self.dilation[1] * (width - 1) + 1


@dataclass
class Linear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.using(x, self.weight, self.bias)

    def using(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)


@dataclass
class Scale:
    """Elementwise ``x * weight + bias``. Both have as many dimensions as ``x``; only dropout's differ by image."""

    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias.to(x.dtype), x, self.weight.to(x.dtype))


@dataclass
class Reshape:
    shape: tuple[int, ...]

    def __call__(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)


@dataclass
class Mix:
    """A fixed linear map with no negative coefficient, such as a mean, a padding or a concatenation."""

    function: Callable[..., Tensor]

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class Sum:
    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right


class Relu:
    def __call__(self, x: Tensor) -> Tensor:
        return x.relu()


@dataclass
class MaxPool:
    function: Callable[[Tensor], Tensor]
    members: Tensor
    """(outputs of a channel, window size): positions in the flattened channel, or one past its end for padding."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)


Op = Conv | Linear | Scale | Reshape | Mix | Sum | Relu | MaxPool


class Step(NamedTuple):
    op: Op
    inputs: tuple[int, ...]
    shape: tuple[int, ...]
    """Of its output, for one image."""


Graph = dict[int, Step]
"""Steps by number, in the order that they ran. The first stands for the image and the last gives the logits."""
IMAGE = 0


def output_of(graph: Graph) -> int:
    return next(reversed(graph))


def ancestry(graph: Graph, node: int) -> Graph:
    """The steps that ``node`` depends on, itself included."""
    needed = {node}
    for number in reversed(graph):
        if number in needed:
            needed.update(graph[number].inputs)
    return {number: step for number, step in graph.items() if number in needed}


def fold_scales(graph: Graph) -> Graph:
    """Merge batch norm into the layer before it, and runs of scales into one. Bounds stay the same, and cost less."""
    readers = Counter(source for step in graph.values() for source in step.inputs)
    folded: Graph = {}
    for number, step in graph.items():
        if isinstance(step.op, Scale) and readers[source := step.inputs[0]] == 1:
            before = folded[source]
            if (merged := _merged(before, step.op)) is not None:
                del folded[source]
                step = before._replace(op=merged)
        folded[number] = step
    return folded


def _merged(before: Step, scale: Scale) -> Op | None:
    op = before.op
    if isinstance(op, Scale):
        return Scale(op.weight * scale.weight, op.bias * scale.weight + scale.bias)
    per_channel = all(part.numel() == part.shape[1] for part in (scale.weight, scale.bias))
    if not (isinstance(op, Conv | Linear) and per_channel):
        return None
    if isinstance(op, Linear) and op.weight.numel() > 2**20:  # rewriting the weights would cost more than it saves
        return None
    factor, shift = (part.flatten().expand(before.shape[0]) for part in (scale.weight, scale.bias))
    weight = op.weight * factor.view(-1, *[1] * (op.weight.dim() - 1))
    return replace(op, weight=weight, bias=shift if op.bias is None else op.bias * factor + shift)


def neurons(graph: Graph) -> int:
    return sum(prod(step.shape) for step in graph.values())


def multiplications(step: Step) -> int:
    """For one image, or for one dense row of a backward bound."""
    return prod(step.shape) * (step.op.weight[0].numel() if isinstance(step.op, Conv | Linear) else 1)
