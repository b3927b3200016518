"""What makes one run the same as another: its settings, and the content of whatever they name."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from pydantic import BaseModel, Field
from torch import nn

from robustlit.config import Config
from robustlit.data import ImageSet, TrainingSets
from robustlit.errors import InputError
from robustlit.evaluation.assembly import versions
from robustlit.evaluation.baselines import Unmeasured
from robustlit.evaluation.evaluator import Evaluator
from robustlit.evaluation.sets import NamedSet, short_hash
from robustlit.models import LoadedModel, weights_digest
from robustlit.plugins.importing import code_behind, is_reference
from robustlit.plugins.user_code import digest_of_definitions, digest_of_robustlit
from robustlit.settings.evaluation import EvaluationSettings

Hashes = dict[str, str]
"""Each under the words that a message calls it by."""

# These change how a run is carried out or mirrored, and none of its results.
_INCIDENTAL = (
    *("out", "overwrite", "wandb", "trainer.logger", "trainer.enable_progress_bar", "corruptions.cache_mb"),
    *("data.workers", "data.download", "shifts.*.download", "data.held_out"),
)
# These say where something is. What counts is the content that is found there.
_FILES = ("data.path", "shifts.*.path", "corruptions.source", "corruptions.baseline", "perturbations.source")
# Where these name a user's code, the same holds. The first kind decides the weights, and the second the figures.
_TRAINING_CODE = ("model.factory", "model.name", "method.name", "threat.name", "trainer.callbacks.*.name")
_ATTACK_CODE = ("attack.custom.*", "attack.custom.*.name", "evaluation.stages.*.name")
_MEASURING_CODE = (*_ATTACK_CODE, "threat.name", "metrics.*.name")
_CODE = (*_TRAINING_CODE, *_MEASURING_CODE, "data.name", "shifts.*.name")
_PLACES = (*_FILES, "data.root", "shifts.*.root", "claims.*.data")


class Identity(BaseModel):
    """As it is kept in the run folder."""

    config: dict[str, Any]
    trains: bool
    model: Hashes
    """What the model is, or is trained from."""
    tests: Hashes
    """What it is measured on."""
    code: Hashes
    """The user's code that the figures come from."""
    software: str = Field(default_factory=lambda: short_hash(digest_of_robustlit(), versions()))

    def difference(self, other: Self) -> str | None:
        """Why ``other`` is a different run; None if it is this one, which may still have to be measured again."""
        if self.trains != other.trains:
            return "it is a training" if other.trains else "it is an evaluation"
        if key := changed_setting(self.config, other.config):
            return f"{key} is not the same"
        moved = changed_setting(self.config, other.config, places=True)
        # Another release may read or corrupt the same files differently, and that must not cost a training.
        upgraded = self.software != other.software
        name = _changed(self.model, other.model)
        name = name or (None if upgraded and not moved else _changed(self.tests, other.tests))
        name = name or (moved and _changed(self.code, other.code))
        return f"{name} changed" if name else None

    def measures_alike(self, other: Self) -> bool:
        return self.software == other.software and not _changed(self.code, other.code)


@dataclass(frozen=True)
class Run:
    identity: Identity
    sets: Sequence[NamedSet]
    reads: Sequence[Path]
    """The files and folders that it is given."""
    released_inputs: Sequence[object]
    """What release 0.1 hashed, beside the config and the sets, to know its own folder."""

    @classmethod
    def of_training(cls, config: Config, sets: TrainingSets, network: nn.Module, evaluator: Evaluator) -> Self:
        saved = config.model_dump(mode="json", exclude={"overwrite"})
        model = {
            "the training images": short_hash(*map(_content, sets)),
            "the network's layers": short_hash(
                [type(layer).__name__ for layer in network.modules() if config.model.code],
                [(name, tuple(tensor.shape)) for name, tensor in network.named_parameters()],
            ),
            **_code_under(_TRAINING_CODE, saved),
        }
        code = _code_under(_MEASURING_CODE, saved)
        identity = Identity(config=saved, trains=True, model=model, tests=_tests(evaluator), code=code)
        return cls(identity, evaluator.suite.sets, _reads(saved), [sets.train.digest(), sets.train.labels.tolist()])

    @classmethod
    def of_evaluation(
        cls, config: EvaluationSettings, loaded: LoadedModel, evaluator: Evaluator, *, others: Sequence[str] = ()
    ) -> Self:
        """``others`` are the further checkpoints of the model's run."""
        model = {"the weights": short_hash(loaded.sha256, [Path(other).name for other in others])}
        layers = list(loaded.network.modules())
        held = [value for layer in layers for value in vars(layer).values() if callable(value)]
        # Where nothing shows what the code is, no earlier work is taken for this run's.
        code = {"the network's classes": digest_of_definitions([*map(type, layers), *held]) or uuid4().hex}
        saved = config.model_dump(mode="json", exclude={"method", "optimizer", "checkpoints", "overwrite"})
        code |= _code_under((*_MEASURING_CODE, "model.factory", "model.name"), saved)
        identity = Identity(config=saved, trains=False, model=model, tests=_tests(evaluator), code=code)
        released = [loaded.sha256, list(others) if isinstance(config, Config) else _attack_names(evaluator)]
        return cls(identity, evaluator.suite.sets, _reads(saved, loaded.source, *others), released)


