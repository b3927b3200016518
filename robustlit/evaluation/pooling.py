"""Figures over all the corrupted sets: mCE, and every other measure's mean."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from robustlit.evaluation.figures import Flags, confusions, counterpart, outcomes
from robustlit.evaluation.plan import Plan
from robustlit.evaluation.report import CorruptionDetails
from robustlit.evaluation.results import Predictions, SetResults
from robustlit.evaluation.sets import Corruption, EvaluationSets
from robustlit.measures import Estimate
from robustlit.metrics import Baseline, MeanCorruptionError, bounded_mean, confusion_cells


class NamedBaseline(NamedTuple):
    name: str
    errors: Baseline
    ends: tuple[Baseline, ...] = ()
    """The lowest and the highest errors of its intervals. Published errors are constants, and have none."""


def pool(
    suite: EvaluationSets,
    results: Mapping[str, SetResults],
    figures: Mapping[str, Mapping[str, Estimate]],
    plan: Plan,
    baseline: NamedBaseline | None,
) -> tuple[dict[str, Estimate], CorruptionDetails]:
    """Each of the family's corruptions counts alike, and within it each severity. Extras are left out.

    The keys follow ``corruptions/``.
    """
    kinds = {named.name: named.corruption for named in suite.sets if named.corruption}
    names, severities = zip(*kinds.values(), strict=True)
    errors = baseline and baseline.errors
    metric = MeanCorruptionError(names, severities, errors, family=suite.family, sync_on_compute=False)
    for name, corruption in kinds.items():
        metric.update(*corruption, *_judged(results[name].predictions))
    first, clean = suite.corrupted[0], results["clean"].predictions
    metric.update_clean(*_judged(clean[counterpart(first, results[first.name].predictions, clean)]))
    count = min(len(results[name].predictions) for name in kinds)
    pooled = {
        key.replace("/mean_error", "/error"): Estimate(float(value), count)
        for key, value in metric.compute().items()
        if key.removesuffix("/error") not in {name.removeprefix("corruptions/") for name in kinds}
    }
    corruptions = CorruptionDetails(
        source=plan.settings.corruptions.source,
        generated=bool(first.maker),
        partial=metric.is_partial(),
        categories=metric.categories,
        baseline=baseline and baseline.name,
    )
    averaged = {name: corruption for name, corruption in kinds.items() if corruption.name in metric.categories}
    if not averaged:
        return pooled, corruptions

    levels = Counter(corruption.name for corruption in averaged.values())
    weights = np.array([1 / (len(levels) * levels[corruption.name]) for corruption in averaged.values()])
    flags = [_members(results[name], plan) for name in averaged]
    aligned = all(
        np.array_equal(results[name].predictions.index, results[first.name].predictions.index) for name in averaged
    )
    for key in figures[next(iter(averaged))]:
        if all(key in figures[name] for name in averaged):
            members = [found[key] for found in flags] if aligned and key in flags[0] else None
            pooled[key] = _mean([figures[name][key] for name in averaged], weights, members)
    if aligned:
        wrong = [~found["accuracy"] for found in flags]
        pooled["mean_error"] = _weighted(wrong, weights, pooled["mean_error"].value)
        if baseline and "mce" in pooled:
            pooled["mce"] = _mce(wrong, weights, list(averaged.values()), baseline, pooled["mce"].value)
    return pooled, corruptions


def _members(results: SetResults, plan: Plan) -> dict[str, Flags]:
    """The images behind each share, from which the interval of its mean is made."""
    flags = outcomes(results, plan)
    for table, columns in confusions(results.verdicts, plan).items():
        flags |= {f"{table}/{cell}": members.numpy() for cell, members in confusion_cells(*columns).items()}
    return flags


def _judged(answers: Predictions) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(answers.prediction), torch.from_numpy(answers.label)


def _mean(figures: Sequence[Estimate], weights: np.ndarray, flags: Sequence[Flags] | None) -> Estimate:
    value = float(np.average([figure.value for figure in figures], weights=weights))
    if flags and len(set(map(len, flags))) == 1:
        return _weighted(flags, weights, value)
    # The sets share their images. The mean of their intervals is what holds if their errors coincide, the worst case.
    intervals = [figure.interval for figure in figures if figure.interval]
    ends = np.average(intervals, axis=0, weights=weights).tolist() if len(intervals) == len(figures) else None
    return Estimate(value, round(fmean(figure.n for figure in figures)), ends)


def _weighted(flags: Sequence[Flags], weights: np.ndarray, value: float) -> Estimate:
    """The interval counts each image once, with its mean over the sets."""
    _, n, ends = bounded_mean(torch.from_numpy(weights @ np.stack(flags)), most=weights.sum())
    return Estimate(value, n, ends and (min(ends[0], value), max(ends[1], value)))


def _mce(
    wrong: Sequence[Flags], weights: np.ndarray, kinds: Sequence[Corruption], baseline: NamedBaseline, value: float
) -> Estimate:
    """A measured baseline is uncertain too. The ends allow for the worst case, in which it fails on other images."""

    def scaled(errors: Baseline) -> np.ndarray:
        severities = [[other.severity for other in kinds if other.name == kind.name] for kind in kinds]
        return weights / [errors.error(kind.name, own) for kind, own in zip(kinds, severities, strict=True)]

    figure = _weighted(wrong, scaled(baseline.errors), value)
    if not baseline.ends:
        return figure
    highest, lowest = (_weighted(wrong, scaled(end), value).interval for end in baseline.ends)
    assert lowest and highest
    return Estimate(value, figure.n, (lowest[0], highest[1]))
