"""What a model is said to achieve, in a form that an evaluation can judge."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from robustlit.errors import nearest
from robustlit.schema import Schema
from robustlit.threat import Threat

BRACKETED = ("robust_accuracy", "certified_accuracy", "attacked_accuracy")
AT_LEAST = (*BRACKETED, "accuracy", "aurra", "target_accuracy", "certified", "attacked")
UNBOUNDED = ("ce", "mce", "relative_mce", "mfr", "top5_distance")
AT_MOST = (
    *UNBOUNDED,
    *("error", "mean_error", "drop", "abstained", "calibration_error", "incorrect_certified"),
    *("flip_probability", "mean_flip_probability"),
)
_GROUP_MEASURES = ("certified", "attacked", "target_accuracy")
_ROUNDING = 1e-12


class Claim(Schema):
    metric: str
    """A key of the report, such as `clean/certified_accuracy`; `clean/` may be left out."""
    value: float = Field(ge=0)
    """A fraction: the least that an accuracy or a robustness is, or the most that an error is."""
    data: str | None = None
    """The `data.name` or `data.path` that the claim is about. Defaults to that of the config that states it."""
    threat: Threat | None = None
    """The threat model that the claim is about. Defaults to that of the config that states it."""
    must_prove: bool = False
    """Fail unless the claim is proved, and not only when the measured figure falls short of it."""
    must_survive: bool = False
    """For models that cannot be certified: fail unless the whole interval of the attacked figure reaches `value`."""

    @field_validator("metric")
    @classmethod
    def _known_key(cls, metric: str) -> str:
        if re.fullmatch(r"[^/]+|(group/[^/]+|confusion)/[^/]+", metric):
            metric = f"{'corruptions' if metric in ('mce', 'relative_mce', 'mean_error') else 'clean'}/{metric}"
        measure = metric.rpartition("/")[2]
        known = _GROUP_MEASURES if "/group/" in metric else sorted({*AT_LEAST, *AT_MOST} - {*_GROUP_MEASURES})
        if measure not in known:
            raise ValueError(f"no claim can be made about {measure!r}; {nearest(measure, known)}")
        return metric

    @model_validator(mode="after")
    def _is_fraction(self) -> Self:
        if self.value > (10 if self.measure in UNBOUNDED else 1) and self.measure != "top5_distance":
            raise ValueError(f"values are fractions; did you mean {self.value / 100:g}?")
        return self

    @property
    def measure(self) -> str:
        """The last part of the key."""
        return self.metric.rpartition("/")[2]

    @property
    def at_least(self) -> bool:
        """Whether a higher figure is better."""
        return self.measure in AT_LEAST

    @property
    def bracketed(self) -> bool:
        """Whether the true figure lies between a certified and an attacked one."""
        return self.measure in (*BRACKETED, "certified", "attacked")

    @property
    def names_proof(self) -> bool:
        """Whether it is about the certified end of a bracket."""
        return self.measure in ("certified_accuracy", "certified")

    def reached_by(self, figure: float) -> bool:
        return (figure - self.value) * (1 if self.at_least else -1) >= -_ROUNDING

    @property
    def needs_threat(self) -> bool:
        return self.bracketed or self.measure == "incorrect_certified"

    def pinned(self, *, data: str | None, threat: Threat | None) -> Self:
        """The claim with its defaults filled in, so that it means the same in any later evaluation."""
        threat = (self.threat or threat) if self.needs_threat else None
        return self.model_copy(update={"data": self.data or data, "threat": threat})