def changed_setting(config: Mapping[str, Any], other: Mapping[str, Any], *, places: bool = False) -> str | None:
    """A key that matters in which two saved configs differ. Those that say where things are count with ``places``."""
    ignored = _INCIDENTAL if places else _INCIDENTAL + _PLACES
    try:  # parsing gives a config from an earlier release the keys that came later
        ours, theirs = (_flat(Config.parse(tree).model_dump(mode="json")) for tree in (config, other))
    except InputError:
        return None if config == other else "the config"
    if not places:
        ours, theirs = (flat | dict.fromkeys(_references(_CODE, flat), "code") for flat in (ours, theirs))
    keys = (key for key in ours | theirs if ours.get(key) != theirs.get(key) and not _is_among(key, ignored))
    return next(map(".".join, keys), None)


def _flat(tree: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
    def leaves(node: Any, key: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
        if not isinstance(node, Mapping | list):
            yield key, node
            return
        for part, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from leaves(child, (*key, str(part)))

    return dict(leaves(tree, ()))


def _is_among(key: tuple[str, ...], patterns: Iterable[str]) -> bool:
    """Whether the key is, or lies under, one of these."""
    return any(
        len(key) >= len(parts) and all(wanted in ("*", part) for wanted, part in zip(parts, key, strict=False))
        for parts in (pattern.split(".") for pattern in patterns)
    )


def _changed(ours: Hashes, theirs: Hashes) -> str | None:
    """Only what both have counts: code need not read the same files each time, as when it fills a cache."""
    return next((name for name in ours if theirs.get(name, ours[name]) != ours[name]), None)


def _reads(config: Mapping[str, Any], *sources: str) -> list[Path]:
    settings = [(key, value) for key, value in _flat(config).items() if value]
    places = [*sources, *(value for key, value in settings if _is_among(key, _FILES))]
    used = list(map(code_behind, _references(_CODE, dict(settings)).values()))
    files = [*(Path(place).expanduser() for place in places), *(file for c in used for file in c.sources | c.opened)]
    return list(filter(os.path.exists, files))


def _content(images: ImageSet) -> str:
    return short_hash(images.digest(images.indices), images.classes, images.indices.tolist(), images.labels.tolist())


def _references(patterns: Sequence[str], flat: Mapping[tuple[str, ...], Any]) -> dict[tuple[str, ...], str]:
    """Only the very keys count: below them are the settings of that code."""
    depths = {pattern: pattern.count(".") + 1 for pattern in patterns}
    return {
        key: value
        for key, value in flat.items()
        if is_reference(value) and _is_among(key, [pattern for pattern in depths if depths[pattern] == len(key)])
    }


def _code_under(patterns: Sequence[str], config: Mapping[str, Any]) -> Hashes:
    hashes: Hashes = {}
    for key, reference in _references(patterns, _flat(config)).items():
        code = code_behind(reference)
        title = "the network's code" if key[0] == "model" else f"the code of {'.'.join(key).removesuffix('.name')}"
        hashes[title] = short_hash(code.digest, reference.rpartition(":")[2])
        hashes |= {os.path.relpath(file, code.folder): digest for file, digest in code.opened.items()}
    return hashes


def _tests(evaluator: Evaluator) -> Hashes:
    suite, baseline, sequences = evaluator.suite, evaluator.baseline, evaluator.sequences
    videos = sequences and {name: _content(found) for name, found in sequences.published.items()}
    errors = weights_digest(baseline.network) if isinstance(baseline, Unmeasured) else baseline and baseline.errors
    trained = evaluator.plan.settings.corruptions.baseline == "standard"
    return {
        "the test images": short_hash(suite.clean.images.classes, {s.name: s.fingerprint for s in suite.sets}, videos),
        "the baseline": short_hash(trained, errors),
        "the custom attacks": short_hash(_attack_names(evaluator)),
    }


def _attack_names(evaluator: Evaluator) -> list[str]:
    return [getattr(own, "__name__", type(own).__name__) for own in evaluator.plan.custom_attacks]
