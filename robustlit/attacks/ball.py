"""Moving about inside the threat's ball: starts, steepest steps and projection."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from robustlit.seeding import Draws
from robustlit.threat import Threat

# A float32 norm over many pixels is inexact, and a point on the very surface could fail the re-check.
_L2_SAFETY = 1 - 1e-5


def per_image(values: Tensor) -> Tensor:
    """(N,) as (N, 1, 1, 1)."""
    return values.view(-1, 1, 1, 1)


def lengths(offsets: Tensor) -> Tensor:
    """(N, 1, 1, 1) L2 norms."""
    return per_image(offsets.flatten(1).norm(dim=1))


def unit(offsets: Tensor) -> Tensor:
    """Each row at L2 length 1, however tiny or huge it was; zero stays zero."""
    scaled = offsets / per_image(offsets.flatten(1).abs().amax(dim=1)).clamp_min(1e-38)
    return scaled / lengths(scaled).clamp_min(1e-12)


@dataclass(frozen=True)
class Ball:
    """The balls around a batch of images, with their enclosing boxes worked out once."""

    threat: Threat
    centres: Tensor
    lower: Tensor
    upper: Tensor

    @classmethod
    def around(cls, images: Tensor, threat: Threat) -> Ball:
        return cls(threat, images, *threat.box(images))

    def __getitem__(self, rows: Tensor) -> Ball:
        return Ball(self.threat, self.centres[rows], self.lower[rows], self.upper[rows])

    def random_points(self, draws: Draws | None = None) -> Tensor:
        """Uniform in the L-infinity ball, or on the L2 sphere; from torch's global generator without ``draws``."""
        shape = self.centres.shape[1:]
        if self.threat.norm == "linf":
            offsets = 2 * (torch.rand_like(self.centres) if draws is None else draws.uniform(*shape)) - 1
        else:
            offsets = unit(torch.randn_like(self.centres) if draws is None else draws.normal(*shape))
        return self.project(self.centres + self.threat.eps * offsets)

    def downhill(self, gradient: Tensor, points: Tensor) -> Tensor:
        """The steepest descent of length 1 in the threat's norm. Pixels whose gradient is NaN stay put."""
        if self.threat.norm == "linf":
            return gradient.sign().nan_to_num_(0).neg_()
        descent = gradient.nan_to_num(0, 0, 0).neg_()
        if self.threat.clip:  # no length is spent on pixels that cannot move
            descent *= descent.sign().relu_().sub_(points).abs_().sign_()
        return unit(descent)

    def project(self, points: Tensor) -> Tensor:
        """The nearest points of the balls.

        Clipping after an L2 projection gives up part of the radius, a large part on images with many black or white
        pixels. The nearest point is clip(centre + t * offset) for the largest t <= 1 that fits. Its squared length is
        concave in t^2, so Newton's method approaches t from below and never leaves the ball.
        """
        if self.threat.norm == "linf":
            return points.clamp(self.lower, self.upper)
        radius = self.threat.eps * _L2_SAFETY
        offsets = points - self.centres
        scale = (radius / lengths(offsets).clamp_min(1e-30)).clamp(max=1)
        if not self.threat.clip:
            return self.centres + scale * offsets
        wanted = offsets.square().flatten(1)
        room = offsets.sign().relu_().sub_(self.centres).square_().flatten(1)  # to 1 going up, to 0 going down
        share = scale.view(-1, 1).square()
        for _ in range(2):
            moved = wanted * share
            spent = room.minimum(moved).sum(dim=1, keepdim=True)
            free = (room - moved).sign_().relu_().mul_(wanted).sum(dim=1, keepdim=True)
            share = (share + (radius**2 - spent).clamp_min(0) / free.clamp_min(1e-30)).clamp(max=1)
        return self.centres.addcmul(per_image(share.sqrt()), offsets).clamp_(0, 1)
