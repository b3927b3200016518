"""Judging claims: a proof can only confirm one, and an attack can only refute one."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from robustlit.errors import InputError, nearest
from robustlit.evaluation.report import Findings, GroupDetails, Report, Status, Verdict
from robustlit.measures import Estimate, Measure
from robustlit.reporting import wording
from robustlit.settings.claims import Claim
from robustlit.threat import Threat


@dataclass(frozen=True, kw_only=True)
class Scope:
    """What an evaluation is going to measure, as far as its settings tell."""

    data: Sequence[str]
    """The name and the path of the clean set, whichever it has."""
    threat: Threat | None = None
    certified_radii: Collection[float] = ()
    """``threat.eps`` and ``certify.radii``; empty without a certifier."""
    attack_eps: float | None = None
    """None without an attack."""
    shifts: Collection[str] = ()
    scenarios: Collection[str] = ()
    corruptions: bool = False
    baseline: bool = False
    perturbations: bool = False
    measures: Mapping[str, Measure] = field(default_factory=dict)
    """Those of the user's metrics."""


class Evidence(NamedTuple):
    measure: Measure
    figure: Estimate
    description: str


class Bracket(NamedTuple):
    """The figures of a report that bound a claim's metric, within the claim's own threat model."""

    floors: list[Evidence]
    ceilings: list[Evidence]
    tested: bool
    """The claim's own ball was attacked, or the metric itself was measured."""
    certified: bool = False
    """The claim's own ball was put to a certifier."""


def check_claims(claims: Iterable[Claim], scope: Scope) -> None:
    """Refuse, before any work, a claim which this evaluation could neither prove nor attack."""
    for claim in claims:
        pinned = claim.pinned(data=None, threat=scope.threat, own=scope.measures)
        obstacle = (
            pinned.slip or _mismatch(pinned, scope.data) or _missing_set(pinned, scope) or _missing_ball(pinned, scope)
        )
        if obstacle:
            raise InputError(f"cannot judge the claim that {statement(pinned)}: {obstacle}")


def judge_claims(report: Findings, claims: Iterable[Claim]) -> list[Verdict]:
    """One verdict a claim. One that the report cannot judge is ``untested``, never ``unrefuted``.

    ``proved`` and ``refuted`` each need the whole 95% interval on their side of the claimed value.
    ``unmet`` needs only the figure itself to fall short, so that fewer images make no claim easier to pass.
    """
    verdicts = []
    for claim in claims:
        pinned = claim.pinned(
            data=next(iter(wording.data_names(report)), None), threat=report.threat, own=report.measures
        )
        status, reason = _judge(report, pinned)
        verdicts.append(Verdict(claim=pinned.model_dump(mode="json"), status=status, reason=reason))
    return verdicts


