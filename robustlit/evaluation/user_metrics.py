"""Users' torchmetrics, fed with the per-image results that their ``update`` asks for by name."""

import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torchmetrics import Metric

from robustlit.errors import InputError, nearest
from robustlit.evaluation.costs import cost_measures
from robustlit.evaluation.plan import Plan
from robustlit.evaluation.results import SetResults
from robustlit.evaluation.sets import short_hash
from robustlit.measures import MEASURES, Estimate, Measure
from robustlit.metrics import Share
from robustlit.modes import seeded_globally
from robustlit.plugins import Registry
from robustlit.plugins.importing import blamed_on
from robustlit.settings.metrics import MetricSettings
from robustlit.threat.users import code_of

METRICS = Registry("metrics", Metric)  # type: ignore[type-abstract]
_NEEDS = {
    **dict.fromkeys(("index", "label", "prediction", "correct", "confidence", "preds", "target"), ()),
    **dict.fromkeys(("certified", "radius"), ("proof",)),
    **dict.fromkeys(("attacked_prediction", "survived", "broken"), ("attack",)),
}
"""From each column to the work that fills it."""
_TRIAL_ROWS = 100


@dataclass(frozen=True)
class UserMetric:
    key: str
    measure: Measure
    metric: Metric
    """Never updated: each set gets a fresh copy."""
    columns: tuple[str, ...]
    classes: int

    @classmethod
    def of(cls, settings: MetricSettings, plan: Plan, classes: Sequence[str]) -> Self:
        """Refuses one that wants what the plan does not measure, or that fails on made-up results."""
        metric, name = settings.instance, f"metrics {settings.name}"
        if metric is None:
            metric = METRICS.build(settings, num_classes=len(classes), classes=tuple(classes))
        elif not isinstance(metric, Metric):
            raise InputError(f"{name} is not a torchmetrics Metric")
        stated = {field: getattr(metric, field, None) for field in ("key", "title", "higher_is_better", "format")}
        stated |= settings.model_dump(include=set(stated), exclude_none=True)
        key = stated.pop("key") or re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", type(metric).__name__).lower()
        if not (isinstance(key, str) and re.fullmatch(r"\w+", key)) or key in MEASURES | cost_measures(plan):
            raise InputError(
                f"{name} cannot have the key {key!r}; "
                f"give it a `key` of letters, digits and '_' that no built-in figure has"
            )
        columns = _columns(metric, plan, name)
        facts = {
            "title": stated["title"] or key,
            "format": stated["format"] or ".3f",
            "needs": sorted({need for column in columns for need in _NEEDS[column]}),
            "source": _source(metric, settings),
        }
        own = cls(key, Measure.parse(stated | facts, source=name), metric, columns, len(classes))
        if "index" not in columns:  # made-up indices would not fit a table of the user's
            own._estimate(_trial(len(classes)), blame=f"{name} failed on a trial with made-up results")
        return own

    def on(self, results: SetResults) -> tuple[Estimate | None, str]:
        """One set's figure, if any, and a warning, if one is due. A failure here must not cost the other figures."""
        rows = results.verdicts if self.measure.needs else results.predictions
        if rows is None:
            return None, ""
        table = {column: getattr(rows, column) for column in _NEEDS if hasattr(rows, column)}
        if "confidence" in self.columns and np.isnan(rows.confidence).any():
            return None, "was not measured, since a random classifier has no confidence"
        try:
            estimate = self._estimate(table, blame="failed")
        except InputError as error:
            return None, str(error)
        if not math.isfinite(estimate.value):
            return None, "has no finite value"
        abstains = "preds" in self.columns and (rows.prediction < 0).any()
        return estimate, "was given each abstention as a wrong answer, the class after the label" if abstains else ""

    def _estimate(self, table: dict[str, np.ndarray], *, blame: str) -> Estimate:
        label, prediction = table["label"], table["prediction"]
        # A library metric knows of no abstention, and leaving those images out would flatter the model.
        table = table | {"target": label, "preds": np.where(prediction < 0, (label + 1) % self.classes, prediction)}
        with blamed_on(blame), torch.no_grad(), seeded_globally(0, torch.device("cpu")):
            metric = self.metric.clone().cpu()
            for part in metric.modules():
                if isinstance(part, Metric):  # every process has all the results, so there is nothing to gather
                    part.distributed_available_fn = lambda: False
                    part.reset()
            metric.update(**{column: torch.tensor(table[column]) for column in self.columns})
            if estimate := getattr(metric, "estimate", None):
                value, n, interval = estimate()
                if interval and math.isfinite(value) and not -math.inf < interval[0] <= value <= interval[1] < math.inf:
                    raise ValueError(f"its interval must be finite, and hold its value {value}")
                return Estimate(float(value), int(n), interval and (float(interval[0]), float(interval[1])))
            if isinstance(value := metric.compute(), dict | tuple | list) or torch.as_tensor(value).numel() != 1:
                raise ValueError("compute() must give one number")
            return Estimate(float(value), len(label))


