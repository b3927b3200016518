"""The training methods and their options. Schedules are shares of the run, so they follow its length."""

from math import ceil
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, Union, get_origin

from pydantic import Discriminator, Field, Tag, model_validator

from robustlit.errors import InputError
from robustlit.plugins import Named, is_reference
from robustlit.schema import Radius, Schema, Share, tag_of
from robustlit.settings.optimizer import OptimizerSettings
from robustlit.threat import Threat

FEWEST_EPOCHS = 20
MOST_EPOCHS = 150

METHODS: dict[str, type["Method"]] = {}
"""The built-in ones by name: each class in this file that has one."""

Steps = Annotated[int, Field(ge=1, description="Steps of the attack.")]
BetaStart = Annotated[Share, Field(description="The weight of the CROWN-IBP bound, against IBP, when the ramp starts.")]
BetaEnd = Annotated[Share, Field(description="The weight of the CROWN-IBP bound once the radius is full.")]


class Method(Schema):
    name: str = ""

    needs_threat: ClassVar[bool] = False
    needs_scenario: ClassVar[bool] = False
    usual_steps: ClassVar[int] = 600
    """How many optimiser steps the method needs on a small set."""
    usual_lr: ClassVar[float] = 2e-3
    usual_schedule: ClassVar[str] = "cosine"

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if cls.__module__ == __name__ and get_origin(cls.model_fields["name"].annotation) is Literal:
            METHODS[tag_of(cls)] = cls

    def default_epochs(self, images: int, batch_size: int) -> int:
        """Epochs for a training set of this size; ``batch_size`` counts the images of a step on all devices."""
        return min(max(ceil(self.usual_steps / ceil(images / batch_size)), FEWEST_EPOCHS), MOST_EPOCHS)

    def complete(self, optimizer: OptimizerSettings) -> OptimizerSettings:
        """The optimiser's settings, with this method's defaults in the fields that were left open."""
        kind = optimizer.kind or "adam"
        lr = 0.05 if kind == "sgd" else self.usual_lr
        defaults = {"kind": kind, "lr": lr, "weight_decay": 0.0, "schedule": self.usual_schedule, "clip": 10.0}
        return OptimizerSettings.model_validate(defaults | {"momentum": 0.9} | optimizer.model_dump(exclude_none=True))

    def check(self, threat: Threat | None) -> None:
        """Refuse a threat that the method cannot train for."""
        if self.needs_threat and threat is None:
            raise InputError(f"method {self.name} needs a threat: set threat.eps")

    def noise(self, threat: Threat | None) -> float | None:
        """The deviation of the training noise; None for a method that adds none."""
        return None


class Standard(Method):
    """Cross-entropy on clean images."""

    name: Literal["standard"] = "standard"


class NoiseMethod(Method):
    sigma: Radius | None = Field(None, gt=0)
    """The deviation of the noise, in pixel units. Defaults to `threat.eps`."""

    usual_steps: ClassVar[int] = 1000

    def check(self, threat: Threat | None) -> None:
        super().check(threat)
        self.noise(threat)

    def noise(self, threat: Threat | None) -> float:
        if sigma := self.sigma or (threat.eps if threat else None):
            return sigma
        raise InputError(f"method {self.name} needs a noise level: set method.sigma, or a threat.eps above 0")


class RampedMethod(Method):
    warmup: Share = 0.05
    """The share of the run that trains on clean images first."""
    ramp: Share = 0.45
    """The share of the run, after the warm-up, over which the radius grows from 0."""
    eps_factor: float = Field(1.0, gt=0)
    """Train at this multiple of `threat.eps`."""

    needs_threat: ClassVar[bool] = True
    usual_steps: ClassVar[int] = 2000
    usual_schedule: ClassVar[str] = "late_cosine"

    @model_validator(mode="after")
    def _reaches_the_radius(self) -> Self:
        if self.warmup >= 1 or self.warmup + self.ramp > 1 + 1e-9:
            raise ValueError(f"warmup ({self.warmup:g}) and ramp ({self.ramp:g}) leave no time at the full radius")
        return self


class GaussianNoise(NoiseMethod):
    """Cross-entropy under Gaussian noise, for randomized smoothing (Cohen et al., 2019)."""

    name: Literal["gaussian_noise"] = "gaussian_noise"


class SmoothAdv(NoiseMethod, RampedMethod):
    """Adversarial training of the smoothed classifier (Salman et al., 2019)."""

    name: Literal["smoothadv"] = "smoothadv"
    draws: int = Field(2, ge=1)
    """Noisy copies of each image."""
    steps: Steps = 2

    needs_threat: ClassVar[bool] = True


class Consistency(NoiseMethod):
    """Gaussian noise, with a penalty where noisy copies of an image disagree (Jeong and Shin, 2020)."""

    name: Literal["consistency"] = "consistency"
    draws: int = Field(2, ge=2)
    """Noisy copies of each image."""
    weight: float = Field(5.0, ge=0)
    """The weight of their disagreement (lambda)."""
    entropy: float = Field(0.5, ge=0)
    """The weight of the entropy of their mean prediction (eta)."""


class Adversarial(RampedMethod):
    """Cross-entropy on images attacked with PGD (Madry et al., 2018)."""

    name: Literal["adversarial"] = "adversarial"
    steps: Steps = 7

    usual_steps: ClassVar[int] = 1000


