"""Where the rows of a backward bound are nonzero.

A neuron of a convolution sees only a window of each earlier layer, so its row is stored for that window alone. Rows and
everything that they meet are laid out channels-last.
"""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from robustlit.certify.capture.graph import (
    Conv,
    Graph,
    Pair,
    Relu,
    Scale,
    Step,
    Sum,
    ancestry,
    flat_positions,
    multiplications,
)


class Window(NamedTuple):
    """For the neuron at ``(y, x)``, it starts at ``(y, x) * stride + offset``, which may lie outside the map."""

    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    offset: Pair = (0, 0)

    def before(self, conv: Conv) -> "Window":
        axes = [
            ((size - 1) * step + span, stride * step, offset * step - padding)
            for size, stride, offset, step, span, padding in zip(
                *self, conv.stride, conv.span, conv.padding, strict=True
            )
        ]
        return Window(*zip(*axes, strict=True))

    def union(self, other: "Window | None") -> "Window | None":
        if other is None or other.stride != self.stride:
            return None
        top, left = (min(self.offset[axis], other.offset[axis]) for axis in (0, 1))
        bottom, right = (max(part.offset[axis] + part.size[axis] for part in (self, other)) for axis in (0, 1))
        return Window((bottom - top, right - left), self.stride, (top, left))

    def saves_on(self, shape: Sequence[int]) -> bool:
        return prod(self.size) < prod(shape[1:])


def keeps_windows(step: Step) -> bool:
    return len(step.shape) == 3 and isinstance(step.op, Conv | Scale | Relu | Sum)


class Rows(NamedTuple):
    values: Tensor
    """(G, S, height, width, C) for a feature map, and else (G, S, *shape): S linear functions for each of G groups."""
    window: Window | None = None
    """None where the rows cover the whole layer."""
    spills: bool = False
    """Whether there may be nonzero values outside the map, which stand for padding and must not count."""


class _Sites(NamedTuple):
    """The different places of the groups' neurons. All channels at one place see the same window."""

    span: slice
    """Of the batch; ``images`` count from its start."""
    images: Tensor
    positions: Tensor
    of_group: Tensor


class Groups:
    """The image that each group of rows belongs to, in order, and for rows with windows, its neuron's position."""

    def __init__(self, images: Tensor | None, positions: Tensor | None = None, grid: Sequence[int] = ()) -> None:
        self.images, self.positions, self.grid = images, positions, grid
        self._places: dict[tuple[Window, tuple[int, ...]], Tensor] = {}

    def take(self, values: Tensor, window: Window | None) -> Tensor:
        """What each group meets of channels-last (N or 1, ...) values: 0 outside the map."""
        if window is None:
            return values if self.images is None or len(values) == 1 else values.index_select(0, self.images)
        count, height, width, channels = values.shape
        sites = self._sites
        places = self._site_places(window, (height, width))
        if count > 1:
            values, places = values[sites.span], places + sites.images[:, None] * (height * width + 1)
        table = F.pad(values.reshape(len(values), -1, channels), (0, 0, 0, 1)).flatten(0, 1)
        taken = (table[:, 0] if channels == 1 else table).index_select(0, places.flatten())
        return taken.view(-1, *window.size, channels).index_select(0, sites.of_group)

    def places(self, window: Window, size: Sequence[int]) -> Tensor:
        """(G, window area) flat positions in a map of this size."""
        return self._site_places(window, size).index_select(0, self._sites.of_group)

    @cached_property
    def _sites(self) -> _Sites:
        assert self.images is not None and self.positions is not None
        first, last, area = int(self.images[0]), int(self.images[-1]), prod(self.grid)
        sites, of_group = ((self.images - first) * area + self.positions).unique(return_inverse=True)
        return _Sites(slice(first, last + 1), sites // area, sites % area, of_group)

    def _site_places(self, window: Window, size: Sequence[int]) -> Tensor:
        key, positions = (window, tuple(size)), self._sites.positions
        if key not in self._places:
            rows, columns = (
                at[:, None] * stride + torch.arange(offset, offset + length, device=at.device)
                for at, length, stride, offset in zip(
                    (positions // self.grid[1], positions % self.grid[1]), *window, strict=True
                )
            )
            self._places[key] = flat_positions(rows[:, :, None], columns[:, None, :], size).flatten(1)
        return self._places[key]

    def inside(self, rows: Rows, shape: Sequence[int]) -> Tensor:
        if rows.window is None or not rows.spills:
            return rows.values
        inside = self.places(rows.window, shape[1:]) < prod(shape[1:])
        return rows.values * inside.view(-1, 1, *rows.window.size, 1)

    def whole(self, rows: Rows, shape: Sequence[int]) -> Rows:
        if rows.window is None:
            return rows
        channels, height, width = shape
        values = rows.values.flatten(2, 3)
        places = self.places(rows.window, (height, width))[:, None, :, None].expand_as(values)
        spread = values.new_zeros(*values.shape[:2], height * width + 1, channels).scatter_add_(2, places, values)
        return Rows(spread[:, :, :-1].unflatten(2, (height, width)))

    def add(self, one: Rows, other: Rows, shape: Sequence[int]) -> Rows:
        window = one.window and one.window.union(other.window)
        if window is None:
            return Rows(self.whole(one, shape).values + self.whole(other, shape).values)
        return Rows(_widened(one, window) + _widened(other, window), window, one.spills or other.spills)


def _widened(rows: Rows, window: Window) -> Tensor:
    assert rows.window is not None
    top, left = (rows.window.offset[axis] - window.offset[axis] for axis in (0, 1))
    height, width = (window.size[axis] - rows.window.size[axis] for axis in (0, 1))
    return F.pad(rows.values, (0, 0, left, width - left, top, height - top)) if height or width else rows.values


def channels_last(values: Tensor) -> Tensor:
    return values.permute(0, 2, 3, 1) if values.dim() == 4 else values


def channels_first(values: Tensor) -> Tensor:
    return values.permute(0, 3, 1, 2) if values.dim() == 4 else values


class Footprint(NamedTuple):
    """What one row costs, from a step back to the image."""

    widest: int
    values: int
    multiplications: int


def footprint(graph: Graph, node: int) -> Footprint:
    windows: dict[int, Window | None] = {node: Window() if len(graph[node].shape) == 3 else None}
    sizes, work = [], 0.0
    for number, step in reversed(ancestry(graph, node).items()):
        window = windows[number] if keeps_windows(step) or not step.inputs else None
        share = prod(window.size) / prod(step.shape[1:]) if window and window.saves_on(step.shape) else 1
        sizes.append(round(share * prod(step.shape)))
        if number != node:
            work += share * multiplications(step)
        window = None if share == 1 else window.before(step.op) if window and isinstance(step.op, Conv) else window
        for source in step.inputs:
            windows[source] = window and window.union(windows.get(source, window))
    return Footprint(max(sizes), sum(sizes), int(work) + sum(sizes))
