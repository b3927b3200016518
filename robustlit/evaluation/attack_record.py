"""What the attack of an evaluation really was, which may be more or less than the suite that was asked for."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from robustlit.attacks.outside import AUTOATTACK, autoattack_version, refuse_mostly_thrown_out
from robustlit.attacks.stages import Attack
from robustlit.attacks.suites import BUDGETS
from robustlit.attacks.teams import TeamLosses
from robustlit.evaluation.escalation import family_of
from robustlit.evaluation.loop import Loop
from robustlit.evaluation.report import AttackDetails, Escalation, MaskingSign, OutsideAttack
from robustlit.evaluation.results import SetResults
from robustlit.evaluation.sets import NamedSet
from robustlit.settings.attack import AttackSettings


def attack_details(
    loop: Loop, results: Mapping[str, SetResults], escalations: Sequence[Escalation], masking: Sequence[MaskingSign]
) -> AttackDetails:
    """Refuses results for which the outside attacks gave mostly points that were thrown out."""
    plan, settings, threat = loop.plan, loop.plan.settings.attack, loop.plan.attacked_threat
    assert threat
    measured = [found.verdicts for found in results.values() if found.verdicts is not None]
    offered = np.concatenate([found.offered for found in measured])
    thrown_out = np.concatenate([found.thrown_out for found in measured])
    stood_in = sum(int(found.stood_in.sum()) for found in measured)
    refuse_mostly_thrown_out(plan.outside_attacks, threat, stood_in=stood_in, attacked=int(offered.any(axis=1).sum()))
    outside = [
        OutsideAttack(name=name, points=int(offered[:, column].sum()), thrown_out=int(thrown_out[:, column].sum()))
        for column, name in enumerate(plan.outside_attacks)
    ]
    listed = bool(plan.settings.evaluation.stages)
    parts = [] if settings.suite in ("none", AUTOATTACK) else [_own_suite(settings.suite, settings)]
    if listed:  # the outside attacks among them are named below
        parts = [stage.name for stage in plan.attacks if not (isinstance(stage, Attack) and stage.is_outside)]
    if escalated := [step for step in escalations if step.escalated_to]:
        parts[0] += f" escalated to {escalated[0].escalated_to} on {', '.join(step.set for step in escalated)}"
    for attack in outside:
        name = _autoattack(loop) if attack.name == AUTOATTACK else f"custom {attack.name}"
        parts.append(
            name + f" ({attack.thrown_out:,} of {attack.points:,} points thrown out)" * bool(attack.thrown_out)
        )
    if AUTOATTACK in plan.outside_attacks and plan.games:
        parts.append(f"{_own_suite('strong', settings)} for the scenarios")
    if stood_in:
        stand_in = _own_suite("strong" if AUTOATTACK in plan.outside_attacks else "pgd", settings)
        parts.append(f"{stand_in} on {stood_in:,} {'image' if stood_in == 1 else 'images'}")
    # These find examples too. A whole suite goes far past them, but any other figure would be taken for one attack's.
    if listed or settings.suite not in BUDGETS:
        parts += ["probe"] * ("probe" in plan.stages)
        parts += ["the team's steps"] * any(isinstance(stage, TeamLosses) for stage in plan.stages)
    ran, suite = " + ".join(parts), "stages" if listed else settings.suite
    return AttackDetails(
        suite=suite,
        eps=threat.eps,
        masking=list(masking),
        ran=None if ran == suite else ran,
        outside=outside,
        escalations=list(escalations),
    )


def thrown_out_warnings(details: AttackDetails) -> list[str]:
    return [
        f"{attack.thrown_out:,} of the {attack.points:,} points of the attack {attack.name} were NaN or outside the "
        "ball, and do not count. The attacked figures say nothing about it on those images."
        for attack in details.outside
        if attack.thrown_out
    ]


def _own_suite(suite: str, settings: AttackSettings) -> str:
    if suite not in BUDGETS:
        return suite
    usual = BUDGETS[suite]._asdict() | {"restarts": 1}
    changed = [f"{key}={given}" for key in usual if (given := getattr(settings, key)) not in (None, usual[key])]
    return f"{suite} ({', '.join(changed)})" if changed else suite


def _autoattack(loop: Loop) -> str:
    """Sets may differ in how many classes compete, and so in the searches that they meet."""
    sets: dict[str, list[str]] = defaultdict(list)
    for named in loop.suite.sets:
        if named.measured:
            sets[" ".join(_autoattack_words(loop, named))].append(family_of(named))
    if len(sets) == 1:
        return next(iter(sets))
    return " + ".join(f"{words} on {', '.join(dict.fromkeys(names))}" for words, names in sets.items())


def _autoattack_words(loop: Loop, named: NamedSet) -> Iterator[str]:
    examiner = loop.examiner(named.images.competing)
    version, left_out = autoattack_version(classes=len(examiner.competing), random=examiner.classifier.traits.random)
    yield f"reduced {AUTOATTACK}" if left_out else AUTOATTACK
    if notes := [f"{version} version"] * (version != "standard") + [f"without {name}" for name in left_out]:
        yield f"({', '.join(notes)})"
