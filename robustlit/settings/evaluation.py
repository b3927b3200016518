"""Everything that decides what an evaluation measures."""

from collections import Counter
from os import PathLike, fspath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from robustlit.errors import InputError
from robustlit.plugins import Named
from robustlit.scenario import Scenario, load_scenario
from robustlit.schema import Schema
from robustlit.settings.attack import AttackSettings
from robustlit.settings.certify import BoundsSettings, CertifySettings
from robustlit.settings.claims import Claim
from robustlit.settings.data import ShiftSettings
from robustlit.settings.metrics import MetricSettings
from robustlit.threat import NamedThreat, Threat

Location = Annotated[str, BeforeValidator(lambda value: fspath(value) if isinstance(value, PathLike) else value)]
RESERVED_SET_NAMES = ("clean", "corruptions", "perturbations")


class CorruptionSettings(Schema):
    source: Location = "none"
    """`none`, `generated`, or the folder or name of a published set."""
    family: Literal["imagenet_c", "mnist_c"] = "imagenet_c"
    """What to generate: ImageNet-C's 15 corruptions at 5 severities, or MNIST-C's 15."""
    elastic: Literal["published", "imagecorruptions"] = "published"
    """Which elastic transform to generate: ImageNet-C's, or the harsher one of the `imagecorruptions` package."""
    baseline: Location | None = None
    """What mCE is relative to: `alexnet` (the default on all of ImageNet's classes), `none`, a report or a checkpoint.
    In training, `standard` trains the same network the standard way for it."""
    measure: bool = True
    """Also certify, attack and play the scenarios on the corrupted sets."""
    sample: int = Field(100, ge=1)
    """Images of each corrupted set for those measures. Accuracy is measured on all, except under smoothing."""
    cache_mb: int = Field(1024, ge=0)
    """Memory in which generated sets are kept from one checkpoint to the next."""


class PerturbationSettings(Schema):
    source: Location = "none"
    """`none`, `generated`, or the folder or name of ImageNet-P."""


class WorkSettings(Schema):
    batch_size: int | None = Field(None, ge=1)
    """Images examined at once; chosen from their size by default, and halved when device memory runs out."""
    trials: int = Field(10_000, ge=1, le=10_000_000)
    """Games that a team plays."""
    stages: tuple[Named, ...] = ()
    """The provers and attacks to run, in this order, in place of those of `certify.method` and `attack.suite`."""


