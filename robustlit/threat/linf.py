"""The L-infinity ball: every pixel may move by up to ``eps``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from robustlit.threat.ball import Ball

if TYPE_CHECKING:
    from torch import Tensor


class Linf(Ball):
    norm: str = "linf"

    words = "L-infinity radius"
    symbol = "Linf"
    holds = ("linf", "l2")

    @model_validator(mode="after")
    def _in_pixel_units(self) -> Self:
        if self.eps >= 1:
            raise ValueError(
                f"an L-infinity eps of {self.eps:g} covers every image, as pixels lie in [0, 1]; "
                f"did you mean {self.eps:g}/255?"
            )
        return self

    def distance(self, points: Tensor, *, around: Tensor) -> Tensor:
        return (points - around).flatten(1).abs().amax(dim=1)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def l2_per_eps(self, shape: Sequence[int]) -> float:
        return math.sqrt(math.prod(shape))
