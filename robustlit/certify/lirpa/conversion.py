"""From the captured graph to auto_LiRPA's, whose weights are then pointed at those of each new capture."""

import json
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional as F

from robustlit.certify.capture import UnsupportedNetwork
from robustlit.certify.capture.graph import (
    Conv,
    Graph,
    Linear,
    MaxPool,
    Mix,
    Reshape,
    Scale,
    Step,
    constants,
    run,
    with_constants,
)
from robustlit.certify.engine import transpose
from robustlit.certify.lirpa_bridge import bounded_module, kind, library, repair
from robustlit.torch_private import put_parameter


def convert(graph: Graph, images: Tensor) -> Any:
    """A ``BoundedModule`` for all graphs of this one's structure. ``link`` it before each use."""
    bounded = bounded_module(
        _Replay(graph, images.dtype),
        images,
        custom_ops={"robustlit::Fixed": _fixed_node()},
        conv_mode="matrix",  # `patches` fails on residual networks with pooling
        crown_batch_size=512,  # keeps memory in check
        minimum_sparsity=1,
        sparse_features_alpha=False,
    )
    bounded.eval()
    put_parameter(bounded, "precision", nn.Parameter(images.new_empty(0)))  # it goes by its first parameter
    repair(bounded)
    return bounded


def link(bounded: Any, graph: Graph) -> None:
    steps = list(_with_biases(graph).values())
    for node in bounded.children():
        if kind(node) == "Params":
            place, name = node.ori_name.removeprefix("weights.").split("_")
            put_parameter(node, "param", constants(steps[int(place)].op)[name])
        elif kind(node) == "Fixed":
            node.op = steps[node.attr["place"]].op


def _with_biases(graph: Graph) -> Graph:
    """A linear layer without one would be exported as a product of matrices, which takes no margin into its weights."""
    return {
        number: step._replace(op=Linear(op.weight, op.weight.new_zeros(len(op.weight))))
        if isinstance(op := step.op, Linear) and op.bias is None
        else step
        for number, step in graph.items()
    }


class _Replay(nn.Module):
    """The graph, in the few forms that auto_LiRPA is known to read rightly. It writes nothing in place."""

    def __init__(self, graph: Graph, dtype: torch.dtype) -> None:
        super().__init__()
        self.weights, places = nn.ParameterDict(), {number: place for place, number in enumerate(graph)}

        def keep(number: int, name: str, tensor: Tensor) -> Tensor:
            if isinstance(graph[number].op, Scale):  # it is given to its node by `link`
                return torch.empty(0)
            return self.weights.setdefault(f"{places[number]}_{name}", tensor.detach().to(dtype).clone())

        steps = with_constants(_with_biases(graph), keep).items()
        self.graph: Any = {
            number: step._replace(op=partial(_exportable, step, places[number]))  # type: ignore[arg-type]
            for number, step in steps
        }

    def forward(self, images: Tensor) -> Tensor:
        return run(self.graph, images)


def _exportable(step: Step, place: int, *inputs: Tensor) -> Tensor:
    op = step.op
    match op:
        case Conv():
            return F.conv2d(inputs[0], op.weight, op.bias, op.stride, op.padding, op.dilation, op.groups)
        case Reshape():
            return inputs[0].reshape(-1, *step.shape)
        case MaxPool():
            if op.tile is None:
                raise UnsupportedNetwork("auto_LiRPA bounds max pooling only where unpadded windows lie side by side")
            return F.max_pool2d(inputs[0], op.tile)
        case Mix() | Scale():
            return _Fixed.apply(json.dumps(step.shape), place, *inputs)
    return op(*inputs)


class _Fixed(Function):
    """Exports a scale or a fixed linear map as one node of our own. auto_LiRPA's rules for them have many gaps."""

    @staticmethod
    def forward(ctx: Any, shape: str, place: int, *inputs: Tensor) -> Tensor:
        return inputs[0].new_zeros(len(inputs[0]), *json.loads(shape))

    @staticmethod
    def symbolic(onnx: Any, shape: str, place: int, *inputs: Any) -> Any:
        node = onnx.op("robustlit::Fixed", *inputs, place_i=place, shape_s=shape)
        return node.setType(inputs[0].type().with_sizes([2, *json.loads(shape)]))


@cache
def _fixed_node() -> type:
    class BoundFixed(library().bound_ops.Bound):  # type: ignore[misc]
        op: Scale | Mix | None = None

        def forward(self, *inputs: Tensor) -> Tensor:
            if self.op is None:  # not linked yet, and only the shape counts
                return inputs[0].new_zeros(len(inputs[0]), *json.loads(self.attr["shape"]))
            return self.op(*inputs)

        def interval_propagate(self, *inputs: Any) -> tuple[Tensor, Tensor]:
            one, other = (self.forward(*ends) for ends in zip(*inputs, strict=True))
            return (one, other) if isinstance(self.op, Mix) else (torch.minimum(one, other), torch.maximum(one, other))

        def bound_backward(self, lower: Tensor | None, upper: Tensor | None, *sources: Any, **_: Any) -> Any:
            (below, low), (above, high) = (self._carry(rows, sources) for rows in (lower, upper))
            return list(zip(below, above, strict=True)), low, high

        def _carry(self, rows: Tensor | None, sources: Any) -> tuple[list[Any], Any]:
            if rows is None or self.op is None:
                return [None] * len(sources), 0
            if isinstance(self.op, Scale):
                return [rows * self.op.weight], (rows * self.op.bias).reshape(*rows.shape[:2], -1).sum(dim=2)
            parts = transpose(self.op, rows.flatten(0, 1), [source.output_shape[1:] for source in sources])
            return [part.unflatten(0, rows.shape[:2]) for part in parts], 0

    return BoundFixed
