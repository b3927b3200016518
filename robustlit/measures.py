"""A measured value, and the one table of what each built-in metric is called, which way is better and how it reads."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator

from robustlit.schema import Schema

_UNITS = ("percent", "proved", "points", "score")


class Estimate(NamedTuple):
    value: float
    """A fraction: an mCE of 76.7 is 0.767. NaN where there is no image, which no report holds."""
    n: int
    """The number of images behind it."""
    interval: tuple[float, float] | None = None
    """95% confidence, for the sampling of images."""


def _known_format(text: str) -> str:
    if text not in (*_UNITS, *(f".{decimals}f" for decimals in range(10))):
        raise ValueError(f"a format is one of {', '.join(_UNITS)}, or decimals such as .3f, and not {text!r}")
    return text


Format = Annotated[str, AfterValidator(_known_format)]


class Measure(Schema):
    """All that tables and claims know of a metric. A report saves those of the user's metrics."""

    title: str
    higher_is_better: bool | None = None
    """With no direction, it is neither claimed nor ranked."""
    format: Format = "percent"
    """``proved`` is a percentage rounded down, ``points`` a difference of two, and ``score`` a ratio times 100."""
    needs: tuple[Literal["proof", "attack", "baseline"], ...] = ()
    bracketed: bool = False
    """The true figure lies between a certified and an attacked one."""
    source: str = ""
    """The code and settings of a user's metric, in words. Nothing is ever imported from it."""


def _higher(title: str, **more: Any) -> Measure:
    return Measure(title=title, higher_is_better=True, **more)


def _lower(title: str, **more: Any) -> Measure:
    return Measure(title=title, higher_is_better=False, **more)


CELLS = ("correct_certified", "correct_uncertified", "incorrect_certified", "incorrect_uncertified")
GROUP_MEASURES = {
    "certified": _higher("Certified", format="proved", needs=("proof",), bracketed=True),
    "attacked": _higher("Attacked", needs=("attack",), bracketed=True),
    "target_accuracy": _higher("Target accuracy"),
}
MEASURES = GROUP_MEASURES | {
    "accuracy": _higher("Accuracy"),
    "sample_accuracy": Measure(title="Accuracy on the sample"),
    "robust_accuracy": _higher("Robust accuracy", bracketed=True),
    "certified_accuracy": GROUP_MEASURES["certified"],
    "attacked_accuracy": GROUP_MEASURES["attacked"],
    "correct_certified": Measure(title="Correct, certified", format="proved", needs=("proof",)),
    "correct_uncertified": Measure(title="Correct, uncertified", needs=("proof",)),
    "incorrect_certified": _lower("Incorrect, certified", needs=("proof",)),
    "incorrect_uncertified": Measure(title="Incorrect, uncertified", needs=("proof",)),
    "broken": Measure(title="Broken", needs=("proof", "attack")),
    "open": Measure(title="Open", needs=("proof", "attack")),
    "drop": _lower("Drop from clean", format="points"),
    "incorrect_certified_growth": Measure(title="Growth of incorrect, certified", format="points", needs=("proof",)),
    "abstained": _lower("Abstained"),
    "calibration_error": _lower("Calibration error"),
    "aurra": _higher("AURRA"),
    "error": _lower("Error"),
    "mean_error": _lower("Mean error"),
    "ce": _lower("CE", format="score", needs=("baseline",)),
    "relative_ce": Measure(title="Relative CE", format="score", needs=("baseline",)),
    "mce": _lower("mCE", format="score", needs=("baseline",)),
    "relative_mce": _lower("Relative mCE", format="score", needs=("baseline",)),
    "flip_probability": _lower("Flip probability"),
    "mean_flip_probability": _lower("mean"),
    "mfr": _lower("mFR (AlexNet 100)", format="score"),
    "top5_distance": _lower("Top-5 distance", format=".2f"),
}
"""By the last part of a report's key."""


def measure_of(key: str, own: Mapping[str, Measure]) -> Measure:
    """``own`` are a report's further measures, by the ends of their keys. An unknown key gets no direction."""
    name = key.rpartition("/")[2]
    found = (measure for end, measure in own.items() if f"/{key}".endswith(f"/{end}"))
    return next(found, None) or MEASURES.get(name) or Measure(title=name, format=".3f")
