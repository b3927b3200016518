"""Claims with the best analysis of each, after the listing at robust-ml.org."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, get_args

from robustlit.evaluation.report import Report, Status
from robustlit.reporting import wording
from robustlit.reporting.claims import Evidence, bracket, claimed, claims_in, group_of, is_about, judge_claims
from robustlit.reporting.table import Cell, Row, Table
from robustlit.settings.claims import Claim


class Analysis(NamedTuple):
    run: str
    evidence: Evidence
    ranks: bool = True
    """False for a ceiling from a smaller ball, or none: a model must not rank high for not being attacked."""

    @property
    def value(self) -> float:
        return self.evidence.figure.value


class Standing(NamedTuple):
    run: str
    claim: Claim
    verdict: Cell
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
    boards: dict[object, dict[object, Standing]] = defaultdict(dict)
    for run, report in runs.items():
        for claim, _ in claims_in(report):
            if is_about(report, claim):
                # From here the fingerprint identifies the data, whatever another run calls it.
                claim = claim.model_copy(update={"data": None})
            terms, classifier = _terms(report, claim), _classifier(report)
            alike = {name: r for name, r in runs.items() if _classifier(r) == classifier and _terms(r, claim) == terms}
            board = boards[fingerprint(report, claim.set_name), terms]
            board.setdefault((classifier, claim.value), _standing(run, claim, alike))
    return [_table(list(board.values()), runs) for board in boards.values()]


def _classifier(report: Report) -> object:
    """Smoothing, or another normalisation, makes another classifier out of the same file."""
    return report.model.sha256, report.model.weights, report.certifier.sigma if report.certifier else None


def _terms(report: Report, claim: Claim) -> object:
    group, measure = group_of(report, claim), report.measure(claim.metric)
    pairs = group and frozenset((risk.source, risk.target) for risk in group.risks)
    game = group and (group.need, group.reuse, frozenset(group.must_include), pairs)
    baseline = "baseline" in measure.needs and baseline_errors(report)
    return claim.metric, measure, claim.data, claim.threat, game, baseline


def baseline_errors(report: Report) -> tuple[float | None, ...]:
    """What mCE was divided by. A baseline's name is not enough, since each run may train its own."""
    errors = []
    for name in sorted(report.corruptions.categories if report.corruptions else ()):
        error, ratio = (report.metrics.get(f"corruptions/{name}/{measure}") for measure in ("error", "ce"))
        errors.append(round(error.value / ratio.value, 5) if error and ratio and ratio.value else None)
    return tuple(errors)


def _standing(run: str, claim: Claim, alike: Mapping[str, Report]) -> Standing:
    """``alike`` are of the same classifier. Another sample of the same images can refute, though it is not ranked."""
    part, images = claim.set_name, fingerprint(alike[run], claim.set_name)
    analyses = {name: report for name, report in alike.items() if fingerprint(report, part) == images}
    statuses = {name: judge_claims(report, [claim])[0].status for name, report in alike.items()}
    brackets = {name: bracket(report, claim) for name, report in analyses.items()}
    floors = [Analysis(name, evidence) for name, found in brackets.items() for evidence in found.floors]
    ceilings = [
        Analysis(name, evidence, found.tested)
        for name, found in brackets.items()
        for evidence in found.ceilings[:1]
        if found.tested or statuses[name] in ("refuted", "unmet")
    ]
    floor = max(floors, key=lambda analysis: claim.merit(analysis.value), default=None)
    ceiling = min(ceilings, key=lambda analysis: claim.merit(analysis.value), default=None)
    verdicts = {statuses[name] for name in analyses}
    if claim.names_proof and floor and all(claim.reached_by(end.value) for end in (floor, *ceilings)):
        verdicts = verdicts - {"unmet"} or verdicts  # one run's weak verifier is made up for by another's
    status = min(verdicts, key=get_args(Status).index)
    verdict = Cell(status, tone=status)
    digests = {name: report.sets[part].digest for name, report in alike.items() if part in report.sets}
    for name, digest in digests.items() if status != "refuted" else ():
        if digest and digest == digests.get(run) and statuses[name] == "refuted":
            verdict = Cell("refuted", basis=f"by {name}", tone="refuted")
    return Standing(run, claim, verdict, floor, ceiling)


def _table(entries: list[Standing], runs: Mapping[str, Report]) -> Table:
    claim, report = entries[0].claim, runs[entries[0].run]
    by_proof, bracketed = claim.names_proof, claim.measure.bracketed

    def score(entry: Standing) -> float:
        analysis = entry.floor if by_proof else entry.ceiling
        return claim.merit(analysis.value) if analysis and analysis.ranks else float("-inf")

    def cells(analysis: Analysis | None) -> Row:
        if analysis is None:
            return [wording.ABSENT, ""]
        source = analysis.run if analysis.ranks else f"{analysis.run}: {analysis.evidence.description}"
        return [Cell.of(analysis.evidence.measure, analysis.evidence.figure), source]

    scores = {score(entry) for entry in entries}
    rows = [
        [
            Cell.count(None if score(entry) == float("-inf") else 1 + sum(other > score(entry) for other in scores)),
            entry.run,
            Cell(claimed(entry.claim), entry.claim.value),
            entry.verdict,
            *cells(entry.floor if bracketed else None),
            *cells(entry.ceiling),
        ]
        for entry in sorted(entries, key=score, reverse=True)
    ]
    name, ceiling = claim.set_name, "Best attack" if bracketed else "Measured"
    title = f"Claims on {claim.metric}{wording.qualifiers(report, name)}: {claim.data or wording.data_name(report)}"
    title += "" if claim.data else f" [{fingerprint(report, name)[:8]}]"
    title += f", {wording.ball(claim.threat)}" if claim.threat else ""
    basis = "best proof" if by_proof else "strongest attack" if bracketed else "worst measurement"
    note = f"Ranked by the {basis} among all runs on the same model and images."
    return Table.of(title, ["Rank", "Run", "Claimed", "Verdict", "Best proof", "from", ceiling, "from"], rows, note)
