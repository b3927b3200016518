"""Claims with the best analysis of each, after the listing at robust-ml.org."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from robustlit.evaluation.report import Report
from robustlit.reporting import wording
from robustlit.reporting.claims import Evidence, bracket, claimed, judge_claims, scenario_of, set_of
from robustlit.reporting.table import Cell, Table
from robustlit.reporting.tables import Row
from robustlit.settings.claims import Claim

_PRECEDENCE = ("refuted", "proved", "unrefuted", "untested")


class Analysis(NamedTuple):
    run: str
    evidence: Evidence


class Entry(NamedTuple):
    run: str
    claim: Claim
    status: str
    floor: Analysis | None
    ceiling: Analysis | None


def fingerprint(report: Report, name: str) -> str:
    """Equal only where the figures under this part of a key come from the same images."""
    if name in report.sets and name != "corruptions":
        return report.sets[name].fingerprint
    if name.startswith("perturbations"):
        played = sorted(key for key in report.metrics if key.startswith("perturbations/"))
        sizes = [report.metrics[key].n for key in played]
        parts = [fingerprint(report, "clean"), repr((report.perturbations, report.seed, played, sizes))]
    else:
        parts = sorted(f"{key} {report.sets[key].fingerprint}" for key in wording.corrupted_sets(report))
        # The costly measures take a sample of their own.
        parts += [str(figure.n) for figure in [report.metrics.get("corruptions/sample_accuracy")] if figure]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def leaderboards(runs: Mapping[str, Report]) -> list[Table]:
    """One table for each question: the same metric, images, threat model, game and baseline."""
    boards: dict[object, dict[object, Entry]] = defaultdict(dict)
    for run, report in runs.items():
        for verdict in report.claims:
            claim = Claim.model_validate(verdict.claim)
            question = _question(report, claim)
            analyses = {
                name: other
                for name, other in runs.items()
                if _classifier(other) == _classifier(report) and _question(other, claim) == question
            }
            boards[question].setdefault((_classifier(report), claim.value), _entry(run, claim, analyses))
    tables = []
    for board in boards.values():
        entries = list(board.values())
        tables.append(_table(entries, runs[entries[0].run]))
    return tables


def _classifier(report: Report) -> object:
    """Smoothing makes another classifier out of the same weights."""
    return report.model.sha256, report.certifier.sigma if report.certifier else None


def _question(report: Report, claim: Claim) -> object:
    clean = report.sets.get("clean")
    group = clean.groups.get(scenario_of(claim)) if clean else None
    game = (group.need, frozenset((risk.source, risk.target) for risk in group.risks)) if group else None
    baseline = report.corruptions.baseline if report.corruptions and claim.measure.endswith("ce") else None
    about = None if claim.data in wording.data_names(report) else claim.data
    return claim.metric, about, fingerprint(report, set_of(claim)), claim.threat, game, baseline


def _entry(run: str, claim: Claim, analyses: Mapping[str, Report]) -> Entry:
    statuses = [judge_claims(report, [claim])[0].status for report in analyses.values()]
    brackets = {name: bracket(report, claim) for name, report in analyses.items()}
    floors = [Analysis(name, evidence) for name, found in brackets.items() for evidence in found.floors]
    # Accuracy with no attack is a ceiling too, but a model must not rank high for never being attacked.
    ceilings = [
        Analysis(name, evidence)
        for name, found in brackets.items()
        for evidence in found.ceilings[:1]
        if found.tested or judge_claims(analyses[name], [claim])[0].status == "refuted"
    ]

    def merit(analysis: Analysis) -> float:
        return _merit(claim, analysis)

    status = min(statuses, key=_PRECEDENCE.index)
    return Entry(run, claim, status, max(floors, key=merit, default=None), min(ceilings, key=merit, default=None))


def _merit(claim: Claim, analysis: Analysis) -> float:
    return analysis.evidence.figure.value * (1 if claim.at_least else -1)


def _table(entries: list[Entry], report: Report) -> Table:
    claim = entries[0].claim
    by_proof = claim.measure.startswith("certified")

    def score(entry: Entry) -> float:
        analysis = entry.floor if by_proof else entry.ceiling
        return _merit(claim, analysis) if analysis else float("-inf")

    def cells(analysis: Analysis | None) -> Row:
        if analysis is None:
            return [wording.ABSENT, ""]
        return [Cell.of(analysis.evidence.key, analysis.evidence.figure), analysis.run]

    scores = {score(entry) for entry in entries}
    rows: list[Row] = [
        [
            Cell.count(None if score(entry) == float("-inf") else 1 + sum(other > score(entry) for other in scores)),
            entry.run,
            Cell(claimed(entry.claim), entry.claim.value),
            Cell(entry.status, tone=entry.status),
            *cells(entry.floor if claim.bracketed else None),
            *cells(entry.ceiling),
        ]
        for entry in sorted(entries, key=score, reverse=True)
    ]
    ceiling = "Best attack" if claim.bracketed else "Measured"
    name = set_of(claim)
    title = f"Claims on {claim.metric}{wording.qualifiers(report, name)}: {claim.data or wording.data_name(report)}"
    title += f" [{fingerprint(report, name)[:8]}]" + (f", {wording.ball(claim.threat)}" if claim.threat else "")
    note = f"Ranked by {'best proof' if by_proof else ceiling.lower()}, over all runs on the same model and images."
    return Table.of(title, ["Rank", "Run", "Claimed", "Verdict", "Best proof", "from", ceiling, "from"], rows, note)
