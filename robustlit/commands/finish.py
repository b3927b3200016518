"""From an evaluation to its report, verdicts and files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robustlit.errors import InputError
from robustlit.evaluation.assembly import versions
from robustlit.evaluation.evaluator import Evaluator
from robustlit.evaluation.journal import forget_progress
from robustlit.evaluation.report import Findings, ModelDetails, Report, Snapshot, Verdict
from robustlit.models import LoadedModel, weights_digest
from robustlit.reporting import Scope, check_claims, failed_claims, judge_claims, print_report, write_report
from robustlit.reporting.report_files import PAGE_FILE, REPORT_FILE, read_report
from robustlit.settings.claims import Claim
from robustlit.settings.evaluation import EvaluationSettings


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
        measures={metric.key: metric.measure for metric in evaluator.metrics},
    )
    check_claims(settings.claims, scope)


def refuse_untested(report: Report, claims: Sequence[Claim]) -> None:
    """A gate must not open on a claim that went unjudged. A failed claim has a status of its own."""
    for verdict in [] if failed_claims(report.claims) else judge_claims(report, claims):
        if verdict.status == "untested":
            raise InputError(f"the claim about {verdict.claim['metric']} was not judged: {verdict.reason}")


def finished_report(out: Path, claims: Sequence[Claim]) -> Report | None:
    """The report of a run that has ended. A claimed folder holds none that is out of date."""
    if not (out / REPORT_FILE).is_file():
        return None
    refuse_untested(report := read_report(out), claims)
    return report


def build_report(
    findings: Findings,
    loaded: LoadedModel,
    settings: EvaluationSettings,
    *,
    stated: bool,
    config: dict[str, Any] | None = None,
    history: Sequence[Snapshot] = (),
    engine: str | None = None,
) -> Report:
    """The one place where a Report is made. ``stated`` adds the claims that the checkpoint itself makes.

    ``config`` is the command's whole config, where that is more than ``settings``.
    """
    warnings = [*findings.warnings, *loaded.notes]
    if loaded.card.sigma and settings.sigma is None:
        warnings.append(
            f"The model was trained for smoothing, but with certify.method={settings.certify.method} "
            "these figures are of the plain network."
        )
    own = _stated_verdicts(findings, loaded, settings) if stated else []
    return Report(
        **dict(findings) | {"warnings": warnings},
        model=ModelDetails(
            source=loaded.source,
            sha256=loaded.sha256,
            weights=weights_digest(loaded.network),
            method=loaded.card.method,
            engine=engine,
            step=loaded.step,
        ),
        claims=[*own, *judge_claims(findings, settings.claims)],
        history=sorted(history, key=lambda snapshot: snapshot.step),
        config=config or settings.model_dump(mode="json"),
        versions=versions(),
    )


def _stated_verdicts(findings: Findings, loaded: LoadedModel, settings: EvaluationSettings) -> list[Verdict]:
    """The checkpoint claims nothing about another noise level, or about another metric under the same key."""
    config = loaded.card.config
    stated = {key: config[key] for key in ("claims", "certify", "threat", "metrics") if key in config}
    if not stated.get("claims"):
        return []
    original = EvaluationSettings.parse(stated, source=f"the claims in {loaded.source}")
    # A claim names its images by their place, and holds wherever they are kept.
    source = findings.sets["clean"].origin.get("copy_of")
    claims = [claim.model_copy(update={"data": None}) if claim.data == source else claim for claim in original.claims]
    meant = [metric.definition for metric in original.metrics]
    others = {key for key, own in zip(findings.measures, settings.metrics, strict=False) if own.definition not in meant}
    figures = {key: figure for key, figure in findings.metrics.items() if key.rpartition("/")[2] not in others}
    verdicts = judge_claims(findings.model_copy(update={"metrics": figures}), claims)
    if original.sigma == settings.sigma:
        return verdicts
    subject = f"the classifier smoothed with sigma {original.sigma:g}" if original.sigma else "the plain network"
    return [Verdict(claim=verdict.claim, status="untested", reason=f"it is about {subject}") for verdict in verdicts]


def save(report: Report, out: Path) -> None:
    write_report(report, out)
    forget_progress(out)


def publish(report: Report, out: Path) -> None:
    """Neither a full disk nor a closed terminal costs the figures."""
    try:
        print_report(report)
    finally:
        save(report, out)
    print(f"\nReport: {out / PAGE_FILE}")
