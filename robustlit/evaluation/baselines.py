"""The errors that mCE is relative to."""

from collections import defaultdict
from pathlib import Path

from robustlit.errors import InputError
from robustlit.evaluation.pooling import NamedBaseline
from robustlit.evaluation.report import Report
from robustlit.evaluation.suite import Suite
from robustlit.metrics import ALEXNET, Baseline

FIRST_WNID = "n01440764"


def is_imagenet(suite: Suite) -> bool:
    images = suite.clean.images
    published = suite.family == "imagenet_c" and not suite.corrupted[0].maker
    named = images.classes[0] == FIRST_WNID or getattr(images.read, "imagenet", False)
    return len(images.classes) == 1000 and images.competing is None and (published or named)


def alexnet(suite: Suite) -> NamedBaseline:
    if not (is_imagenet(suite) and suite.family == "imagenet_c"):
        raise InputError(
            "corruptions.baseline: AlexNet's errors hold for ImageNet only; name a report or a checkpoint, or none"
        )
    return NamedBaseline("alexnet", ALEXNET)


def names_report(baseline: str) -> bool:
    path = Path(baseline)
    return path.is_dir() or path.suffix.lower() == ".json"


def from_report(report: Report, suite: Suite, *, name: str) -> NamedBaseline:
    """The report must be of the same corruptions of the same images, though it may be of another sample."""
    errors: dict[str, dict[int, float]] = defaultdict(dict)
    for named in suite.corrupted:
        assert named.corruption
        if named.name not in report.sets:
            raise InputError(f"corruptions.baseline: {name} has no results for {named.name}")
        if report.sets[named.name].digest != named.digest:
            raise InputError(f"corruptions.baseline: {name} was measured on other images than this {named.name}")
        errors[named.corruption.name][named.corruption.severity] = 1 - report.metrics[f"{named.name}/accuracy"].value
    # The clean error of the images that the corrupted ones came from, which under smoothing are a sample.
    first = suite.corrupted[0].name
    clean_accuracy = report.metrics[f"{first}/accuracy"].value + report.metrics[f"{first}/drop"].value
    return NamedBaseline(name, Baseline(errors, 1 - clean_accuracy))