class GroupMethod(RampedMethod):
    ramp: Share = 0.25
    """The share of the run, after the warm-up, over which the radius grows from 0."""
    fill: Share = 0.5
    """Add source images to each batch until they number this share of `data.batch_size`."""
    target_weight: float = Field(3.0, gt=0)
    """How many times an image of a target class counts in the cross-entropy."""
    target_margin: float = Field(1.0, ge=0)
    """Training sees the targets' logits lowered by this much. More buys accuracy on targets, and costs robustness."""

    needs_scenario: ClassVar[bool] = True


class GroupAdversarial(GroupMethod):
    """Cross-entropy, and a penalty on attacked source images that near their targets (after Lin et al., 2024)."""

    name: Literal["group_adversarial"] = "group_adversarial"
    steps: Steps = 7
    weight: float = Field(3.0, ge=0)
    """The weight of the penalty."""
    penalty: Literal["likelihood", "mdtrain"] = "likelihood"
    """`likelihood` is -log P(no target). `mdtrain` is the paper's hinge, on images attacked with MDMUL."""
    nudge: Share = 0.4
    """The cross-entropy's images get one untargeted attack step, within this share of the radius."""

    usual_steps: ClassVar[int] = 1000


class CrownIbp(RampedMethod):
    """Cross-entropy on margins bounded by a mix of CROWN-IBP and IBP (Zhang et al., 2020)."""

    name: Literal["crown_ibp"] = "crown_ibp"
    initialise: bool = False
    """Draw new weights that keep intervals from growing with depth, as `ibp` does."""
    kappa_start: Share = 1.0
    """The weight of the clean loss when the ramp starts."""
    kappa_end: Share = 0.0
    """The weight of the clean loss once the radius is full."""
    beta_start: BetaStart = 1.0
    beta_end: BetaEnd = 0.0
    loss_fusion: bool | None = None
    """Bound the loss itself, at a cost that does not grow with the classes. By default, above 20 classes."""


class CrownIbpDecoys(CrownIbp):
    """CROWN-IBP that learns to leave scrambled images uncertified, so that fewer mistakes under shift are certified."""

    name: Literal["crown_ibp_decoys"] = "crown_ibp_decoys"  # type: ignore[assignment]
    decoys: tuple[dict[str, Any], ...] = Field(({"name": "RandomGridShuffle", "grid": [4, 4], "p": 1},), min_length=1)
    """An albumentations pipeline that destroys an image's class. By default it shuffles 4x4 tiles."""
    share: float = Field(0.125, gt=0, le=1)
    """Decoys added to each batch, as a share of its size."""
    weight: float = Field(0.2, ge=0)
    """The weight of the penalty on them."""
    margin: float = Field(1.0, ge=0)
    """A decoy is penalised until its bound misses a certificate by this much, in logits."""


class Ibp(RampedMethod):
    """Interval bounds, with the initialisation and warm-up regularisers of Shi et al. (2021)."""

    name: Literal["ibp"] = "ibp"
    initialise: bool = True
    """Draw new weights that keep intervals from growing with depth. Turn off to start from trained weights."""
    regulariser: float = Field(0.5, ge=0)
    """The weight of the tightness and ReLU-balance terms, which fade out over the ramp."""
    tolerance: float = Field(0.5, gt=0, le=1)
    """The ratio below which those terms apply (tau)."""


class Dual(RampedMethod):
    """Cross-entropy on margins bounded by the convex outer polytope (Wong and Kolter, 2018)."""

    name: Literal["dual"] = "dual"

    usual_steps: ClassVar[int] = 600


class MtlIbp(RampedMethod):
    """A weighted sum of the adversarial and the IBP loss (De Palma et al., 2024)."""

    name: Literal["mtl_ibp"] = "mtl_ibp"
    alpha: Share = 0.4
    """The weight of the IBP loss."""
    steps: Steps = 1


class Sabr(RampedMethod):
    """The IBP loss of a small box around an adversarial point (Müller et al., 2023)."""

    name: Literal["sabr"] = "sabr"
    subselection: float = Field(0.6, gt=0, le=1)
    """The radius of the small box, as a share of the full one (lambda)."""
    steps: Steps = 4


class GroupCertified(GroupMethod):
    """Clean cross-entropy, and a penalty on the bounds of the scenario's (source, target) margins alone."""

    name: Literal["group_certified"] = "group_certified"
    weight: float = Field(1.0, ge=0)
    """The weight of the penalty once the radius is full."""
    beta_start: BetaStart = 0.0
    beta_end: BetaEnd = 0.0


class OwnMethod(Method, Named):
    """A `RobustModule` of your own, also as `module:Name`. The other keys under `method` are its settings."""

    name: str = "file.py:Name"


def _tag(method: Any) -> Any:
    name = method.get("name") if isinstance(method, dict) else getattr(method, "name", None)
    return tag_of(OwnMethod) if is_reference(name) else name


if TYPE_CHECKING:
    MethodSettings = Method
else:
    _TAGGED = tuple(Annotated[method, Tag(tag_of(method))] for method in (*METHODS.values(), OwnMethod))
    MethodSettings = Annotated[Union[_TAGGED], Discriminator(_tag)]  # noqa: UP007