def failed_claims(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """Those that should stop a release: the refuted, the unmet, and the strict that lack what they ask for."""
    return [
        verdict
        for verdict in verdicts
        if verdict.status in ("refuted", "unmet")
        or (verdict.claim.get("must_prove") and verdict.status != "proved")
        or (verdict.claim.get("must_survive") and verdict.status == "untested")
    ]


def claims_in(report: Report) -> list[tuple[Claim, Verdict]]:
    """The claims that a report has judged, each knowing the report's metrics."""
    return [(Claim.parse(v.claim).pinned(data=None, threat=None, own=report.measures), v) for v in report.claims]


def claimed(claim: Claim) -> str:
    """The claimed value, unrounded."""
    unit = claim.measure.format
    return f"{claim.value:.10g}" if unit.startswith(".") else f"{claim.value * 100:.10g}{'%' * (unit != 'score')}"


def statement(claim: Claim) -> str:
    where = (f" on {claim.data}" if claim.data else "") + (f" at {wording.ball(claim.threat)}" if claim.threat else "")
    verb = {True: "is at least", False: "is at most", None: "reaches"}[claim.measure.higher_is_better]
    return f"{claim.metric} {verb} {claimed(claim)}{where}"


def group_of(report: Findings, claim: Claim) -> GroupDetails | None:
    return report.sets["clean"].groups.get(claim.scenario) if "clean" in report.sets else None


def is_about(report: Findings, claim: Claim) -> bool:
    """Whether the report is on the claim's data."""
    return _mismatch(claim, wording.data_names(report)) is None


def bracket(report: Findings, claim: Claim) -> Bracket:
    """Empty where the report is about other data."""
    if not is_about(report, claim):
        return Bracket([], [], tested=False)

    def evidence(key: str, description: str) -> list[Evidence]:
        return (
            [Evidence(report.measure(key), _with_interval(report, key), description)] if key in report.metrics else []
        )

    if claim.threat is None or not claim.measure.bracketed:
        needs, ran_at = claim.measure.needs, {"proof": report.threat, "attack": wording.attack_ball(report)}
        same = all(ran_at[work] == claim.threat for work in ran_at if work in needs)
        measured = evidence(claim.metric, "measured") if same else []
        # An attack that fails proves nothing, whichever metric reads its results.
        return Bracket([] if "attack" in needs else measured, measured, tested=bool(measured))

    name, parent = claim.set_name, claim.metric.rpartition("/")[0]
    suffix = "_accuracy" if parent == name else ""
    floors, ceilings = [], evidence(f"{name}/accuracy", "accuracy with no attack") if suffix else []
    balls = []
    if report.threat and (certified := f"{parent}/certified{suffix}") in report.metrics:
        curve = report.sets[name].curve if suffix and name in report.sets else ()
        proofs = {report.threat.at(point.radius): point.certified_accuracy for point in curve}
        proofs[report.threat] = report.metrics[certified]
        balls = sorted((ball for ball in proofs if ball.includes(claim.threat)), key=lambda ball: ball.eps)
        floors = [
            Evidence(report.measure(certified), proofs[ball], f"certified at {wording.ball(ball)}") for ball in balls
        ]
    attacked, attacks = wording.attack_ball(report), []
    if report.attack and attacked and claim.threat.includes(attacked):
        attacks = evidence(f"{parent}/attacked{suffix}", f"after {report.attack.name} at {wording.ball(attacked)}")
    tested = bool(attacks and attacked and attacked.includes(claim.threat))
    return Bracket(floors, attacks + ceilings, tested, certified=any(claim.threat.includes(ball) for ball in balls))


def _with_interval(report: Findings, key: str) -> Estimate:
    """A drop or a mean error takes its interval from the accuracies behind it, as if their errors all coincided."""
    figure = report.metrics[key]
    name, _, measure = key.rpartition("/")
    if figure.interval or measure not in ("drop", "error"):
        return figure
    members = [member for member in wording.corrupted_sets(report) if name in _pools_of(report, member)]
    weights = {"clean": 1, name: -1} if measure == "drop" else {member: -1 / len(members) for member in members}
    low = high = figure.value
    for member, weight in weights.items():
        accuracy = report.metrics.get(f"{member}/accuracy")
        if accuracy is None or accuracy.interval is None:
            return figure
        below, above = sorted(weight * (end - accuracy.value) for end in accuracy.interval)
        low, high = low + below, high + above
    return figure._replace(interval=(low, high)) if weights else figure


def _pools_of(report: Findings, corrupted_set: str) -> list[str]:
    _, corruption, severity = corrupted_set.split("/")
    category = report.corruptions.categories.get(corruption) if report.corruptions else None
    averaged = [f"corruptions/category/{category}", f"corruptions/severity/{severity}"] if category else []
    return [f"corruptions/{corruption}", *averaged]


def _judge(report: Findings, claim: Claim) -> tuple[Status, str]:
    if obstacle := (claim.metric in report.metrics and claim.slip) or _mismatch(claim, wording.data_names(report)):
        return "untested", obstacle
    floors, ceilings, tested, certified = bracket(report, claim)
    measure = claim.measure
    counts_proofs = measure.bracketed or ("proof" in measure.needs and (measure.higher_is_better or measure.source))
    # Each smoothing certificate is wrong with probability alpha, so that share of them proves nothing.
    slack = (report.certifier.alpha or 0) if report.certifier and counts_proofs else 0
    if (group := group_of(report, claim)) and group.need:  # a team's trial rests on a certificate for each source
        slack *= len({risk.source for risk in group.risks})

    def told(found: Iterable[Evidence]) -> str:
        return "; ".join(_describe(evidence) for evidence in found) + wording.qualifiers(report, claim.set_name)

    def ends(evidence: Evidence) -> tuple[float, float]:
        """The worse end, then the better. With no interval there is no allowance to make."""
        low, high = evidence.figure.interval or (evidence.figure.value, evidence.figure.value)
        return (low, high) if measure.higher_is_better else (high, low)

    for evidence in ceilings:
        if not claim.reached_by(ends(evidence)[1]):
            return "refuted", told([evidence])
    for evidence in [*ceilings, *floors[: claim.names_proof and certified]]:
        if not claim.reached_by(evidence.figure.value):
            return "unmet", told([evidence])
    for evidence in floors:
        worse = ends(evidence)[0]
        worse = max(worse - slack, min(worse, 0)) if measure.higher_is_better else worse + slack
        if evidence.figure.interval and claim.reached_by(worse):
            return "proved", told([evidence])
    if claim.names_proof and claim.threat and not any(claim.reached_by(floor.figure.value) for floor in floors):
        return "untested", f"nothing was certified at {wording.ball(claim.threat)}"
    if not tested:
        if claim.threat and measure.bracketed and (floors or ceilings):
            return "untested", f"not proved, and no attack measured it at {wording.ball(claim.threat)}"
        where = f" at {wording.ball(claim.threat)}" if claim.threat else ""
        return "untested", f"this evaluation did not measure {claim.metric}{where}"
    if claim.must_survive and not (ceilings[0].figure.interval and claim.reached_by(ends(ceilings[0])[0])):
        return "unmet", f"its whole interval must reach the claim: {told(ceilings[:1])}"
    return "unrefuted", f"neither proved nor refuted: {told(dict.fromkeys([*floors[:1], *ceilings[:1]]))}"


def _describe(evidence: Evidence) -> str:
    measure, figure, description = evidence
    spread = (
        f"95% interval {wording.interval(measure, figure)}" if figure.interval else "no interval, so taken as it is"
    )
    return f"{wording.show(measure, figure.value)} {description} ({spread}, n={figure.n:,})"


def _mismatch(claim: Claim, data: Sequence[str]) -> str | None:
    if claim.needs_threat and claim.threat is None:
        return "it needs a threat model, and neither it nor this evaluation has one"
    if claim.data and not any(name == claim.data or _same_path(name, claim.data) for name in data):
        return f"it is about {claim.data}, and this evaluation is on {data[0] if data else 'other data'}"
    return None


def _same_path(first: str, second: str) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def _missing_set(claim: Claim, scope: Scope) -> str | None:
    family = claim.metric.partition("/")[0]
    sets = ["clean", *scope.shifts, *["corruptions"] * scope.corruptions, *["perturbations"] * scope.perturbations]
    if family not in sets:
        return f"no set is called {family!r}; {nearest(family, sets)}"
    if "baseline" in claim.measure.needs and not scope.baseline:
        return "it needs corruptions.baseline"
    if scenario := claim.scenario:
        if not scope.scenarios:
            return "no scenario is played"
        if scenario not in (played := [*scope.scenarios, *wording.ORDINARY_GAMES]):
            return f"no scenario is called {scenario!r}; {nearest(scenario, played)}"
    return None


def _missing_ball(claim: Claim, scope: Scope) -> str | None:
    if claim.threat is None:
        return None
    if scope.threat is None:
        return "this evaluation has no threat"
    if not claim.measure.bracketed:
        if "proof" in claim.measure.needs and not (claim.threat == scope.threat and scope.certified_radii):
            return f"it needs a certifier at {wording.ball(claim.threat)}"
        if "attack" not in claim.measure.needs:
            return None
        if claim.must_prove:
            return "it must be proved, and an attack proves nothing"
        same = scope.attack_eps is not None and claim.threat == scope.threat.at(scope.attack_eps)
        return None if same else f"it needs an attack at {wording.ball(claim.threat)}"
    if any(scope.threat.at(eps).includes(claim.threat) for eps in scope.certified_radii):
        return None
    if claim.must_prove:
        return f"it must be proved, and nothing is certified at {wording.ball(claim.threat)}"
    if claim.names_proof:
        return f"nothing is certified at {wording.ball(claim.threat)}; for attacks alone, claim the attacked figure"
    if scope.attack_eps is not None and claim.threat.includes(scope.threat.at(scope.attack_eps)):
        return None
    return f"nothing is certified or attacked at {wording.ball(claim.threat)}"
