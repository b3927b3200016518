"""From an evaluation to its verdicts and files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robustlit.errors import InputError
from robustlit.evaluation.evaluator import Evaluator
from robustlit.evaluation.report import ModelDetails, Report
from robustlit.evaluation.store import forget_progress
from robustlit.models import LoadedModel
from robustlit.reporting import Scope, check_claims, failed_claims, judge_claims, print_report, write_report
from robustlit.reporting.store import PAGE_FILE
from robustlit.settings.claims import Claim


def refuse_idle_claims(evaluator: Evaluator) -> None:
    """A gate that could never close is a mistake in the config."""
    plan, suite = evaluator.plan, evaluator.suite
    settings, origin = plan.settings, suite.clean.images.origin
    scope = Scope(
        data=[origin[key] for key in ("name", "path") if origin.get(key)],
        threat=settings.threat,
        certified_radii=(plan.certified_threat.eps, *settings.certify.radii) if plan.certified_threat else (),
        attack_eps=plan.attacked_threat.eps if plan.attacked_threat else None,
        shifts=[named.name for named in suite.sets if named.kind == "shift"],
        scenarios=[game.name for game in plan.games],
        corruptions=bool(suite.corrupted),
        baseline=evaluator.baseline is not None or settings.corruptions.baseline == "standard",
        perturbations=evaluator.sequences is not None,
    )
    check_claims(settings.claims, scope)


def refuse_untested(report: Report, claims: Sequence[Claim]) -> None:
    """A gate must not open on a claim that went unjudged. A failed claim has a status of its own."""
    for verdict in [] if failed_claims(report.claims) else judge_claims(report, claims):
        if verdict.status == "untested":
            raise InputError(f"the claim about {verdict.claim['metric']} was not judged: {verdict.reason}")


def details_of(loaded: LoadedModel) -> ModelDetails:
    return ModelDetails(source=loaded.source, sha256=loaded.sha256, method=loaded.card.method, step=loaded.step)


def concluded(report: Report, claims: Sequence[Claim], *, notes: Sequence[str] = (), **more: Any) -> Report:
    report = report.model_copy(update={"warnings": [*report.warnings, *notes], **more})
    return report.model_copy(update={"claims": judge_claims(report, claims)})


def save(report: Report, out: Path) -> None:
    write_report(report, out)
    forget_progress(out)


def publish(report: Report, out: Path) -> None:
    print_report(report)  # first, so that a full disk does not cost the figures
    save(report, out)
    print(f"\nReport: {out / PAGE_FILE}")
