"""Backward bounds of margins, and of the hidden neurons whose sign intervals leave open."""

from functools import partial
from math import prod

import torch
from torch import Tensor

from robustlit.certify.capture.graph import (
    IMAGE,
    Conv,
    Graph,
    Linear,
    MaxPool,
    Relu,
    Reshape,
    Scale,
    is_relu_network,
    output_of,
)
from robustlit.certify.engine import Interval, margin_spec
from robustlit.certify.native.backward import Backward, Relaxation, Slopes
from robustlit.certify.native.intervals import Box, Boxes, intersection, loose_steps, propagate
from robustlit.certify.native.pruning import without_dead_channels
from robustlit.certify.native.transposition import transpose_conv
from robustlit.certify.native.windows import Groups, Rows, Window, footprint
from robustlit.certify.published import relaxed_range
from robustlit.threat import Threat

CPU_VALUES, GPU_VALUES = 2**20, 2**25
"""Values in one tensor of rows. A CPU is fastest while they stay in its cache, and a GPU with many more."""


def rows_at_once(widest: int, device: torch.device) -> int:
    return max(1, (CPU_VALUES if device.type == "cpu" else GPU_VALUES) // widest)


def relax(
    graph: Graph, images: Tensor, threat: Threat, *, parallel: bool, budget: float | None = None, both: bool = False
) -> Relaxation:
    """Bound each layer in turn by a backward pass through the relaxation of those before it.

    ``budget`` caps the multiplications spent on an image; they go to the neurons whose relaxation loses most.
    ``both`` keeps the interval bound where that is the tighter, which the published methods do not. They bound every
    neuron backward, so intervals may settle a sign for them only when taken through the relaxed ReLUs.
    """
    relu = partial(relaxed_range, parallel=parallel) if not both and is_relu_network(graph) else None
    whole = graph  # the budget goes by this one, so that it does not depend on the batch
    with torch.no_grad():
        intervals = propagate(whole, images, threat, relu=relu and partial(relu, or_within=True))
    graph = without_dead_channels(whole, intervals)
    relaxation = Relaxation(graph, {}, images, threat, parallel=parallel)
    layers = len(loose_steps(graph))

    def tighten(node: int, boxes: Boxes) -> Box:
        relaxation.boxes = boxes
        most = None if budget is None else int(budget / layers / footprint(whole, node).multiplications)
        chosen = open_neurons(graph, node, boxes[node], most=most)
        if not len(chosen):
            return boxes[node]
        size = rows_at_once(2 * footprint(graph, node).widest, images.device)
        parts = [bound_neurons(relaxation, node, part) for part in chosen.split(size)]
        box = replaced(boxes[node], chosen, Interval(*map(torch.cat, zip(*parts, strict=True))))
        return intersection(box, boxes[node]) if both else box

    relaxation.boxes = propagate(graph, images, threat, tighten=tighten, relu=relu)
    return relaxation


def open_neurons(graph: Graph, node: int, box: Box, *, most: int | None) -> Tensor:
    """Flat indices into the batch of the neurons worth a backward bound, and at most ``most`` of each image.

    A ReLU whose input keeps one sign is linear, so no tighter bound on it would change anything.
    """
    centre, radius = (part.detach().flatten(1) for part in box)
    pooled = any(isinstance(step.op, MaxPool) and step.inputs == (node,) for step in graph.values())
    loss = radius if pooled else radius - centre.abs()
    chosen = loss > 0
    if most is not None and most < loss.shape[1]:
        chosen &= loss > loss.topk(most + 1, dim=1, sorted=False).values.amin(dim=1, keepdim=True)
    return chosen.flatten().nonzero()[:, 0]


def replaced(box: Box, chosen: Tensor, ends: Interval) -> Box:
    parts = zip(box, Box.between(*ends), strict=True)
    return Box(*(old.flatten().index_copy(0, chosen, new.to(old.dtype)).view(old.shape) for old, new in parts))


def bound_neurons(relaxation: Relaxation, node: int, chosen: Tensor, *, slopes: Slopes | None = None) -> Interval:
    graph, like = relaxation.graph, relaxation.images
    op, inputs, shape = graph[node]
    images, neurons = chosen // prod(shape), chosen % prod(shape)
    one_row = relaxation.parallel and not any(isinstance(step.op, MaxPool) for step in graph.values())

    def signed(rows: Tensor) -> Tensor:
        """Unless the lines are parallel, the upper end takes a row of its own."""
        return rows if one_row else torch.cat([rows, -rows], dim=1)

    if len(shape) == 3:
        area = prod(shape[1:])
        groups, units = Groups(images, neurons % area, shape[1:]), neurons // area
        every = Rows(torch.eye(shape[0]).to(like).view(-1, 1, 1, 1, shape[0]), Window())
        if isinstance(op, Conv):
            every = transpose_conv(op, every, graph[inputs[0]].shape)
        rows = every._replace(values=signed(every.values).index_select(0, units))
    else:
        groups, units = Groups(images), neurons
        if isinstance(op, Linear):
            rows = Rows(signed(op.weight.index_select(0, units)[:, None]))
        else:
            one_hot = like.new_zeros(len(units), prod(shape)).scatter(1, units[:, None], 1.0)
            rows = Rows(signed(one_hot.view(-1, 1, *shape)))
    bias: Tensor | float = 0.0
    if isinstance(op, Conv | Linear):  # its rows are its weights, so the pass starts one step earlier
        node, bias = inputs[0], 0.0 if op.bias is None else op.bias[units]

    lower, upper = Backward(relaxation, groups, slopes=slopes).bound(node, rows)
    return Interval(lower[:, 0] + bias, upper[:, 0] + bias if one_row else bias - lower[:, 1])


def bound_margins(
    relaxation: Relaxation,
    images: Tensor | None,
    winners: Tensor,
    losers: Tensor,
    *,
    ibp: bool,
    slopes: Slopes | None = None,
) -> Interval:
    """Bounds of ``z[winners] - z[losers]``, for (G, 1) winners and (G, S) losers. The upper end needs ``ibp``."""
    graph = relaxation.graph
    node = output_of(graph)
    op, inputs, _ = graph[node]
    backward = Backward(relaxation, Groups(images), slopes=slopes)
    if isinstance(op, Linear):  # subtracting weights spares a product with K x K rows
        node, rows = inputs[0], op.weight[winners] - op.weight[losers]
        if op.bias is not None:
            backward.constant = op.bias[winners] - op.bias[losers]
    else:
        rows = margin_spec(winners, losers, relaxation.boxes[node].centre)
    return backward.bound(node, Rows(rows), stop=ibp_stop(graph) if ibp else IMAGE, exact=True)


def ibp_stop(graph: Graph) -> int:
    """IBP folds the margin into the last linear layer, and into all of them if the network is linear."""
    if not any(isinstance(step.op, Relu | MaxPool) for step in graph.values()):
        return IMAGE
    node = output_of(graph)
    while isinstance(graph[node].op, Scale | Reshape):
        node = graph[node].inputs[0]
    return graph[node].inputs[0] if isinstance(graph[node].op, Linear | Conv) else node
