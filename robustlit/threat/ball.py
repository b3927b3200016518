"""Threats whose parameters are the pixels themselves, within some distance of the image."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from robustlit.errors import InputError
from robustlit.threat.base import Threat
from robustlit.threat.region import Region

if TYPE_CHECKING:
    from torch import Tensor

    from robustlit.seeding import Draws


class Ball(Threat):
    """A norm ball around each image. Searches that need pixels and a distance ask for one of these."""

    symbol: ClassVar[str]
    """What AutoAttack and robustml call the norm."""
    holds: ClassVar[tuple[str, ...]]
    """The norms whose ball of the same radius lies inside this one."""

    @staticmethod
    def needed(threat: Threat, *, by: str) -> Ball:
        if not isinstance(threat, Ball):
            raise InputError(f"{by} moves pixels within a norm ball, so it cannot take the threat {threat}")
        return threat

    def includes(self, other: Threat) -> bool:
        fits = isinstance(other, Ball) and other.norm in self.holds and (other.clip or not self.clip)
        return fits and other.eps <= self.eps * (1 + 1e-9)

    def around(self, images: Tensor) -> PixelRegion:
        return PixelRegion(self, images, *self.box(images))

    def enclose(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return images - self.eps, images + self.eps

    def centred_box(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return super().centred_box(images) if self.clip else (images, images.detach().clone().fill_(self.eps))

    def project(self, points: Tensor, *, around: Tensor) -> Tensor:
        """Move each point into the ball around its image."""
        return self.around(around).project(points)

    def contains(self, points: Tensor, *, around: Tensor) -> Tensor:
        """Whether each point is in the ball, up to float32 rounding. NaN is never inside."""
        inside = self.distance(points, around=around) <= self.eps * (1 + 1e-6) + 2e-7
        return inside & (self.clipped(points) == points).flatten(1).all(dim=1)

    @property
    def pixel_range(self) -> tuple[float, float]:
        """Where a search that leaves the ball must stay. Without clipping, a faint gradient could throw it anywhere."""
        return (0, 1) if self.clip else (-1 - self.eps, 2 + self.eps)

    @abstractmethod
    def distance(self, points: Tensor, *, around: Tensor) -> Tensor:
        """(N,) how far each point is from its image."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The move of length 1 that goes furthest along the gradient."""


class PixelRegion(Region[Ball]):
    in_pixels = True

    @property
    def origin(self) -> Tensor:
        return self.images

    def render(self, parameters: Tensor) -> Tensor:
        return parameters

    def contains(self, parameters: Tensor) -> Tensor:
        return self.threat.contains(parameters, around=self.images)

    def random_points(self, draws: Draws | None = None) -> Tensor:
        return self.project(self.images + self.threat.eps * (2 * self._uniform(draws) - 1))

    def jittered(self, parameters: Tensor, noise: Tensor) -> Tensor:
        return self.threat.clipped(parameters + noise)

    def _stretched(self, moves: Tensor) -> Tensor:
        return moves
