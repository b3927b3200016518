"""A recorded network: a list of steps, each one of a few operations."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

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
        narrow = self.span == (1, 1) and self.stride != (1, 1) and self.weight.shape[1] < 16
        return not (narrow or may_see_only_padding(self.stride, self.padding, self.dilation))

    @cached_property
    def matrices(self) -> dict[Pair, Tensor]:
        """Its transpose as a matrix, for each size of window that has needed one."""
        return {}

    @cached_property
    def span(self) -> Pair:
        """The height and width that one output sees."""
        height, width = self.weight.shape[2:]
        return self.dilation[0] * (height - 1) + 1, self.dilation[1] * (width - 1) + 1


def may_see_only_padding(stride: Sequence[int], padding: Sequence[int | str], dilation: Sequence[int]) -> bool:
    """Channels-last, oneDNN crashes on a dilated convolution that strides over every column of a narrow map."""
    return max(stride) > 1 and max(dilation) > 1 and any(padding)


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
    recipe: str
    """Tells one function from another."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


@dataclass
class Sum:
    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right


@dataclass
class Relu:
    def __call__(self, x: Tensor) -> Tensor:
        return x.relu()


@dataclass
class MaxPool:
    function: Callable[[Tensor], Tensor]
    recipe: str
    tile: Pair | None
    """The size of its windows, if they lie side by side without padding."""
    members: Tensor
    """(outputs of a channel, window size): positions in the flattened channel, or one past its end for padding."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)


@dataclass
class Foreign:
    """What only auto_LiRPA bounds, such as tanh or a product. ``function`` takes the weight, if any, last."""

    function: Callable[..., Tensor]
    recipe: str
    name: str
    layer: str
    weight: Tensor | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs) if self.weight is None else self.function(*inputs, self.weight)


Op = Conv | Linear | Scale | Reshape | Mix | Sum | Relu | MaxPool | Foreign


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


def run(graph: Graph, images: Tensor) -> Tensor:
    """The network's logits, but for a final ``log_softmax``, which moves them all alike."""
    values = {IMAGE: images}
    last_reader = {source: number for number, step in graph.items() for source in step.inputs}
    for number, (op, inputs, _) in list(graph.items())[1:]:
        values[number] = op(*(values[source] for source in inputs))
        values = {source: value for source, value in values.items() if last_reader.get(source) != number}
    return values[output_of(graph)]


def constants(op: Op) -> dict[str, Tensor]:
    return {name: tensor for name in ("weight", "bias") if (tensor := getattr(op, name, None)) is not None}


def with_constants(graph: Graph, change: Callable[[int, str, Tensor], Tensor]) -> Graph:
    """The same steps, with each weight and bias changed according to its step's number and its name."""
    changed: Graph = {}
    for number, step in graph.items():
        tensors: dict[str, Any] = {name: change(number, name, old) for name, old in constants(step.op).items()}
        changed[number] = step._replace(op=replace(step.op, **tensors))
    return changed


def structure(graph: Graph) -> tuple[object, ...]:
    """All that tells two graphs apart, but for the values of their constants."""
    places = {number: place for place, number in enumerate(graph)}
    return tuple(
        (type(op), tuple(places[source] for source in inputs), shape, *_settings(op))
        for op, inputs, shape in graph.values()
    )


def _settings(op: Op) -> list[object]:
    values = [getattr(op, field.name) for field in fields(op) if field.name not in ("function", "name", "layer")]
    return [value.shape[1:] if isinstance(value, Tensor) else value for value in values]


def same_graph(one: Graph, other: Graph) -> bool:
    """Constants may differ in their last digit, as a mode may compute them with another kernel."""
    ours, theirs = ([x for step in graph.values() for x in constants(step.op).values()] for graph in (one, other))
    return structure(one) == structure(other) and all(
        a.shape == b.shape and (torch.equal(a, b) or torch.allclose(a, b.to(a), rtol=3e-7, atol=0, equal_nan=True))
        for a, b in zip(ours, theirs, strict=True)
    )


def is_relu_network(graph: Graph) -> bool:
    return not any(isinstance(step.op, MaxPool | Foreign) for step in graph.values())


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
    per_channel = all(len(part) == 1 and part.shape[2:].numel() == 1 for part in (scale.weight, scale.bias))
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


def flat_positions(rows: Tensor, columns: Tensor, size: Sequence[int]) -> Tensor:
    """Positions in a flattened map of this height and width, or one past its end for those outside it."""
    height, width = size
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return torch.where(inside, rows * width + columns, height * width)
