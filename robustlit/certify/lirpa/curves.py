"""Lines around the smooth activations that hold on any interval.

auto_LiRPA reads its lines from tables, which end at 500 or are interpolated. Only its slopes are used here. For any
slope k, ``f(x) - k x`` is extreme at an end of the interval or where ``f'(x) = k``, which gives the exact intercepts.
"""

from collections.abc import Callable
from math import pi
from typing import NamedTuple

import torch
from torch import Tensor

from robustlit.certify.engine import Interval

_TABLES_END = 500
_ROUNDINGS = 4
"""A line is moved outwards by this many rounding errors of its terms, which on a wide interval cancel."""


class Curve(NamedTuple):
    function: Callable[[Tensor], Tensor]
    turns: Callable[[Tensor, Tensor, Tensor], list[Tensor]]
    """From slopes and the interval's ends to the points that have these slopes. Any others do no harm."""
    saturates: bool = False
    periodic: bool = False

    def gaps(self, slopes: Tensor, inputs: Interval) -> Interval:
        """The least and the most of ``f(x) - slopes * x``. Far from 0, float32 cannot hold a sine's turns."""
        like = inputs.lower
        lower, upper, slopes = (part.double() for part in torch.broadcast_tensors(*inputs, slopes))
        with torch.no_grad():  # an extreme does not move with its place
            turns = [turn.nan_to_num() for turn in self.turns(slopes, lower, upper)]
        points = torch.stack([lower, upper, *(turn.maximum(lower).minimum(upper) for turn in turns)])
        values, line = self.function(points), slopes * points
        slack = _ROUNDINGS * rounding_unit(like) * (values.abs() + line.abs()).amax(dim=0).detach()
        if self.periodic:  # further out, float64 misses the turns as well, but by no more than the curve's height
            slack = slack + (_ROUNDINGS * rounding_unit(points) * points.detach().abs().amax(dim=0)).clamp_max(2)
        return Interval(((values - line).amin(dim=0) - slack).to(like), ((values - line).amax(dim=0) + slack).to(like))

    def range(self, inputs: Interval) -> Interval:
        if self.saturates or self.function is torch.exp:
            return Interval(*map(self.function, inputs))
        return self.gaps(torch.zeros_like(inputs.lower), inputs)

    def slopes(self, below: Tensor, above: Tensor, inputs: Interval) -> tuple[Tensor, Tensor]:
        """auto_LiRPA's, or beyond its tables those of the lines from near the bend to each end."""
        if self.saturates:
            lower, upper = (end.detach() for end in inputs)
            rise, far = self.function(upper) - self.function(lower), torch.maximum(-lower, upper) > _TABLES_END
            below = torch.where(far, rise / (upper - lower.clamp_min(-2)).clamp_min(4) * (upper > 0), below)
            above = torch.where(far, rise / (upper.clamp_max(2) - lower).clamp_min(4) * (lower < 0), above)
        return below.nan_to_num(0, 0, 0), above.nan_to_num(0, 0, 0)


def rounding_unit(values: Tensor) -> float:
    """Reduced precision is for training alone, where nothing is proved."""
    return torch.finfo(torch.promote_types(values.dtype, torch.float32)).eps


def _either_side(distance: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor, Tensor], list[Tensor]]:
    return lambda slopes, *_: [(turn := distance(slopes)), -turn]


def _periodic(shift: float) -> Callable[[Tensor, Tensor, Tensor], list[Tensor]]:
    """For ``sin(x + shift)``. The gap drifts one way from period to period, so the first and the last turns suffice."""

    def turns(slopes: Tensor, lower: Tensor, upper: Tensor) -> list[Tensor]:
        angle = slopes.clamp(-1, 1).acos()
        phases = (angle - shift, -angle - shift)
        return [x for phase in phases for x in (lower + (phase - lower) % (2 * pi), upper - (upper - phase) % (2 * pi))]

    return turns


CURVES = {
    "Tanh": Curve(torch.tanh, _either_side(lambda slopes: slopes.rsqrt().acosh()), saturates=True),
    "Sigmoid": Curve(torch.sigmoid, _either_side(lambda slopes: 2 * (4 * slopes).rsqrt().acosh()), saturates=True),
    "Atan": Curve(torch.atan, _either_side(lambda slopes: (1 / slopes - 1).sqrt()), saturates=True),
    "Exp": Curve(torch.exp, lambda slopes, *_: [slopes.log()]),
    "Sin": Curve(torch.sin, _periodic(0), periodic=True),
    "Cos": Curve(torch.cos, _periodic(pi / 2), periodic=True),
}
"""By the name of auto_LiRPA's node."""
