"""What a search moves in: the parameters that a threat allows for each image of a batch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, Self, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from robustlit.seeding import Draws
    from robustlit.threat.base import Threat

T_co = TypeVar("T_co", bound="Threat", covariant=True)


@dataclass(frozen=True)
class Region(Generic[T_co]):
    """A box of (N, ...) parameters for each image. Lengths are in the units of ``threat.eps``."""

    threat: T_co
    images: Tensor
    lower: Tensor
    upper: Tensor

    fills_box: ClassVar[bool] = True
    """Each parameter may take any value between its limits, whatever the others are."""
    in_pixels: ClassVar[bool] = False
    """The parameters are the image's own pixels, within a distance of it."""

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.threat, self.images[rows], self.lower[rows], self.upper[rows])

    @property
    def origin(self) -> Tensor:
        """The parameters of the unchanged images."""
        return self.lower.new_zeros(self.lower.shape)

    @property
    def blur(self) -> float:
        """The deviation of noise that spreads a point over much of the region."""
        return self.threat.eps * (2 / 3)

    def render(self, parameters: Tensor) -> Tensor:
        """The (N, C, H, W) images that the parameters make, with gradients if the threat has any."""
        try:
            made = self.threat.render(self.images.clone(), parameters.clone())
        except RuntimeError as error:
            if not (parameters.requires_grad and re.search("requires? grad", str(error))):
                raise
            return self.render(parameters.detach())  # it goes through NumPy or the like
        return self.threat.clipped(made.to(self.images.dtype))

    def contains(self, parameters: Tensor) -> Tensor:
        """(N,) bool. NaN is never inside."""
        return ((parameters >= self.lower) & (parameters <= self.upper)).flatten(1).all(dim=1)

    def project(self, parameters: Tensor) -> Tensor:
        """The nearest points of the regions."""
        return parameters.clamp(self.lower, self.upper)

    def downhill(self, gradient: Tensor, parameters: Tensor) -> Tensor:
        """The steepest descent of length 1. Parameters whose gradient is NaN stay put."""
        return self._stretched(gradient.sign().nan_to_num_(0).neg_())

    def random_points(self, draws: Draws | None = None) -> Tensor:
        """Uniform in the region; from torch's global generator without ``draws``."""
        return self.project(self.lower.lerp(self.upper, self._uniform(draws)))

    def jittered(self, parameters: Tensor, noise: Tensor) -> Tensor:
        """Moved by ``noise``, and kept where the threat can render them, which may be outside the region."""
        return self.project(parameters + self._stretched(noise))

    def _uniform(self, draws: Draws | None) -> Tensor:
        shape = self.lower.shape
        return self.lower.clone().uniform_() if draws is None else draws.uniform(*shape[1:]).to(self.lower)

    def _stretched(self, moves: Tensor) -> Tensor:
        """Parameters have units of their own: a move of ``eps`` takes each to its further limit."""
        return moves * self.upper.maximum(-self.lower) / (self.threat.eps or 1)
