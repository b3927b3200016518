"""How figures and names are written, so that every medium says the same."""

import math
import re
from collections.abc import Iterable

from robustlit.evaluation.report import CorruptionDetails, Findings, PerturbationDetails
from robustlit.measures import Estimate, Measure
from robustlit.threat import Threat

ABSENT = "-"
ORDINARY_GAMES = ("targeted", "untargeted")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def plain(text: str) -> str:
    """Users' text on one line, with control characters spelled out, so that it cannot steer a terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def percent(value: float, *, down: bool = False) -> str:
    """To one decimal. Only all is 100.0% and only none is 0.0%; ``down`` is for figures that are proved."""
    tenths = math.floor(round(value * 1000, 6)) if down else round(value * 1000)
    if value > 0 and tenths == 0:
        return "<0.1%"
    return f"{(min(tenths, 999) if value < 1 else tenths) / 10:.1f}%"


def show(measure: Measure, value: float) -> str:
    """The value of a metric, in the unit that its readers expect."""
    match measure.format:
        case "percent" | "proved":
            return percent(value, down=measure.format == "proved")
        case "score":
            return f"{value * 100:.1f}"
        case "points":
            return f"{value * 100:z.1f} pt"
    return format(value, measure.format)


def shown(report: Findings, key: str) -> str | None:
    return show(report.measure(key), report.metrics[key].value) if key in report.metrics else None


def interval(measure: Measure, figure: Estimate) -> str:
    """Rounded outwards."""
    if figure.interval is None:
        return ""
    scale, decimals = (1, int(measure.format[1])) if measure.format.startswith(".") else (100, 1)
    low, high = (round(end * scale * 10**decimals, 6) for end in figure.interval)
    return " to ".join(f"{end / 10**decimals:.{decimals}f}" for end in (math.floor(low), math.ceil(high)))


def headings(report: Findings, keys: Iterable[str]) -> list[str]:
    """The two ends of a bracket carry their radii where those differ."""
    titles = []
    for measure in map(report.measure, keys):
        threat = report.threat if "proof" in measure.needs else attack_ball(report)
        apart = measure.bracketed and two_radii(report)
        titles.append(f"{measure.title} at {radius(threat)}" if threat and apart else measure.title)
    return titles


def ball(threat: Threat) -> str:
    return str(threat)


def radius(threat: Threat) -> str:
    return threat.size


def attack_ball(report: Findings) -> Threat | None:
    return report.threat.at(report.attack.eps) if report.threat and report.attack else None


def two_radii(report: Findings) -> bool:
    """Whether the attacked figures are about another ball than the certified ones."""
    return attack_ball(report) not in (None, report.threat)


def is_generated(report: Findings, name: str) -> bool:
    if name in report.sets and report.sets[name].generated:
        return True
    family = _family(report, name)
    return family is not None and family.generated


def _family(report: Findings, name: str) -> CorruptionDetails | PerturbationDetails | None:
    head = name.partition("/")[0]
    return report.corruptions if head == "corruptions" else report.perturbations if head == "perturbations" else None


def qualifiers(report: Findings, name: str) -> str:
    """What must follow a set's name wherever it appears, such as " (generated, partial)"."""
    family = _family(report, name)
    partial = "/" not in name and family is not None and family.partial
    words = ["generated"] * is_generated(report, name) + ["partial"] * partial
    return f" ({', '.join(words)})" if words else ""


def set_label(report: Findings, name: str) -> str:
    return name + qualifiers(report, name)


def data_names(report: Findings) -> list[str]:
    """The names by which the clean set is known."""
    origin = report.sets["clean"].origin if "clean" in report.sets else {}
    return [str(origin[key]) for key in ("name", "path") if origin.get(key)]


def data_name(report: Findings) -> str:
    return next(iter(data_names(report)), "unnamed data")


def main_sets(report: Findings) -> list[str]:
    """The clean set, the shifts, and the corrupted sets pooled as one."""
    names = [name for name, details in report.sets.items() if details.kind != "corruption"]
    return names + ["corruptions"] * ("corruptions/accuracy" in report.metrics and "corruptions" not in names)


def corrupted_sets(report: Findings) -> list[str]:
    return [name for name, details in report.sets.items() if details.kind == "corruption" and name != "corruptions"]


def scenarios(report: Findings, name: str = "clean") -> list[str]:
    """The scenarios played on a set. The two ordinary ones accompany any other, so they count only alone."""
    prefix = f"{name}/group/"
    played = list(dict.fromkeys(key[len(prefix) :].split("/")[0] for key in report.metrics if key.startswith(prefix)))
    return [scenario for scenario in played if scenario not in ORDINARY_GAMES] or sorted(played)[:1]


def certifier_name(report: Findings) -> str:
    certifier = report.certifier
    if certifier is None:
        return "none"
    if certifier.method == "smoothing":
        return f"smoothing (sigma {certifier.sigma:g}, up to {certifier.n:,} draws, alpha {certifier.alpha:g})"
    method = "the cascade of bounds" if certifier.method == "auto" else certifier.method
    return f"{method} ({', '.join(filter(None, (certifier.engine, certifier.precision)))})"


def attack_name(report: Findings) -> str:
    if report.attack is None:
        return "none"
    attacked = attack_ball(report)
    return f"{report.attack.name} at {ball(attacked)}" if attacked and two_radii(report) else report.attack.name
