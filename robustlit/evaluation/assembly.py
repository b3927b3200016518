"""From every set's per-image results to the report and the files that go with it."""

import platform
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import torch

from robustlit.certify import write_cohen_log
from robustlit.evaluation.figures import set_details, set_figures
from robustlit.evaluation.plan import Plan
from robustlit.evaluation.pooling import NamedBaseline, pool
from robustlit.evaluation.report import ModelDetails, Report
from robustlit.evaluation.results import SetResults
from robustlit.evaluation.sets import EvaluationSets

_PACKAGES = ("robustlit", "torch", "torchvision", "lightning", "torchmetrics", "auto_lirpa", "numpy", "scipy")


def assemble(
    results: Mapping[str, SetResults],
    suite: EvaluationSets,
    plan: Plan,
    model: ModelDetails,
    baseline: NamedBaseline | None,
) -> Report:
    figures = {named.name: set_figures(named, results[named.name], results["clean"], plan) for named in suite.sets}
    details = {named.name: set_details(named, results[named.name], plan) for named in suite.sets}
    corruptions = None
    if suite.corrupted:
        figures["corruptions"], corruptions, overall = pool(suite, results, figures, plan, baseline)
        details |= {"corruptions": overall} if overall else {}
    return Report(
        metrics={f"{name}/{key}": figure for name, found in figures.items() for key, figure in found.items()},
        sets=details,
        classes=list(suite.clean.images.classes),
        model=model,
        threat=plan.settings.threat,
        corruptions=corruptions,
        seed=plan.settings.seed,
        config=plan.settings.model_dump(mode="json"),
        versions=versions(),
    )


@cache
def versions() -> dict[str, str]:
    installed = {name: found.version for name in _PACKAGES for found in distributions(name=name)}
    return {"python": platform.python_version(), **installed}


def write_results(results: Mapping[str, SetResults], plan: Plan, folder: Path, *, seconds: float) -> None:
    """A CSV for each set and, under smoothing, Cohen's log, whose time column is the mean over all images."""
    for name, found in results.items():
        path = folder / f"{name}.csv"
        found.write_csv(path, certified=bool(plan.certified_threat), attacked=bool(plan.attacked_threat))
        if plan.sigma and plan.certified_threat and (measures := found.verdicts) is not None:
            write_cohen_log(
                path.with_name(f"{path.stem}.tsv"),
                indices=torch.from_numpy(measures.index),
                labels=torch.from_numpy(measures.label),
                prediction=torch.from_numpy(measures.prediction),
                radius=torch.from_numpy(measures.radius),
                seconds=seconds / sum(len(other.predictions) for other in results.values()),
            )