def user_metrics(plan: Plan, classes: Sequence[str]) -> list[UserMetric]:
    found: dict[str, UserMetric] = {}
    for settings in plan.settings.metrics:
        own = UserMetric.of(settings, plan, classes)
        if found.setdefault(own.key, own) is not own:
            raise InputError(f"two metrics have the key {own.key!r}; give one of them another `key`")
    return list(found.values())


def _columns(metric: Metric, plan: Plan, name: str) -> tuple[str, ...]:
    """A parameter with a default is left out where its column is not measured."""
    lacking = {
        "proof": "" if plan.certified_threat else "it needs threat.eps, and a certify.method other than none",
        "attack": "" if plan.attacked_threat else "it needs threat.eps, and an attack.suite other than none",
    }
    columns = []
    for column, parameter in inspect.signature(metric.update).parameters.items():
        if column not in _NEEDS:
            obstacle = f"there is no such column; {nearest(column, _NEEDS)}"
        elif column == "confidence" and plan.sigma:
            obstacle = "a smoothed classifier has none"
        else:
            obstacle = next(filter(None, map(lacking.get, _NEEDS[column])), "")
        if not obstacle:
            columns.append(column)
        elif parameter.default is parameter.empty and parameter.kind < parameter.VAR_KEYWORD:
            raise InputError(f"{name} asks for {column!r}, which is not measured: {obstacle}")
    return tuple(columns)


def _source(metric: Metric, settings: MetricSettings) -> str:
    """Tells metrics apart by their code, and by their settings, in the config or kept under any name."""
    kind, bare = type(metric), object.__new__(type(metric))
    Metric.__init__(bare)
    held = vars(metric) | dict(metric.named_buffers())
    kept = {name: value for name, value in held.items() if name not in vars(bare) | metric.metric_state}
    stated = settings.arguments | {name: value for name, value in kept.items() if isinstance(value, str | int | float)}
    tables = [
        (name, value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value)
        for name, value in kept.items()
        if isinstance(value, torch.Tensor | np.ndarray | np.generic | list | tuple | dict)
    ]
    code = "" if kind.__module__.startswith("torchmetrics.") else code_of(kind, Share)
    digest = f" [{short_hash(code, repr(tables))[:8]}]" if code or tables else ""
    return f"{kind.__name__}({', '.join(f'{name}={value}' for name, value in sorted(stated.items()))}){digest}"


def _trial(classes: int) -> dict[str, np.ndarray]:
    """Results of every kind: right and wrong, and each of those proved, broken and open."""
    index = np.arange(max(_TRIAL_ROWS, classes))
    label, certified, broken = index % classes, index % 3 == 0, index % 3 == 1
    prediction = (label + (index % 7 == 0)) % classes
    attacked = np.where(broken & (prediction == label), (label + 1) % classes, prediction)
    return {
        "label": label,
        "prediction": prediction,
        "correct": prediction == label,
        "confidence": np.linspace(0.5, 1, len(index), dtype=np.float32),
        "certified": certified,
        "radius": certified * 0.1,
        "attacked_prediction": attacked,
        "survived": attacked == label,
        "broken": broken,
    }
