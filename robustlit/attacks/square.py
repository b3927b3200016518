"""Random search, which needs scores and no gradients. In a ball it is Square (Andriushchenko et al., 2020)."""

import math
from bisect import bisect_left
from functools import lru_cache
from random import Random

import torch
from torch import Tensor

from robustlit.attacks.pursuit import Pursuit
from robustlit.seeding import derive_seed
from robustlit.threat import Ball, Region
from robustlit.threat.vectors import lengths, per_row, unit

_FIRST_AREA = 0.8
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_USUAL_QUERIES = 5000
_FEWEST_FOR_A_TREND = 200


def square(pursuit: Pursuit, queries: int, *, bar: Tensor | None = None) -> None:
    """Spend up to ``queries`` on each image.

    With ``bar``, one value for each image of the batch, an image whose loss is above its bar stops once its progress
    is too slow to reach zero in the queries that are left. Windows and signs come from the seed and the query's
    number alone, so that a batch shares them and yet no image depends on another.
    """
    if not len(pursuit) or not queries:
        return
    random = Random(derive_seed(pursuit.oracle.seed, *pursuit.purpose))
    begin, propose = (_stripes, _corner_move) if pursuit.region.fills_box else (_tiles, _shared_move)
    if not pursuit.region.in_pixels:
        begin, propose = _anywhere, _parameter_move
    best = begin(pursuit.region, random)
    best_loss = torch.full((len(best),), math.inf, device=best.device)
    earlier_loss = best_loss.clone()
    doublings_left = {queries >> left: left for left in range(1, 5) if queries >> left >= _FEWEST_FOR_A_TREND}
    for query in range(queries):
        # A short budget runs through the usual schedule faster.
        area = _FIRST_AREA / 2 ** bisect_left(_HALVINGS, query * max(1, _USUAL_QUERIES / queries))
        points = propose(pursuit.region, best, area, random) if query else best
        scores = pursuit.scores(points)
        loss = pursuit.loss(scores, pursuit.targets, pursuit.rivals)
        going = pursuit.report(points, scores, query)
        accepted = (loss <= best_loss).nonzero()[:, 0]  # ties too, so as to wander over plateaus
        best[accepted], best_loss[accepted] = points[accepted], loss[accepted]
        if bar is not None and query in doublings_left:
            # Progress is about the same for each doubling of the queries; this allows for one doubling more.
            within_reach = best_loss <= (1 + doublings_left[query]) * (earlier_loss - best_loss)
            hopeful, earlier_loss = within_reach | (best_loss <= bar[pursuit.rows]), best_loss.clone()
            going = hopeful if going is None else going & hopeful
        if going is not None:
            best, best_loss, earlier_loss = pursuit.keep(going, best, best_loss, earlier_loss)
            if not len(pursuit):
                return
    if pursuit.oracle.noisy:
        pursuit.finish(best)


def _uniform(random: Random, like: Tensor) -> Tensor:
    """One row of numbers in [0, 1)."""
    return torch.rand(like.shape[1:], generator=torch.Generator().manual_seed(random.getrandbits(63))).to(like)


def _anywhere(region: Region, random: Random) -> Tensor:
    return region.project(region.lower.lerp(region.upper, _uniform(random, region.lower)))


def _parameter_move(region: Region, best: Tensor, area: float, random: Random) -> Tensor:
    """A fresh start, a short step, or some parameters sent to a limit: a few of them can have many separate pits."""
    kind, draws = random.randrange(3), _uniform(random, best)
    if kind == 0:
        return _anywhere(region, random)
    if kind == 1:
        return region.project(best + area * (draws - 0.5) * (region.upper - region.lower))
    limits = torch.where(_uniform(random, best) < 0.5, region.lower, region.upper)
    return torch.where(draws <= draws.min().clamp_min(area), limits, best)


def _side(like: Tensor, area: float) -> int:
    height, width = like.shape[2:]
    return min(max(round(math.sqrt(area * height * width)), 1), height, width)


def _signs(random: Random, like: Tensor, count: int = 1) -> Tensor:
    """(1, C, 1, count) of -1 and 1."""
    return like.new_tensor(random.choices((-1, 1), k=like.shape[1] * count)).view(1, -1, 1, count)


def _window(random: Random, like: Tensor, side: int) -> tuple[slice, ...]:
    top, left = (random.randint(0, length - side) for length in like.shape[2:])
    return slice(None), slice(None), slice(top, top + side), slice(left, left + side)


def _stripes(region: Region, random: Random) -> Tensor:
    return torch.where(_signs(random, region.origin, region.origin.shape[3]) > 0, region.upper, region.lower)


def _corner_move(region: Region, best: Tensor, area: float, random: Random) -> Tensor:
    window, up = _window(random, best, _side(best, area)), _signs(random, best) > 0
    lower, upper = region.lower[window], region.upper[window]
    unchanged = (torch.where(up, upper, lower) == best[window]).flatten(1).all(dim=1)
    points = best.clone()
    points[window] = torch.where(up ^ per_row(unchanged, best), upper, lower)  # no query is spent on the same point
    return points


def _tiles(region: Region, random: Random) -> Tensor:
    offsets = torch.zeros_like(region.origin[:1])
    height, width = offsets.shape[2:]
    side = max(min(height, width) // 5, 1)
    for top in range(height % side // 2, height - side + 1, side):
        for left in range(width % side // 2, width - side + 1, side):
            offsets[..., top : top + side, left : left + side] = _pattern(random, offsets, side)
    return region.project(region.origin + region.threat.eps * unit(offsets))


def _shared_move(region: Region[Ball], best: Tensor, area: float, random: Random) -> Tensor:
    """Empty one window, and spend its length and any that is unused on a new pattern in another."""
    side = min(max(_side(best, area), 3) | 1, *best.shape[2:])
    filled, emptied = _window(random, best, side), _window(random, best, side)
    offsets = best - region.origin
    pattern = unit(unit(offsets[filled]) + unit(_pattern(random, best, side)))
    offsets[filled] = offsets[emptied] = 0
    offsets[filled] = pattern * (region.threat.eps**2 - lengths(offsets).square()).clamp_min(0).sqrt()
    return region.threat.at(region.threat.eps * (1 - 1e-5)).project(region.origin + offsets, around=region.origin)


def _pattern(random: Random, like: Tensor, side: int) -> Tensor:
    dipole = _dipole(side).to(like)
    return (dipole.T if random.random() < 0.5 else dipole) * _signs(random, like)


@lru_cache(maxsize=64)
def _dipole(side: int) -> Tensor:
    """Two peaks of opposite sign, one above the other."""
    halves = []
    for height, sign in ((side // 2, 1), (side - side // 2, -1)):
        down, across = ((torch.arange(length) - length // 2).abs() for length in (height, side))
        heights = (1 / torch.arange(1, side + 1).square()).flip(0).cumsum(0).flip(0)
        peak = heights[torch.maximum(down[:, None], across)]
        halves.append(sign * peak / peak.norm())
    return torch.cat(halves)
