"""From every set's per-image results to the findings, and to the files that go with them."""

import platform
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import torch

from robustlit.certify import write_cohen_log
from robustlit.evaluation import sanity
from robustlit.evaluation.costs import cost_figures, cost_measures
from robustlit.evaluation.figures import in_sample, set_figures
from robustlit.evaluation.perturbations import Stability
from robustlit.evaluation.plan import Plan
from robustlit.evaluation.pooling import NamedBaseline, pool
from robustlit.evaluation.report import AttackDetails, CertifierDetails, Findings, Picture
from robustlit.evaluation.results import SetResults
from robustlit.evaluation.set_details import pooled_details, set_details
from robustlit.evaluation.sets import EvaluationSets
from robustlit.evaluation.user_metrics import UserMetric
from robustlit.measures import Estimate

_PACKAGES = ("robustlit", "torch", "torchvision", "lightning", "torchmetrics", "auto_lirpa", "numpy", "scipy")


def assemble(
    results: Mapping[str, SetResults],
    suite: EvaluationSets,
    plan: Plan,
    *,
    baseline: NamedBaseline | None = None,
    metrics: Sequence[UserMetric] = (),
    certifier: CertifierDetails | None = None,
    attack: AttackDetails | None = None,
    stability: Stability | None = None,
    pictures: Sequence[Picture] = (),
    warnings: Sequence[str] = (),
) -> Findings:
    """Every figure is computed here, from ``results`` with their stand-ins."""
    sampled = {named.name: in_sample(named, results[named.name]) for named in suite.sets}
    own, notes = _user_figures(metrics, sampled)
    figures = {
        named.name: set_figures(named, results[named.name], sampled["clean"], plan)
        | cost_figures(named, results[named.name], plan)
        | own[named.name]
        for named in suite.sets
    }
    details = {named.name: set_details(named, results[named.name], plan) for named in suite.sets}
    corruptions, clean = None, suite.clean.images
    if suite.corrupted:
        figures["corruptions"], corruptions = pool(suite, sampled, figures, plan, baseline)
        if averaged := [
            s.name for s in suite.corrupted if s.corruption and s.corruption.name in corruptions.categories
        ]:
            details["corruptions"] = pooled_details(suite, [sampled[name] for name in averaged], plan)
    if stability:
        figures["perturbations"] = stability.figures
    return Findings(
        metrics={f"{name}/{key}": figure for name, found in figures.items() for key, figure in found.items()},
        measures={metric.key: metric.measure for metric in metrics} | cost_measures(plan),
        sets=details,
        classes=list(clean.classes),
        threat=plan.settings.threat,
        certifier=certifier,
        attack=attack,
        corruptions=corruptions,
        perturbations=stability and stability.details,
        warnings=[
            *sanity.contradictions(results, plan),
            *warnings,
            *sanity.foreign_baseline(suite, baseline),
            *sanity.near_chance(sampled["clean"].predictions, len(clean.competing or clean.classes)),
            *notes,
        ],
        seed=plan.settings.seed,
        pictures=list(pictures),
    )


def _user_figures(
    metrics: Sequence[UserMetric], results: Mapping[str, SetResults]
) -> tuple[dict[str, dict[str, Estimate]], list[str]]:
    """The figures of each set, and the warnings, each once for all the sets that it is about."""
    figures: dict[str, dict[str, Estimate]] = defaultdict(dict)
    sets: dict[str, list[str]] = defaultdict(list)
    for metric in metrics:
        for name, found in results.items():
            estimate, note = metric.on(found)
            if estimate:
                figures[name][metric.key] = estimate
            if note:
                sets[f"the metric {metric.key} {note}"].append(name)
    return figures, [
        f"On {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}, {note}." for note, names in sets.items()
    ]


@cache
def versions() -> dict[str, str]:
    installed = {name: found.version for name in _PACKAGES for found in distributions(name=name)}
    return {"python": platform.python_version(), **installed}


def write_results(
    results: Mapping[str, SetResults], suite: EvaluationSets, plan: Plan, folder: Path, *, seconds: float
) -> None:
    """A CSV for each set and, under smoothing, Cohen's log, whose time column is the mean over all images."""
    for named in suite.sets:
        found, path = in_sample(named, results[named.name]), folder / f"{named.name}.csv"
        found.write_csv(
            path,
            certified=bool(plan.certified_threat),
            attacked=bool(plan.attacked_threat),
            broken=plan.is_one_bracket,
        )
        if plan.sigma and plan.certified_threat and (verdicts := found.verdicts) is not None:
            write_cohen_log(
                path.with_name(f"{path.stem}.tsv"),
                indices=torch.from_numpy(verdicts.index),
                labels=torch.from_numpy(verdicts.label),
                prediction=torch.from_numpy(verdicts.prediction),
                radius=torch.from_numpy(verdicts.radius),
                seconds=seconds / sum(len(other.predictions) for other in results.values()),
            )
