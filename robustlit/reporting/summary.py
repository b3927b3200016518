"""What a report shows, in plain words."""

from collections.abc import Iterator
from typing import NamedTuple

from robustlit.evaluation.report import GroupDetails, PairRisk, Report
from robustlit.reporting import wording
from robustlit.reporting.claims import claims_in, statement
from robustlit.reporting.wording import shown

MAX_SHIFTS = 3


class Headline(NamedTuple):
    headline: str
    detail: str = ""


def findings(report: Report) -> list[Headline]:
    return [
        *_accuracy(report),
        *_robustness(report),
        *_certified_mistakes(report),
        *_corruptions(report),
        *_shifts(report),
        *_groups(report),
    ]


def cautions(report: Report) -> list[str]:
    """Reasons to doubt the figures."""
    signs = [sign for sign in report.attack.masking if sign.found] if report.attack else []
    masking = [
        f"Gradients may be masked, so the attacked figures may be too high ({sign.check}: {sign.detail})"
        for sign in signs
        if not any(sign.detail in warning for warning in report.warnings)
    ]
    untested = [
        f"The claim that {statement(claim)} was not tested: {verdict.reason}."
        for claim, verdict in claims_in(report)
        if verdict.status == "untested"
    ]
    return [*report.warnings, *masking, *untested]


def weakest_pairs(group: GroupDetails) -> list[PairRisk]:
    """Most often reached first, then least often ruled out. Pairs that are safe throughout are left out."""
    risks = [risk for risk in group.risks if risk.n and (risk.reached or risk.open)]
    return sorted(risks, key=lambda risk: (-(risk.reached or 0) / risk.n, -(risk.open or 0) / risk.n))


def _between(certified: str, attacked: str) -> str:
    return attacked if certified == attacked else f"between {certified} and {attacked}"


def _accuracy(report: Report) -> Iterator[Headline]:
    if (figure := report.metrics.get("clean/accuracy")) and "clean" in report.sets:
        size = report.sets["clean"].size
        images = f"a sample of {figure.n:,} of the {size:,}" if figure.n < size else f"all {figure.n:,}"
        detail = f"Measured on {images} test images of {wording.data_name(report)}."
        if abstained := shown(report, "clean/abstained"):
            detail += f" It abstains on {abstained}, which count as wrong."
        yield Headline(f"The model is right on {wording.percent(figure.value)} of clean images.", detail)


def _robustness(report: Report) -> Iterator[Headline]:
    if report.threat is None:
        yield Headline("Nothing was proved or attacked.", "Set threat.eps to measure adversarial robustness.")
        return
    certified, attacked = shown(report, "clean/certified_accuracy"), shown(report, "clean/attacked_accuracy")
    ball, name = wording.ball(report.threat), report.attack.name if report.attack else ""
    attack = name if " " in name else f"the {name} attack"
    if certified and attacked and not wording.two_radii(report):
        yield Headline(
            f"Against an attacker its accuracy is {_between(certified, attacked)}.",
            f"Within {ball}, {certified} of images are proved to stay correct, and {attacked} survived {attack}.",
        )
        return
    if certified:
        detail = "" if attacked else "No attack was run, so the true robust accuracy may be higher."
        yield Headline(f"{certified} of images are proved to stay correct within {ball}.", detail)
    if attacked and (attack_ball := wording.attack_ball(report)):
        detail = "Nothing was proved at this radius, so a stronger attack may do more."
        if certified:
            detail = "That is not the certified radius, so the two figures are not one bracket."
        yield Headline(f"{attacked} survived {attack} within {wording.ball(attack_ball)}.", detail)


def _certified_mistakes(report: Report) -> Iterator[Headline]:
    cell = "confusion/incorrect_certified"
    shares = {name: figure for name in wording.main_sets(report) if (figure := report.metrics.get(f"{name}/{cell}"))}
    if "clean" not in shares:
        return
    worst = max(shares, key=lambda name: shares[name].value)
    if shares[worst].value == 0:
        yield Headline("No wrong answer carried a certificate.")
        return
    headline = f"{wording.percent(shares['clean'].value)} of clean images get a wrong answer with a certificate"
    if worst != "clean":
        headline += f", and {wording.percent(shares[worst].value)} under {wording.set_label(report, worst)}"
    yield Headline(f"{headline}.", "A deployed system cannot tell these from safe answers.")


def _corruptions(report: Report) -> Iterator[Headline]:
    details, error = report.corruptions, shown(report, "corruptions/mean_error")
    if details is None or error is None:
        return
    errors = {
        name: figure.value for name in details.categories if (figure := report.metrics.get(f"corruptions/{name}/error"))
    }
    sentences = []
    if errors:
        worst = max(errors, key=errors.__getitem__)
        sentences.append(f"The worst is {worst}, with {wording.percent(errors[worst])}.")
    if mce := shown(report, "corruptions/mce"):
        sentences.append(f"The mCE is {mce}, where the baseline scores 100.")
    kind = f"{'a partial set of ' * details.partial}{'generated ' * details.generated}corruptions"
    yield Headline(f"On {kind} its mean error is {error}.", " ".join(sentences))


def _shifts(report: Report) -> Iterator[Headline]:
    names = [name for name, details in report.sets.items() if details.kind == "shift"]
    accuracies = {name: figure.value for name in names if (figure := report.metrics.get(f"{name}/accuracy"))}
    for name in sorted(accuracies, key=accuracies.__getitem__)[:MAX_SHIFTS]:
        headline = f"On {wording.set_label(report, name)} it is right on {wording.percent(accuracies[name])}"
        if (drop := report.metrics.get(f"{name}/drop")) and drop.value:
            headline += f", {abs(drop.value) * 100:.1f} points {'below' if drop.value > 0 else 'above'} clean"
        pair = max(report.sets[name].confused_pairs, key=lambda pair: pair.count, default=None)
        yield Headline(f"{headline}.", f'It most often takes "{pair.label}" for "{pair.prediction}".' if pair else "")


def _groups(report: Report) -> Iterator[Headline]:
    for scenario in wording.scenarios(report):
        prefix = f"clean/group/{scenario}"
        certified, attacked = shown(report, f"{prefix}/certified"), shown(report, f"{prefix}/attacked")
        if not (certified or attacked):
            continue
        radii = ["", ""]
        if report.threat and (attack_ball := wording.attack_ball(report)) and wording.two_radii(report):
            radii = [f" at radius {wording.radius(threat)}" for threat in (report.threat, attack_ball)]
        if certified and attacked and not any(radii):
            loses = f"loses {_between(certified, attacked)} of trials"
        else:
            proof, attack = f"provably loses {certified} of trials{radii[0]}", f"lost {attacked} of trials{radii[1]}"
            loses = " and ".join([proof] * bool(certified) + [attack] * bool(attacked))
        sentences = []
        if recognised := shown(report, f"{prefix}/target_accuracy"):
            sentences.append(f"Accuracy on the target classes is {recognised}.")
        group = report.sets["clean"].groups.get(scenario)
        if group and (pairs := weakest_pairs(group)) and (pair := pairs[0]).reached:
            sentences.append(f'The weakest pair is "{pair.source}" as "{pair.target}" ({pair.reached} of {pair.n}).')
        yield Headline(f"In the {scenario} scenario the attacker {loses}.", " ".join(sentences))
