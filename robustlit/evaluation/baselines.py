"""The errors that mCE is relative to."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from torch import nn

from robustlit.errors import InputError
from robustlit.evaluation.pooling import NamedBaseline
from robustlit.evaluation.report import Findings, Report
from robustlit.evaluation.sets import EvaluationSets
from robustlit.metrics import ALEXNET, Baseline
from robustlit.models import load_model

FIRST_WNID = "n01440764"
IMAGENET_CLASSES = 1000


class Unmeasured(NamedTuple):
    """A network whose errors are still to be measured."""

    name: str
    network: nn.Module


def choose(name: str | None, suite: EvaluationSets) -> NamedBaseline | Unmeasured | None:
    """What ``corruptions.baseline`` names. For ``standard``, training supplies the network later."""
    if not suite.corrupted or name in ("none", "standard"):
        return None
    if name is None and suite.covered < IMAGENET_CLASSES:  # AlexNet's errors are over all, and differ widely by class
        return None
    if name is None or name == "alexnet":
        if suite.family == "imagenet_c" and is_imagenet(suite):
            if (maker := suite.corrupted[0].maker) is None or maker.elastic == "published":
                return NamedBaseline("alexnet", ALEXNET)
            if name:
                raise InputError("corruptions.baseline: AlexNet's errors hold for corruptions.elastic=published only")
        if name is None:
            return None
        raise InputError(
            "corruptions.baseline: AlexNet's errors hold for ImageNet only; name a report or a checkpoint, or none"
        )
    if not names_checkpoint(name):
        return from_report(Report.read(Path(name)), suite, name=name)
    clean = suite.clean.images
    loaded = load_model(name, shape=clean.shape, classes=len(clean.classes))
    if loaded.card.classes not in (None, clean.classes) or loaded.card.shape not in (None, clean.shape):
        raise InputError(f"corruptions.baseline: {name} has other classes or another input size")
    return Unmeasured(name, loaded.network)


def names_checkpoint(name: str | None) -> bool:
    if name is None or name in ("none", "alexnet", "standard"):
        return False
    return not (Path(name).is_dir() or Path(name).suffix.lower() == ".json")


def is_imagenet(suite: EvaluationSets) -> bool:
    images = suite.clean.images
    published = suite.family == "imagenet_c" and not suite.corrupted[0].maker
    named = images.classes[0] == FIRST_WNID or getattr(images.read, "imagenet", False)
    shifted = images.competing is not None or images.origin.get("name") == "imagenet_sketch"
    return len(images.classes) == IMAGENET_CLASSES and not shifted and (published or named)


def from_report(report: Findings, suite: EvaluationSets, *, name: str) -> NamedBaseline:
    """The report must be of the same corruptions of the same images, though it may be of another sample."""
    tables: list[dict[str, dict[int, float]]] = [defaultdict(dict) for _ in range(3)]
    for named in suite.corrupted:
        assert named.corruption
        if named.name not in report.sets:
            raise InputError(f"corruptions.baseline: {name} has no results for {named.name}")
        if report.sets[named.name].digest != named.digest:
            raise InputError(f"corruptions.baseline: {name} was measured on other images than this {named.name}")
        accuracy = report.metrics[f"{named.name}/accuracy"]
        low, high = accuracy.interval or (accuracy.value, accuracy.value)
        for table, share in zip(tables, (accuracy.value, high, low), strict=True):
            table[named.corruption.name][named.corruption.severity] = 1 - share
    # The clean error of the images that the corrupted ones came from, which under smoothing are a sample.
    first = suite.corrupted[0].name
    clean_accuracy = report.metrics[f"{first}/accuracy"].value + report.metrics[f"{first}/drop"].value
    errors, *ends = (Baseline(table, 1 - clean_accuracy) for table in tables)
    return NamedBaseline(name, errors, tuple(ends))
