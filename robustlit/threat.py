"""The ball within which an attacker may move an image."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Self

from pydantic import model_validator

from robustlit.schema import Radius, Schema

if TYPE_CHECKING:
    from torch import Tensor


class Threat(Schema):
    """A norm ball around each (N, C, H, W) image, in [0, 1] pixel units."""

    norm: Literal["linf", "l2"] = "linf"
    """The norm of the ball."""
    eps: Radius
    """Its radius, in [0, 1] pixel units; `8/255` is accepted."""
    clip: bool = True
    """Keep perturbed images inside [0, 1]."""

    @model_validator(mode="after")
    def _in_pixel_units(self) -> Self:
        if self.norm == "linf" and self.eps >= 1:
            raise ValueError(
                f"an L-infinity eps of {self.eps:g} covers every image, as pixels lie in [0, 1]; "
                f"did you mean {self.eps:g}/255?"
            )
        return self

    def __str__(self) -> str:
        return f"{'L-infinity' if self.norm == 'linf' else 'L2'} radius {self.eps:.4g}"

    def at(self, eps: float) -> Threat:
        """The same kind of ball with another radius, unchecked, as schedules and diagnostics need."""
        return self.model_copy(update={"eps": eps})

    def box(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest value of each pixel: exact for L-infinity, an enclosure for L2."""
        return self._clipped(images - self.eps), self._clipped(images + self.eps)

    def distance(self, points: Tensor, *, around: Tensor) -> Tensor:
        offsets = (points - around).flatten(1)
        return offsets.abs().amax(dim=1) if self.norm == "linf" else offsets.norm(dim=1)

    def project(self, points: Tensor, *, around: Tensor) -> Tensor:
        """Move each point into the ball around its image."""
        if self.norm == "linf":
            return points.clamp(*self.box(around))
        shrink = (self.eps / self.distance(points, around=around).clamp_min(1e-12)).clamp(max=1)
        return self._clipped(around + (points - around) * shrink.view(-1, 1, 1, 1))

    def contains(self, points: Tensor, *, around: Tensor) -> Tensor:
        """Whether each point is in the ball, up to float32 rounding. NaN is never inside."""
        inside = self.distance(points, around=around) <= self.eps * (1 + 1e-6) + 2e-7
        if self.clip:
            inside &= ((points >= 0) & (points <= 1)).flatten(1).all(dim=1)
        return inside

    def _clipped(self, points: Tensor) -> Tensor:
        return points.clamp(0, 1) if self.clip else points
