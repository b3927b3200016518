"""What a model is said to achieve, in a form that an evaluation can judge."""

import re
from collections.abc import Mapping
from typing import Self

from pydantic import PrivateAttr, field_validator, model_validator

from robustlit.errors import nearest
from robustlit.measures import GROUP_MEASURES, MEASURES, Measure, measure_of
from robustlit.schema import Schema
from robustlit.threat import Threat

_LARGEST = {"percent": 1, "proved": 1, "points": 1, "score": 10}
_ROUNDING = 1e-12


class Claim(Schema):
    metric: str
    """A key of the report, such as `clean/certified_accuracy`; `clean/` may be left out."""
    value: float
    """A fraction: the least that an accuracy or a robustness is, or the most that an error is."""
    data: str | None = None
    """The `data.name` or `data.path` that the claim is about. Defaults to that of the config that states it."""
    threat: Threat | None = None
    """The threat model that the claim is about. Defaults to that of the config that states it."""
    must_prove: bool = False
    """Fail unless the claim is proved, and not only when the measured figure falls short of it."""
    must_survive: bool = False
    """For models that cannot be certified: fail unless the whole interval of the attacked figure reaches `value`."""
    _own: Mapping[str, Measure] | None = PrivateAttr(None)
    """The user's metrics, once an evaluation has said what they are."""

    @field_validator("metric")
    @classmethod
    def _whole_key(cls, metric: str) -> str:
        if re.fullmatch(r"[^/]+|(group/[^/]+|confusion)/[^/]+", metric):
            return f"{'corruptions' if metric in ('mce', 'relative_mce', 'mean_error') else 'clean'}/{metric}"
        return metric

    @model_validator(mode="after")
    def _fits_a_built_in_metric(self) -> Self:
        if (self.name in MEASURES or self.scenario) and self.slip:
            raise ValueError(self.slip)
        return self

    @property
    def name(self) -> str:
        """The last part of the key."""
        return self.metric.rpartition("/")[2]

    @property
    def set_name(self) -> str:
        return self.metric.rpartition("/")[0].partition("/group/")[0].partition("/confusion")[0]

    @property
    def scenario(self) -> str:
        """Empty unless the claim is about one."""
        return self.metric.partition("/group/")[2].partition("/")[0]

    @property
    def measure(self) -> Measure:
        return measure_of(self.metric, self._own or {})

    @property
    def slip(self) -> str | None:
        """What is wrong with it, given the metrics that it knows."""
        known = {name: measure for name, measure in MEASURES.items() if name not in GROUP_MEASURES}
        known = GROUP_MEASURES if self.scenario else known | dict(self._own or {})
        claimable = sorted(name for name, measure in known.items() if measure.higher_is_better is not None)
        if self.measure.source and self.name not in claimable:
            return f"the metric {self.name} does not say which way is better; give it higher_is_better"
        if self.name not in claimable:
            cause = "no claim can be made about" if self.name in MEASURES else "this evaluation has no metric"
            return f"{cause} {self.name!r}; {nearest(self.name, claimable)}"
        if (largest := _LARGEST.get(self.measure.format)) and not 0 <= self.value <= largest:
            return f"values are fractions; did you mean {self.value / 100 if self.value > 0 else -self.value:g}?"
        return None

    @property
    def names_proof(self) -> bool:
        """Whether it is about the certified end of a bracket."""
        return self.measure.bracketed and "proof" in self.measure.needs

    def merit(self, figure: float) -> float:
        """Higher for the better figure."""
        return figure if self.measure.higher_is_better else -figure

    def reached_by(self, figure: float) -> bool:
        return self.merit(figure - self.value) >= -_ROUNDING

    @property
    def needs_threat(self) -> bool:
        """Until the user's metrics are known, any of them may."""
        unknown = self.name not in MEASURES and self._own is None
        return unknown or self.measure.bracketed or bool({"proof", "attack"} & {*self.measure.needs})

    def pinned(self, *, data: str | None, threat: Threat | None, own: Mapping[str, Measure] | None = None) -> Self:
        """The claim with its defaults filled in, so that it means the same in any later evaluation.

        ``own`` are the user's metrics in the evaluation that is to judge it.
        """
        claim = self.model_copy()
        claim._own = own
        threat = (self.threat or threat) if claim.needs_threat else None
        return claim.model_copy(update={"data": self.data or data, "threat": threat})
