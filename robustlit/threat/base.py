"""The interface of every threat."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, ModelWrapValidatorHandler, field_validator, model_serializer, model_validator
from pydantic_core import PydanticKnownError

from robustlit.errors import InputError
from robustlit.schema import Radius, Schema
from robustlit.threat.region import Region
from robustlit.threat.users import code_of, threat_class

if TYPE_CHECKING:
    from torch import Tensor

_KINDS: list[type[Threat]] = []
"""The threats that this package's files define."""


class Threat(Schema):
    """What an attacker may do to (N, C, H, W) images in [0, 1]: parameters, their limits, and the images they make.

    ``Threat(...)`` gives the kind that its keys describe. A subclass defines ``limits`` and ``render``, and to be
    proved, ``enclose`` or ``l2_per_eps``. At size 0 nothing changes, and each size allows all that a smaller one does.
    """

    norm: str | None = None
    """The norm of the ball: `linf`, which is the default, or `l2`."""
    eps: Radius
    """The threat's size. For a ball it is the radius, in [0, 1] pixel units; `8/255` is accepted."""
    clip: bool = True
    """Keep perturbed images inside [0, 1]."""
    name: str | None = Field(None, repr=False)
    """Your own threat in place of a ball, as `file.py:Name` or `module:Name`. Further keys are its own settings."""
    code: str | None = Field(None, repr=False)
    """Filled in for your own threat: a hash of its source, which tells it from another of the same name."""

    words: ClassVar[str] = ""

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        if cls.__module__.startswith(f"{__package__}."):
            _KINDS.append(cls)
        elif issubclass(cls, tuple(_KINDS)):
            raise InputError(f"threat {cls.__name__} must extend robustlit.Threat, and not a built-in kind")
        elif taken := {*cls.__annotations__} & {*cls.model_fields} & {*vars(Threat), "norm", "name", "code"}:
            raise InputError(f"threat {cls.__name__} cannot have a setting called {min(taken)!r}, which Threat uses")

    def __new__(cls, /, **given: Any) -> Self:
        # Unlike parsing, a call that names code is the user's own.
        kind = cls if cls is not Threat else threat_class(given["name"], cls) if given.get("name") else _kind_of(given)
        return super().__new__(kind)  # type: ignore[arg-type, return-value]

    @classmethod
    def answers_to(cls, keys: Mapping[str, Any]) -> bool:
        """Whether the keys of a config describe this built-in kind."""
        return str(keys.get("norm")) == cls.model_fields["norm"].default

    @model_validator(mode="wrap")
    @classmethod
    def _as_its_kind(cls, tree: Any, handler: ModelWrapValidatorHandler[Threat]) -> Threat:
        if isinstance(tree, dict) and cls is Threat:
            return _kind_of(tree).model_validate(tree)
        if isinstance(tree, dict) and cls not in _KINDS:
            tree = tree | {"name": tree.get("name") or f"{cls.__module__}:{cls.__name__}", "code": code_of(cls, Threat)}
        threat = handler(tree)
        if threat.norm and (threat.name or threat.code):
            raise ValueError("your own threat, with a name and code, takes the place of a ball, so it has no norm")
        return threat

    @field_validator("norm")
    @classmethod
    def _is_built_in(cls, norm: str | None) -> str | None:
        known = list(filter(None, (kind.model_fields["norm"].default for kind in _KINDS)))
        if norm not in (None, *known):
            raise PydanticKnownError("literal_error", {"expected": " or ".join(map(repr, known))})
        return norm

    @model_serializer
    def _with_every_setting(self) -> dict[str, Any]:
        return {key: value for key, value in self if key not in Threat.model_fields or value is not None}

    def __eq__(self, other: object) -> bool:
        """A threat equals its saved form, and its code may be kept anywhere."""
        if not isinstance(other, Threat):
            return NotImplemented
        ours, theirs = (threat.model_dump(mode="json") | {"name": threat.title} for threat in (self, other))
        return ours == theirs

    def __hash__(self) -> int:
        return hash((self.title, self.eps))

    def __str__(self) -> str:
        saved = self.model_dump(mode="json")
        own = [f"{key}={saved[key]}" for key in saved if key not in Threat.model_fields]
        details = ", ".join([*own, f"code {self.code[:8]}"] if self.code else own)
        text = f"{self.measure} {self.size}{'' if self.clip else ', unclipped'}{details and f' ({details})'}"
        return "".join(filter(str.isprintable, text))

    @property
    def title(self) -> str:
        return (self.name or type(self).__name__).rpartition(":")[2]

    @property
    def measure(self) -> str:
        """What ``eps`` is, such as "L2 radius"."""
        return self.words or f"{self.title} size"

    @property
    def size(self) -> str:
        """``eps`` as it was probably typed."""
        steps = self.eps * 255
        in_steps = abs(steps - round(steps)) < 1e-6 and round(self.eps, 6) != self.eps
        return f"{round(steps)}/255" if in_steps else f"{self.eps:.6g}"

    def at(self, eps: float) -> Self:
        """The same threat at another size, unchecked, as schedules and diagnostics need."""
        return self.model_copy(update={"eps": eps})

    def includes(self, other: Threat) -> bool:
        """Whether every image that ``other`` allows is known to be allowed by this one."""
        return other.at(self.eps) == self and other.eps <= self.eps * (1 + 1e-9)

    def limits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest (N, ...) parameters. Zeros lie between them, and leave the image unchanged."""
        raise InputError(f"threat {self.title} must define limits(images)")

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        """The images that these parameters make, before clipping."""
        raise InputError(f"threat {self.title} must define render(images, parameters)")

    def enclose(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """A lowest and a highest value for each pixel, which no rendered image passes."""
        raise InputError(self.why_unprovable())

    def l2_per_eps(self, shape: Sequence[int]) -> float:
        """At any size, no image of this (C, H, W) moves further in L2 than this many times ``eps``."""
        raise InputError(self.why_unprovable(smoothed=True))

    def why_unprovable(self, *, smoothed: bool = False) -> str:
        """Why bounds, or smoothing, can prove nothing about this threat; empty if they can."""
        needed, prover = ("l2_per_eps", "smoothing needs") if smoothed else ("enclose", "bounds need")
        defined = getattr(type(self), needed) is not getattr(Threat, needed)
        return "" if defined else f"the threat {self.title} does not define {needed}, which {prover}"

    def around(self, images: Tensor) -> Region:
        """What a search may move in. A subclass's promises are first tried on these images."""
        from robustlit.threat.audit import audited_region

        return audited_region(self, images)

    def box(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest value of each pixel: exact for L-infinity, and otherwise an enclosure."""
        self.audit(images)
        lower, upper = self.enclose(images.clone() if self.name else images)  # a user's code may write in place
        return self.clipped(lower.to(images)), self.clipped(upper.to(images))

    def audit(self, images: Tensor) -> None:
        """For provers: a user's ``enclose`` or ``l2_per_eps`` that is too small would make false proofs."""
        if self.name:
            self.around(images)

    def centred_box(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The same box, by its centre and its radius."""
        lower, upper = self.box(images)
        return (upper + lower) / 2, ((upper - lower) / 2).clamp_min(0)

    @property
    def sphere(self) -> float | None:
        """The radius of an L2 ball that holds the region, if that says more than the box does."""
        return None

    def extremes(
        self, coefficients: Tensor, images: Tensor, on_box: Callable[[], tuple[Tensor, Tensor]], *, exact: bool
    ) -> tuple[Tensor, Tensor]:
        """(G, S) bounds of (G, S, ...) linear functions over the regions of (G, ...) images, given those on the box.

        Only a threat with a ``sphere`` is asked. ``exact`` allows more time for the least value.
        """
        return on_box()

    def admits(self, images: Tensor) -> bool:
        """Whether the images are finite, and clipping leaves each in its own region."""
        return bool((images.isfinite() & (self.clipped(images) == images)).all())

    def clipped(self, images: Tensor) -> Tensor:
        return images.clamp(0, 1) if self.clip else images


def _kind_of(keys: Mapping[str, Any]) -> type[Threat]:
    """The keys beside a name are that threat's own. Those that describe no kind go to the default, to be judged."""
    readings = ({"name": keys.get("name")}, keys, {"norm": "linf"})
    return next(kind for reading in readings for kind in _KINDS if kind.answers_to(reading))
