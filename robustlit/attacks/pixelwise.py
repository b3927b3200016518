"""A search that chooses each pixel's level by what the network's stem makes of it, and so needs no slope from there.

Each step is the best point of the ball if the rest of the network were linear. Where it is, the first step is exact in
L-infinity for a monotone stem.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from robustlit.attacks.ledger import Ledger
from robustlit.attacks.pursuit import Pursuit
from robustlit.attacks.stem import Stem
from robustlit.threat import Region
from robustlit.threat.vectors import unit

_LEVELS, _SHARED_LEVELS = 4, 12
"""On each side of a pixel. Where pixels share a budget it matters how far one moves, and not only where to."""
_BISECTIONS = 7
_PRICE_BISECTIONS = 12
_MOMENTUM = 0.7


class Levels(NamedTuple):
    """What each pixel may be set to, its own value first, and how that changes the stem's output."""

    rows: Tensor
    """Of the batch, in order."""
    values: Tensor
    """(N, C, H, W, levels)."""
    changes: Tensor

    @classmethod
    def of(cls, stem: Stem, ledger: Ledger, rows: Tensor) -> "Levels":
        region = ledger.region[rows]
        count, centres = _LEVELS if region.fills_box else _SHARED_LEVELS, region.origin
        values, outputs = [centres], [stem(centres)]
        for end in (region.lower, region.upper):
            for level in range(1, count + 1):
                if region.fills_box:
                    value = centres.lerp(end, level / count)
                else:  # most pixels can move only a little
                    value = _pulled_back(stem, centres.lerp(end, (level / count) ** 2), towards=centres)
                values.append(value)
                outputs.append(stem(value))
        changes = torch.stack(outputs, dim=-1) - outputs[0][..., None]
        return cls(rows, torch.stack(values, dim=-1), changes.nan_to_num_(0, 0, 0))


def pixelwise(pursuit: Pursuit, steps: int, *, levels: Levels) -> None:
    """Gradients are averaged over the steps, which keeps them from cycling."""
    if not len(pursuit):
        return
    places = torch.searchsorted(levels.rows, pursuit.rows)
    values, changes = levels.values[places], levels.changes[places]
    points = pursuit.region.origin
    velocity = torch.zeros_like(points)
    for step in range(steps):
        reading = pursuit.read(points, step, behind_stem=True)
        velocity = unit(reading.gradient).add_(velocity, alpha=_MOMENTUM)
        if (going := pursuit.report(points, reading.scores, step)) is not None:
            velocity, values, changes = pursuit.keep(going, velocity, values, changes)
            if not len(pursuit):
                return
        points = _best_levels(pursuit.region, values, velocity[..., None] * changes)
    pursuit.finish(points)


def _pulled_back(stem: Stem, values: Tensor, *, towards: Tensor) -> Tensor:
    """Each pixel as near to ``towards`` as it can be with the same output, which leaves the budget for others."""
    output = stem(values)
    for _ in range(_BISECTIONS):
        middle = (values + towards) / 2
        same = stem(middle) == output
        values, towards = middle.where(same, values), towards.where(same, middle)
    return values


def _best_levels(region: Region, values: Tensor, losses: Tensor) -> Tensor:
    """In L2 this is a knapsack, solved by finding the lowest price on squared distance at which the choice fits."""
    if region.fills_box:
        return values.gather(-1, losses.argmin(dim=-1, keepdim=True))[..., 0]
    costs = (values - region.origin[..., None]).square_().flatten(1, 3)
    losses, budget = losses.flatten(1, 3), region.threat.eps**2
    high = (-losses.amin(dim=2).sum(dim=1) / budget).clamp_min(1e-30).log().view(-1, 1, 1)  # all gains cannot pay more
    low, chosen = high - 8, torch.zeros_like(costs[..., :1], dtype=torch.long)
    for _ in range(_PRICE_BISECTIONS):
        middle = (low + high) / 2
        choice = losses.addcmul(middle.exp(), costs).min(dim=2, keepdim=True).indices
        fits = costs.gather(2, choice).sum(dim=1, keepdim=True) <= budget
        low, high, chosen = low.where(fits, middle), middle.where(fits, high), choice.where(fits, chosen)
    return region.project(values.flatten(1, 3).gather(2, chosen).view_as(region.origin))
