"""The L2 ball: the pixels share a Euclidean length of ``eps``."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from robustlit.threat.ball import Ball, PixelRegion
from robustlit.threat.vectors import dot, lengths, per_row, unit

if TYPE_CHECKING:
    from torch import Tensor

    from robustlit.seeding import Draws

# A float32 norm over many pixels is inexact, and a point on the very surface could fail the re-check.
_SAFETY = 1 - 1e-5
_MULTIPLIER_STEPS = 12


class L2(Ball):
    norm: str = "l2"

    words = "L2 radius"
    symbol = "L2"
    holds = ("l2",)

    def around(self, images: Tensor) -> PixelRegion:
        return _L2Region(self, images, *self.box(images))

    def distance(self, points: Tensor, *, around: Tensor) -> Tensor:
        return (points - around).flatten(1).norm(dim=1)

    def project(self, points: Tensor, *, around: Tensor) -> Tensor:
        """Along the straight line, and then clipped: cheaper than the region's nearest point."""
        offsets = points - around
        return self.clipped(around + offsets * (self.eps / lengths(offsets).clamp_min(1e-12)).clamp(max=1))

    def steepest(self, gradient: Tensor) -> Tensor:
        return unit(gradient)

    def l2_per_eps(self, shape: Sequence[int]) -> float:
        return 1

    @property
    def sphere(self) -> float:
        return self.eps

    def extremes(
        self, coefficients: Tensor, images: Tensor, on_box: Callable[[], tuple[Tensor, Tensor]], *, exact: bool
    ) -> tuple[Tensor, Tensor]:
        middle, reach = dot(coefficients, images), self.eps * coefficients.flatten(2).norm(dim=2)
        if not self.clip:
            return middle - reach, middle + reach
        lowest, highest = on_box()
        lower = self._least_when_clipped(coefficients, images) if exact else middle - reach
        return lower.maximum(lowest), (middle + reach).minimum(highest)

    def _least_when_clipped(self, coefficients: Tensor, images: Tensor) -> Tensor:
        """The Lagrangian dual, so it is a lower bound for any multiplier and exact for the best.

        Each step holds the pixels that hit a wall there, and shares the rest of the radius among the others.
        """
        import torch

        eps, size, pixels = self.eps, coefficients.flatten(2).abs(), images.flatten(1)[:, None]
        room = torch.where(coefficients.flatten(2) > 0, pixels, 1 - pixels).clamp_min(0)
        tiny = torch.finfo(size.dtype).tiny ** 0.5
        with torch.no_grad():
            multiplier = (size.norm(dim=2, keepdim=True) / eps).clamp_min(tiny)
            for _ in range(_MULTIPLIER_STEPS):
                stuck = size >= multiplier * room
                left = (eps**2 - (room * stuck).square().sum(dim=2, keepdim=True)).clamp_min(tiny)
                shared = (size * ~stuck).norm(dim=2, keepdim=True) / left.sqrt()
                multiplier = shared.clamp_min(tiny).minimum(multiplier)
            move = torch.minimum(size / multiplier, room)
        penalty = multiplier[..., 0] / 2 * (move.square().sum(dim=2) - eps**2)
        return dot(coefficients, images) - (size * move).sum(dim=2) + penalty


class _L2Region(PixelRegion):
    fills_box = False

    @property
    def blur(self) -> float:
        """A few pixels may move much further than an even share of the radius would let them."""
        return self.threat.eps * (4 / math.sqrt(self.images.shape[1:].numel()))

    def random_points(self, draws: Draws | None = None) -> Tensor:
        """On the sphere."""
        offsets = self.images.clone().normal_() if draws is None else draws.normal(*self.images.shape[1:])
        return self.project(self.images + self.threat.eps * unit(offsets))

    def downhill(self, gradient: Tensor, parameters: Tensor) -> Tensor:
        descent = gradient.nan_to_num(0, 0, 0).neg_()
        if self.threat.clip:  # no length is spent on pixels that cannot move
            descent *= descent.sign().relu_().sub_(parameters).abs_().sign_()
        return unit(descent)

    def project(self, parameters: Tensor) -> Tensor:
        """Clipping after a projection gives up part of the radius, a large part where many pixels are black or white.

        The nearest point is clip(image + t * offset) for the largest t <= 1 that fits. Its squared length is concave
        in t^2, so Newton's method approaches t from below and never leaves the ball.
        """
        radius = self.threat.eps * _SAFETY
        offsets = parameters - self.images
        scale = (radius / lengths(offsets).clamp_min(1e-30)).clamp(max=1)
        if not self.threat.clip:
            return self.images + scale * offsets
        wanted = offsets.square().flatten(1)
        room = offsets.sign().relu_().sub_(self.images).square_().flatten(1)  # to 1 going up, to 0 going down
        share = scale.view(-1, 1).square()
        for _ in range(2):
            moved = wanted * share
            spent = room.minimum(moved).sum(dim=1, keepdim=True)
            free = (room - moved).sign_().relu_().mul_(wanted).sum(dim=1, keepdim=True)
            share = (share + (radius**2 - spent).clamp_min(0) / free.clamp_min(1e-30)).clamp(max=1)
        return self.images.addcmul(per_row(share.sqrt(), offsets), offsets).clamp_(0, 1)
