"""A study: several recipes under the same tests, as the runs that it takes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, field_validator

from robustlit.config.load import Request, Tree
from robustlit.config.schema import Config
from robustlit.errors import InputError, about
from robustlit.schema import Radius, Schema

STUDIES = "studies"
_MODELS = "models"
# Training is kept apart from the tests, so that a new test costs no new model.
_TESTS = dict.fromkeys(
    ("certify", "attack", "corruptions", "perturbations", "shifts", "metrics", "claims", "evaluation"), True
)
_UNTESTED = {"certify": {"method": "none"}, "attack": {"suite": "none"}, "checkpoints": {"count": 0}}


class StudySettings(Schema):
    recipes: tuple[str, ...] = Field(min_length=1)
    """Recipes or YAML files. Every other key of the study is laid over each of them."""
    attack_factors: tuple[Annotated[Radius, Field(gt=0)], ...] = Field((1,), min_length=1)
    """Each model is attacked at these multiples of its own `threat.eps`; `4/3` is accepted."""

    @field_validator("recipes")
    @classmethod
    def _named_apart(cls, recipes: tuple[str, ...]) -> tuple[str, ...]:
        names = [Path(recipe).stem for recipe in recipes]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two recipes are called {repeated[0]!r}")
        return recipes


class _StudyFile(Config):
    study: StudySettings


class RecipeRuns(NamedTuple):
    """One recipe's part in a study. Each run states its own ``out``."""

    name: str
    training: Config
    evaluations: dict[Path, Request]


@dataclass(frozen=True)
class Study:
    out: Path
    entries: list[RecipeRuns]

    @classmethod
    def read(cls, source: str, overrides: list[str]) -> Study:
        """Every run's config, checked before the first one starts."""
        tree = Request.read(source, overrides, folder=STUDIES).tree
        own = _StudyFile.parse({key: tree[key] for key in ("study", "out") if key in tree})
        shared = Request({key: value for key, value in tree.items() if key != "study"})
        out = Path(own.out or Path("runs", f"study-{Path(source).stem}")).expanduser()
        entries = []
        for recipe in own.study.recipes:
            defaults = Request.read(recipe).tree
            with about(recipe):
                entries.append(_entry(Path(recipe).stem, shared.config(defaults), own.study.attack_factors, out))
        return cls(out, entries)


def _entry(name: str, config: Config, factors: tuple[float, ...], out: Path) -> RecipeRuns:
    if config.method is None or config.threat is None or not (config.data.name or config.data.path):
        raise InputError("a study needs method.name, threat.eps, and data.name or data.path")
    config.method.check(config.threat)
    if config.attack.eps is not None:
        raise InputError("a study attacks at study.attack_factors, so leave out attack.eps")
    if config.corruptions.baseline == "standard":
        raise InputError("a study trains no baseline; set corruptions.baseline to a report, a checkpoint or null")
    if config.trainer.devices not in (None, 1) or config.trainer.num_nodes not in (None, 1):
        raise InputError("a study runs on one device; on more, train and evaluate its recipes singly, and compare them")

    training = config.model_dump(mode="json", exclude_unset=True, exclude={**_TESTS, "data": {"limit"}})
    tests = config.model_dump(mode="json", exclude_unset=True, exclude={"method", "optimizer", "checkpoints"})
    evaluations = {}
    for factor in factors:
        folder = out / name
        changes: Tree = {}
        if factor != 1:
            eps = float(f"{factor * config.threat.eps:.6g}")
            folder = out / f"{name}-attacked-at-{eps:g}"
            # Claims are about the recipe's own radius.
            changes = {"attack": tests.get("attack", {}) | {"eps": eps}, "claims": []}
        evaluations[folder] = Request(tests | changes | {"out": str(folder)})
        evaluations[folder].config()
    return RecipeRuns(name, Config.parse(training | _UNTESTED | {"out": out / _MODELS / name}), evaluations)