class EvaluationSettings(Schema):
    seed: int = Field(0, ge=0, lt=2**32)
    """One seed for everything."""
    threat: Threat | None = None
    """With no threat, only accuracy is measured."""
    bounds: BoundsSettings = BoundsSettings()
    certify: CertifySettings = CertifySettings()
    attack: AttackSettings = AttackSettings()
    scenario: tuple[Scenario, ...] = ()
    """A built-in name or a YAML file, a list of them, or `none`."""
    corruptions: CorruptionSettings = CorruptionSettings()
    perturbations: PerturbationSettings = PerturbationSettings()
    shifts: dict[str, ShiftSettings] = {}
    """Shifted test sets, each under a name of your choice."""
    metrics: tuple[MetricSettings, ...] = ()
    """Your own torchmetrics, measured on every set: each is `file.py:Name`, or a group of `name` and its settings."""
    claims: tuple[Claim, ...] = ()
    """Claims to judge. One that fails ends the command with status 3."""
    evaluation: WorkSettings = WorkSettings()

    @property
    def sigma(self) -> float | None:
        """The noise of the deployed classifier, if that is a smoothed one."""
        return self.certify.sigma if self.certify.method in ("auto", "smoothing") else None

    def for_curves(self, sample: int) -> Self:
        """The same measures made cheap: PGD, one radius, and on corrupted sets only accuracy."""
        suite = self.attack.suite if self.attack.suite in ("none", "fgsm") else "pgd"
        # Under smoothing even accuracy is costly, and the corrupted sets' sample limits it.
        corruptions = {"sample": max(sample // 10, 1), "measure": False}
        changes = {
            "certify": self.certify.model_copy(update={"radii": (), "stop_early": True}),
            "attack": AttackSettings(suite=suite, eps=self.attack.eps),
            "corruptions": self.corruptions.model_copy(update=corruptions),
            "perturbations": PerturbationSettings(),
            "evaluation": self.evaluation.model_copy(update={"stages": ()}),
        }
        return self.model_copy(update=changes)

    @property
    def why_unproved(self) -> str:
        """Why no built-in prover takes the threat; empty if one does, or if no proof is wanted."""
        threat = None if self.certify.method == "none" else self.threat
        return threat.why_unprovable(smoothed=bool(self.sigma)) if threat else ""

    def with_threat_imported(self) -> Self:
        """With the code of a user's threat, which this runs: only for a name that the user has just given.

        A claim about that threat gets the defaults of its settings, and imports nothing itself.
        """
        if not isinstance(self.threat, NamedThreat):
            return self
        threat, claims = self.threat.imported(), list(self.claims)
        for place, claim in enumerate(claims):
            if isinstance(claim.threat, NamedThreat) and claim.threat.name == threat.name:
                claims[place] = claim.model_copy(update={"threat": claim.threat.built_as(type(threat))})
        return self.model_copy(update={"threat": threat, "claims": tuple(claims)})

    @field_validator("scenario", mode="before")
    @classmethod
    def _load_scenarios(cls, given: Any) -> list[Any]:
        if given is None or given == "none":
            return []
        entries = given if isinstance(given, list | tuple) else [given]
        return [load_scenario(fspath(entry)) if isinstance(entry, str | PathLike) else entry for entry in entries]

    @field_validator("metrics", mode="before")
    @classmethod
    def _one_or_more(cls, given: Any) -> Any:
        return given if isinstance(given, list | tuple) else [given]

    @field_validator("scenario")
    @classmethod
    def _named_apart(cls, scenarios: tuple[Scenario, ...]) -> tuple[Scenario, ...]:
        for name, count in Counter(scenario.name for scenario in scenarios).items():
            if count > 1:
                raise ValueError(f"two scenarios are called {name!r}")
        return scenarios

    @field_validator("shifts")
    @classmethod
    def _usable_names(cls, shifts: dict[str, ShiftSettings]) -> dict[str, ShiftSettings]:
        for name in shifts:
            check_set_name(name)
        return shifts

    @model_validator(mode="after")
    def _claims_name_metrics(self) -> Self:
        """With metrics of the user's own, this waits until they are made."""
        for number, claim in enumerate(() if self.metrics else self.claims):
            if claim.slip:
                raise ValueError(f"claims.{number}: {claim.slip}")
        return self

    @model_validator(mode="after")
    def _threat_is_there(self) -> Self:
        needs_threat = {
            "scenario": self.scenario,
            "attack.eps": self.attack.eps is not None,
            "attack.custom": self.attack.custom,
            "certify.radii": self.certify.radii,
            "evaluation.stages": self.evaluation.stages,
        }
        if self.evaluation.stages and (self.certify.method, self.attack.suite) != ("auto", "pgd"):
            raise ValueError("evaluation.stages replaces certify.method and attack.suite; leave those two out")
        if self.threat is None:
            for key in filter(needs_threat.get, needs_threat):
                raise ValueError(f"{key} needs a threat; set threat.eps")
            return self
        for key, radius in [("attack.eps", self.attack.eps or 0), *(("certify.radii", r) for r in self.certify.radii)]:
            self.threat.parse(dict(self.threat.at(radius)), source=key)
        return self


def check_set_name(name: str) -> None:
    """A set's name starts its keys and names its file of results."""
    if name in RESERVED_SET_NAMES or not name or not all(letter.isalnum() or letter in "_-. " for letter in name):
        raise InputError(
            f"a shift cannot be called {name!r}: use letters, digits, '_', '-' and '.', "
            f"and none of {', '.join(RESERVED_SET_NAMES)}"
        )
