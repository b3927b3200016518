"""How far floating point may move the network's logits."""

import torch
from torch import Tensor

from robustlit.certify.capture.graph import IMAGE, Conv, Graph, Linear, Mix, Relu, Scale, Sum, output_of

_DEVIATIONS = 4


def replay(graph: Graph, images: Tensor) -> tuple[Tensor, Tensor]:
    """The graph's logits, and a generous estimate of their rounding error.

    Each operation adds an independent error in proportion to the terms that it sums, before they cancel, and later
    layers scale it. A worst-case bound would grow exponentially with depth, and leave nothing certified.
    """
    values, variances = {IMAGE: images}, {IMAGE: images.square()}  # in units of the squared machine epsilon
    last_reader = {source: number for number, step in graph.items() for source in step.inputs}
    for number, (op, inputs, _) in list(graph.items())[1:]:
        xs, errors = [values[source] for source in inputs], [variances[source] for source in inputs]
        x, error, value = xs[0], errors[0], op(*xs)
        match op:
            case Conv() | Linear():
                terms = torch.addcmul(error, x, x, value=op.weight[0].numel() / 16 + 1)
                bias = None if op.bias is None else op.bias.square() * (op.weight[0].numel() / 16 + 1)
                error = op.using(terms, op.weight.square(), bias).addcmul_(value, value, value=4)
            case Scale():
                error = torch.addcmul(op.bias.square(), torch.addcmul(error, x, x), op.weight.square())
            case Relu():
                # An inactive neuron keeps part of its error, since it may wake elsewhere in the ball.
                error = error * value.sign().clamp_min_(1 / 16)
            case Sum() | Mix():
                error = op(*(torch.addcmul(part, x, x) for part, x in zip(errors, xs, strict=True)))
            case _:
                error = op(error)
        values[number], variances[number] = value, error
        for source in set(inputs):
            if last_reader[source] == number:
                del values[source], variances[source]
    output = output_of(graph)
    return values[output], _DEVIATIONS * torch.finfo(images.dtype).eps * variances[output].sqrt()
