"""Interval bound propagation (Gowal et al., 2018), by centre and radius."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from robustlit.certify.capture.graph import IMAGE, Conv, Graph, Linear, MaxPool, Op, Relu, Reshape, Scale
from robustlit.certify.engine import Interval
from robustlit.certify.native.kernels import box_relu
from robustlit.threat import Threat


class Box(NamedTuple):
    centre: Tensor
    radius: Tensor

    @classmethod
    def between(cls, lower: Tensor, upper: Tensor) -> "Box":
        return cls((upper + lower) / 2, ((upper - lower) / 2).clamp_min(0))

    @property
    def ends(self) -> Interval:
        return Interval(self.centre - self.radius, self.centre + self.radius)


Boxes = dict[int, Box]


def propagate(
    graph: Graph,
    images: Tensor,
    threat: Threat,
    *,
    tighten: Callable[[int, Boxes], Box] | None = None,
    relu: Callable[[Interval], Interval] | None = None,
) -> Boxes:
    """A box around every step's output. ``tighten`` may improve the box of each that a nonlinearity reads.

    ``relu`` takes the place of the ReLU's own interval.
    """
    boxes = {IMAGE: Box(*threat.centred_box(images))}
    # The steps whose output lies in an axis-aligned ellipsoid.
    balls = {IMAGE: Box(images, torch.full_like(images, threat.sphere))} if threat.sphere else {}
    loose = loose_steps(graph) if tighten else ()
    for number, (op, inputs, _) in list(graph.items())[1:]:
        sources = [boxes[source] for source in inputs]
        box = Box.between(*relu(sources[0].ends)) if relu and isinstance(op, Relu) else _through(op, sources)
        if (ball := balls.get(inputs[0])) and isinstance(op, Scale | Reshape):
            balls[number] = _through(op, [ball])
        elif ball and isinstance(op, Conv | Linear):
            squared = op.using(ball.radius.square(), op.weight.square())
            exact = Box(op(ball.centre), squared.clamp_min(torch.finfo(squared.dtype).tiny).sqrt())
            box = intersection(box, exact) if threat.clip else exact  # only clipping lets the box say more
        boxes[number] = box
        if tighten and number in loose:
            boxes[number] = tighten(number, boxes)
    return boxes


def intersection(one: Box, other: Box) -> Box:
    first, second = one.ends, other.ends
    return Box.between(torch.maximum(first.lower, second.lower), torch.minimum(first.upper, second.upper))


def loose_steps(graph: Graph) -> list[int]:
    """The steps that feed a nonlinearity, and whose boxes a backward bound can improve.

    Intervals are already exact for the first layer, and elementwise steps add no slack to what they are given.
    """
    plain, tight, loose = {IMAGE}, {IMAGE}, []
    for number, (op, inputs, _) in list(graph.items())[1:]:
        source = inputs[0]
        if isinstance(op, Relu | MaxPool):
            if source not in tight:
                loose.append(source)
            tight.update((source, number))
        elif isinstance(op, Scale | Reshape) and source in tight:
            tight.add(number)
            if source in plain:
                plain.add(number)
        elif isinstance(op, Conv | Linear) and source in plain:
            tight.add(number)
    return sorted(loose)


def _through(op: Op, boxes: list[Box]) -> Box:
    centres, radii = zip(*boxes, strict=True)
    match op:
        case Relu():
            return Box(*box_relu(*boxes[0]))
        case MaxPool():
            return Box.between(*map(op, boxes[0].ends))
        case Conv() | Linear():
            return Box(op(centres[0]), op.using(radii[0], op.weight.abs()))
        case Scale():
            return Box(op(centres[0]), radii[0] * op.weight.abs().to(radii[0].dtype))
    return Box(op(*centres), op(*radii))
