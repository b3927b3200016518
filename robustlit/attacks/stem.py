"""A network's stem: its first layers, as far as they treat each pixel alone.

It is found by trying the network, so it may be written in any way, in NumPy or as a look-up table too.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustlit.models.classifier import Forward
from robustlit.seeding import generator_for
from robustlit.watching import Calls, eagerly

Place = tuple[int, int]
"""The number of a call in the forward pass, and of one of its arguments."""

_FEWEST_PROBED = 512
"""Pixels, so that a narrow bend is met even in tiny images."""


@dataclass(frozen=True)
class Stem:
    forward: Forward
    places: frozenset[Place]
    """Where the rest of the network reads the stem's output."""
    bends: bool
    """It is not affine on [0, 1]."""

    @classmethod
    def of(cls, forward: Forward, like: Tensor) -> Stem | None:
        """It ends at the last tensor whose values each follow from one pixel; one that bends is preferred."""
        shape = (max(2, _FEWEST_PROBED // like[0].numel()), *like.shape[1:])
        first, second, coins = torch.rand(3, *shape, generator=generator_for("stem")).to(like)
        heads = coins < 0.5
        runs = [_sightings(forward, x) for x in (first, second, first.where(heads, second), first.lerp(second, 0.5))]
        bends = {}
        for place in set(runs[0]).intersection(*runs):
            one, other, mixed, halfway = (run[place].values for run in runs)
            if not torch.equal(one, other) and _close(mixed, one.where(heads, other)):
                bends[place] = not _close(halfway, one.lerp(other, 0.5))
        if not bends:
            return None
        last = max(bends, key=lambda place: (bends[place], place))
        output = runs[0][last]
        return cls(forward, frozenset(place for place in bends if runs[0][place].is_of(output)), bends[last])

    def __call__(self, images: Tensor) -> Tensor:
        """The stem's output in the shape of the images, without running the rest."""
        found = [images]

        def stop(place: Place, tensor: Tensor) -> Tensor:
            if place in self.places:
                found.append(tensor.reshape(-1, *images.shape[1:])[: len(images)])
                raise _Stop
            return tensor

        with suppress(_Stop):
            _run(self.forward, images, stop)
        return found[-1].to(images)

    def nudged(self, images: Tensor, nudge: Tensor) -> Tensor:
        """The network's output with ``nudge`` added to the stem's, which gives the gradient at that point."""

        def add(place: Place, tensor: Tensor) -> Tensor:
            return tensor.detach() + _several(nudge).reshape_as(tensor).to(tensor) if place in self.places else tensor

        return _run(self.forward, images, add)[: len(images)]


class _Stop(BaseException):
    """Not an ``Exception``, which the network might catch."""


def _run(forward: Forward, images: Tensor, visit: Callable[[Place, Tensor], Tensor]) -> Tensor:
    """Pass every float argument that is as large as the images through ``visit``."""
    images = _several(images).clone()
    size, calls = images.numel(), count()

    def see(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = next(calls)
        visited = [
            visit((call, number), value)
            if isinstance(value, Tensor) and value.is_floating_point() and value.numel() == size
            else value
            for number, value in enumerate(args)
        ]
        return func(*visited, **kwargs)

    with eagerly(), Calls(see):
        return forward(images)


def _several(images: Tensor) -> Tensor:
    """A lone image may take another path through the network, by being padded or squeezed."""
    return images if len(images) > 1 else images[[0, 0]]


class _Sighting(NamedTuple):
    tensor: Tensor
    values: Tensor
    """What it held then, in the shape of the images."""

    def is_of(self, other: _Sighting) -> bool:
        return self.tensor is other.tensor and torch.equal(self.values, other.values)


def _sightings(forward: Forward, images: Tensor) -> dict[Place, _Sighting]:
    seen: dict[Place, _Sighting] = {}

    def note(place: Place, tensor: Tensor) -> Tensor:
        seen[place] = _Sighting(tensor, tensor.detach().reshape_as(images).to(images, copy=True).nan_to_num_(0, 0, 0))
        return tensor

    _run(forward, images, note)
    return seen


def _close(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).abs().amax() <= 1e-4 * (one.amax() - one.amin()))
