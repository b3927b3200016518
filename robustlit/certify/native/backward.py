"""Carry linear functions of one step back to the image, and bound them there (CROWN; Zhang et al., 2018)."""

from collections.abc import Callable, Sequence
from math import prod

import torch
from torch import Tensor

from robustlit.certify.capture.graph import IMAGE, Conv, Graph, Linear, MaxPool, Mix, Relu, Reshape, Scale, Step
from robustlit.certify.engine import Interval, transpose
from robustlit.certify.native.intervals import Boxes
from robustlit.certify.native.kernels import on_box, through_relu
from robustlit.certify.native.relaxations import PoolLines, ReluLines, pool_lines, relu_lines
from robustlit.certify.native.transposition import transpose_conv
from robustlit.certify.native.windows import Groups, Rows, channels_first, channels_last, keeps_windows
from robustlit.threat import Threat
from robustlit.threat.vectors import dot

Slopes = Callable[[int, Tensor, Tensor, Sequence[int]], Tensor]
"""From a ReLU's number, its usual lower slopes, its intercepts and the shape of the rows, to the slopes to use."""


class Relaxation:
    """A graph with each nonlinearity replaced by lines, over one batch of balls."""

    def __init__(self, graph: Graph, boxes: Boxes, images: Tensor, threat: Threat, *, parallel: bool = False) -> None:
        self.graph, self.boxes, self.images, self.threat, self.parallel = graph, boxes, images, threat, parallel
        self._relus: dict[int, ReluLines] = {}
        self._pools: dict[int, PoolLines] = {}

    def relu(self, number: int) -> ReluLines:
        if number not in self._relus:
            self._relus[number] = relu_lines(self.boxes[self.graph[number].inputs[0]], parallel=self.parallel)
        return self._relus[number]

    def pool(self, number: int, op: MaxPool) -> PoolLines:
        if number not in self._pools:
            self._pools[number] = pool_lines(op, self.boxes[self.graph[number].inputs[0]])
        return self._pools[number]


class Backward:
    """One pass, for G groups of S functions each.

    The lower end of its result always holds. The upper end holds if it met no nonlinearity, or only parallel lines.
    """

    def __init__(self, relaxation: Relaxation, groups: Groups, *, slopes: Slopes | None = None) -> None:
        self.relaxation, self.groups, self.slopes = relaxation, groups, slopes
        self.graph = relaxation.graph
        self.constant: Tensor | float = 0.0
        self.slack: Tensor | float = 0.0

    def bound(self, node: int, rows: Rows, *, stop: int = IMAGE, exact: bool = False) -> Interval:
        """(G, S) bounds of functions of ``node``, taken on the box of ``stop``, through which all paths must lead.

        ``exact`` takes more time to find the least value on a region that is not a box.
        """
        pending = {node: rows}
        for number, step in reversed(self.graph.items()):
            if number == stop:
                break
            if number not in pending:
                continue
            for source, part in zip(step.inputs, self._through(number, step, pending.pop(number)), strict=True):
                shape = self.graph[source].shape
                pending[source] = self.groups.add(pending[source], part, shape) if source in pending else part
        lower, upper = self._on_region(pending[stop], exact) if stop == IMAGE else self._on_box(pending[stop], stop)
        return Interval(self.constant - self.slack + lower, self.constant + self.slack + upper)

    def _through(self, number: int, step: Step, rows: Rows) -> list[Rows]:
        if rows.window and not (keeps_windows(step) and rows.window.saves_on(step.shape)):
            rows = self.groups.whole(rows, step.shape)
        op, shapes = step.op, [self.graph[source].shape for source in step.inputs]
        match op:
            case Conv():
                values = self.groups.inside(rows, step.shape)
                if op.bias is not None:
                    self._gain(values.flatten(2, 3).sum(dim=2) @ op.bias.to(values.dtype))
                return [transpose_conv(op, rows._replace(values=values), shapes[0])]
            case Linear():
                if op.bias is not None:
                    self._gain(rows.values @ op.bias)
                return [Rows(rows.values @ op.weight)]
            case Scale():
                weight, bias = (self._take(_spread(part, step.shape), rows) for part in (op.weight, op.bias))
                self._gain(dot(rows.values, bias))
                return [Rows(rows.values * weight[:, None], rows.window)]
            case Relu():
                return [Rows(self._through_relu(number, rows), rows.window)]
            case MaxPool():
                return [Rows(self._through_pool(self.relaxation.pool(number, op), rows.values, shapes[0]))]
            case Reshape() | Mix():
                flat = channels_first(rows.values.flatten(0, 1))
                parts = transpose(op, flat, shapes) if isinstance(op, Mix) else [flat.reshape(-1, *shapes[0])]
                return [Rows(channels_last(part).contiguous().unflatten(0, rows.values.shape[:2])) for part in parts]
        return [rows, rows]

    def _through_relu(self, number: int, rows: Rows) -> Tensor:
        lines, values = self.relaxation.relu(number), rows.values
        upper, intercept = self._take(lines.upper_slope, rows)[:, None], self._take(lines.intercept, rows)
        if self.relaxation.parallel:
            middle, reach = on_box(values, intercept, intercept)
            self._gain(middle / 2)
            self.slack = self.slack + reach / 2
            return values * upper
        lower = self._take(lines.lower_slope, rows)[:, None]
        if self.slopes:
            lower = self.slopes(number, lower, intercept[:, None], values.shape)
        values, constant = through_relu(values, lower, upper, intercept)
        self._gain(constant)
        return values

    def _through_pool(self, lines: PoolLines, values: Tensor, shape: Sequence[int]) -> Tensor:
        below, above, slope, intercept = (self.groups.take(part.mT, None) for part in lines)
        values = values.flatten(2, 3)
        negative = values.clamp(max=0)
        self._gain(dot(negative, intercept))
        spread = values.new_zeros(*values.shape[:2], prod(shape[1:]), shape[0])
        spread.scatter_add_(2, below[:, None].expand_as(values), values - negative)
        spread.scatter_add_(2, above[:, None].expand_as(values), negative * slope[:, None].to(values.dtype))
        return spread.unflatten(2, shape[1:])

    def _on_box(self, rows: Rows, node: int) -> Interval:
        centre, radius = (self._take(channels_last(part), rows) for part in self.relaxation.boxes[node])
        middle, reach = on_box(rows.values, centre, radius)
        return Interval(middle - reach, middle + reach)

    def _on_region(self, rows: Rows, exact: bool) -> Interval:
        threat = self.relaxation.threat
        if not threat.sphere:
            return self._on_box(rows, IMAGE)
        values = self.groups.inside(rows, self.graph[IMAGE].shape)
        images = self._take(channels_last(self.relaxation.images), rows)
        return Interval(*threat.extremes(values, images, lambda: self._on_box(rows, IMAGE), exact=exact))

    def _take(self, values: Tensor, rows: Rows) -> Tensor:
        return self.groups.take(values, rows.window).to(rows.values.dtype)

    def _gain(self, constant: Tensor) -> None:
        self.constant = self.constant + constant.to(torch.promote_types(constant.dtype, torch.float32))


def _spread(constant: Tensor, shape: Sequence[int]) -> Tensor:
    return channels_last(constant.expand(len(constant), *shape))
