"""The interface of every threat."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from pydantic import ModelWrapValidatorHandler, field_validator, model_serializer, model_validator
from pydantic_core import PydanticKnownError

from robustlit.errors import InputError
from robustlit.schema import Radius, Schema
from robustlit.threat.region import Region

if TYPE_CHECKING:
    from torch import Tensor

KINDS: dict[str, type[Threat]] = {}
"""The built-in threats by `threat.norm`. Each enters itself."""


class Threat(Schema):
    """What an attacker may do to (N, C, H, W) images in [0, 1]: parameters, their limits, and the images they make.

    ``Threat(...)`` gives the kind that its keys describe. A region holds every smaller one of its kind.
    """

    norm: str | None = None
    """The norm of the ball: `linf`, which is the default, or `l2`."""
    eps: Radius
    """Its size: for a ball the radius, in [0, 1] pixel units; `8/255` is accepted."""
    clip: bool = True
    """Keep perturbed images inside [0, 1]."""

    def __new__(cls, /, **given: Any) -> Self:
        return super().__new__(_kind_of(given) if cls is Threat else cls)  # type: ignore[arg-type, return-value]

    @model_validator(mode="wrap")
    @classmethod
    def _as_its_kind(cls, tree: Any, handler: ModelWrapValidatorHandler[Threat]) -> Threat:
        return _kind_of(tree).model_validate(tree) if cls is Threat and isinstance(tree, dict) else handler(tree)

    @field_validator("norm")
    @classmethod
    def _is_built_in(cls, norm: str | None) -> str | None:
        if norm not in KINDS:
            raise PydanticKnownError("literal_error", {"expected": " or ".join(map(repr, KINDS))})
        return norm

    @model_serializer
    def _with_every_setting(self) -> dict[str, Any]:
        return dict(self)

    def at(self, eps: float) -> Self:
        """The same threat at another size, unchecked, as schedules and diagnostics need."""
        return self.model_copy(update={"eps": eps})

    def includes(self, other: Threat) -> bool:
        """Whether every image that ``other`` allows is known to be allowed by this one."""
        return other.at(self.eps) == self and other.eps <= self.eps * (1 + 1e-9)

    def around(self, images: Tensor) -> Region:
        return Region(self, images, *self.limits(images))

    def limits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest (N, ...) parameters. Zeros lie between them, and leave the image unchanged."""
        raise InputError(f"threat {self} must define limits(images)")

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        """The images that these parameters make, before clipping."""
        raise InputError(f"threat {self} must define render(images, parameters)")

    def box(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """A lowest and a highest value for each pixel, which no image of the region passes."""
        raise InputError(f"threat {self} has no box(images), so nothing can be bounded over it")

    @property
    def sphere(self) -> float | None:
        """The radius of an L2 ball that holds the region, if that says more than the box does."""
        return None

    def extremes(
        self, coefficients: Tensor, images: Tensor, on_box: Callable[[], tuple[Tensor, Tensor]], *, exact: bool
    ) -> tuple[Tensor, Tensor]:
        """(G, S) bounds of (G, S, ...) linear functions over the regions of (G, ...) images, given those on the box.

        ``exact`` allows more time for the least value.
        """
        return on_box()

    def l2_per_eps(self, shape: Sequence[int]) -> float:
        """At any size, no image of this shape moves further in L2 than this many times ``eps``."""
        raise InputError(f"threat {self} has no l2_per_eps(shape), so smoothing proves nothing about it")

    def admits(self, images: Tensor) -> bool:
        """Whether the images are finite, and clipping leaves each in its own region."""
        return bool((images.isfinite() & (self.clipped(images) == images)).all())

    def clipped(self, images: Tensor) -> Tensor:
        return images.clamp(0, 1) if self.clip else images


def _kind_of(tree: dict[str, Any]) -> type[Threat]:
    return KINDS.get(str(tree.get("norm")), KINDS["linf"])
