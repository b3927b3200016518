"""Heat maps, lists of weak spots and provenance: what has room on a page but not on a terminal."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from robustlit.evaluation.report import GroupDetails, PairRisk, Picture, Report
from robustlit.reporting import wording
from robustlit.reporting.summary import weakest_pairs
from robustlit.reporting.table import Cell, Row, Table

MAX_CLASSES = 16
MAX_PAIRS = 8
GALLERY_ROW = 10
MAX_SOURCES, MAX_TARGETS = 60, 16


class Tile(NamedTuple):
    text: str
    heat: float | None = None
    """From 0, harmless, to 1."""
    small: str = ""
    hint: str = ""
    png: str | None = None


class HeatMap(NamedTuple):
    title: str
    corner: str
    columns: list[str]
    rows: dict[str, list[Tile | None]]
    note: str


def _tile(report: Report, key: str, *, complement: bool = False, png: str | None = None) -> Tile | None:
    if (figure := report.metrics.get(key)) is None:
        return None
    value = 1 - figure.value if complement else figure.value
    heat = None if key.endswith("/ce") else value
    return Tile(wording.show(report.measure(key), value), heat, hint=f"n={figure.n:,}", png=png)


def corruption_maps(report: Report) -> list[HeatMap]:
    """Error, then certified mistakes, for each corruption and severity."""
    parts = [name.split("/") for name in wording.corrupted_sets(report)]
    names, severities = list(dict.fromkeys(part[1] for part in parts)), sorted({part[2] for part in parts})
    samples = {picture.set: picture.png for picture in reversed(report.pictures) if picture.kind == "corruption"}
    categories = report.corruptions.categories if report.corruptions else {}
    columns = [name.replace("_", " ") + ("*" if categories and name not in categories else "") for name in names]
    extras = " Those marked * are extras, which no mean includes." * any(column.endswith("*") for column in columns)
    qualifiers = wording.qualifiers(report, "corruptions")

    def heat_map(title: str, measure: str) -> HeatMap:
        errors = measure == "accuracy"
        rows: dict[str, list[Tile | None]] = {}
        for severity in severities:
            sets = [f"corruptions/{name}/{severity}" for name in names]
            rows[severity] = [
                _tile(report, f"{name}/{measure}", complement=errors, png=samples.get(name) if errors else None)
                for name in sets
            ]
        for label, summary in (("mean", "error"), ("CE", "ce")) if errors else ():
            rows[label] = [_tile(report, f"corruptions/{name}/{summary}") for name in names]
        sizes = sorted({figure.n for part in parts if (figure := report.metrics.get(f"{'/'.join(part)}/{measure}"))})
        note = f"Each set is measured on {' or '.join(f'{size:,}' for size in sizes)} images.{extras}"
        return HeatMap(title + qualifiers, "severity", columns, {k: row for k, row in rows.items() if any(row)}, note)

    maps = [heat_map("Error", "accuracy"), heat_map("Incorrect and certified", "confusion/incorrect_certified")]
    return [drawn for drawn in maps if drawn.rows]


def class_map(report: Report) -> HeatMap | None:
    sets = {name: report.sets[name].class_accuracy for name in wording.main_sets(report) if name in report.sets}
    lowest: dict[str, float] = {}
    for accuracies in sets.values():
        for label, figure in accuracies.items():
            lowest[label] = min(figure.value, lowest.get(label, 1))
    labels, note = list(lowest), ""
    if len(labels) > MAX_CLASSES:
        labels = sorted(lowest, key=lowest.__getitem__)[:MAX_CLASSES]
        note = f"The {MAX_CLASSES} weakest of {len(lowest):,} classes; report.json has them all."
    rows = {
        wording.set_label(report, name): [
            Tile(wording.percent(figure.value), 1 - figure.value, f"n={figure.n:,}") if figure else None
            for figure in map(accuracies.get, labels)
        ]
        for name, accuracies in sets.items()
        if accuracies
    }
    return HeatMap("Accuracy by class", "", labels, rows, note) if rows else None


def gallery(report: Report, kind: str, scenario: str | None = None) -> list[Picture]:
    """Those of the clean and shifted sets, then different images from a spread of the corrupted ones."""
    pictures = [picture for picture in report.pictures if (picture.kind, picture.scenario) == (kind, scenario)]
    corrupted_sets = set(wording.corrupted_sets(report))
    corrupted = list({picture.index: picture for picture in pictures if picture.set in corrupted_sets}.values())
    others = [picture for picture in pictures if picture.set not in corrupted_sets]
    return others[: 3 * GALLERY_ROW] + corrupted[:: len(corrupted) // GALLERY_ROW or 1][:GALLERY_ROW]


def confused_pairs(report: Report, name: str) -> Table:
    pairs = sorted(report.sets[name].confused_pairs if name in report.sets else (), key=lambda pair: -pair.count)
    rows: list[Row] = [
        [pair.label, pair.prediction, Cell.count(pair.count), Cell.count(pair.certified)] for pair in pairs[:MAX_PAIRS]
    ]
    note = "Summed over the corrupted sets." * (name == "corruptions")
    return Table.of(wording.set_label(report, name), ["Label", "Taken for", "Images", "Certified"], rows, note)


def risk_matrix(report: Report, group: GroupDetails) -> HeatMap | None:
    risks = {(risk.source, risk.target): risk for risk in group.risks if risk.n}
    if not risks:
        return None
    by_source: Counter[str] = Counter()
    by_target: Counter[str] = Counter()
    for risk in risks.values():
        # A pair that was reached outweighs any number that are merely open.
        weight = (risk.reached or 0) * 1_000_000 // risk.n + (risk.open or 0) * 1000 // risk.n
        by_source[risk.source] += weight
        by_target[risk.target] += weight
    sources = [source for source, _ in by_source.most_common(MAX_SOURCES)]
    riskiest = {target for target, _ in by_target.most_common(MAX_TARGETS)}
    targets = [target for target in by_target if target in riskiest]
    rows = {source: [_risk_tile(risks.get((source, target))) for target in targets] for source in sources}
    reached, still_open = _pair_columns(report)
    note = f"Large: the share of the source's images that were {reached.lower()}. Small: {still_open.lower()}."
    if len(sources) * len(targets) < len(by_source) * len(by_target):
        note += (
            f" The riskiest {len(sources)} of {len(by_source):,} sources and {len(targets)} of {len(by_target):,} "
            "targets; report.json has them all."
        )
    return HeatMap("Risk matrix", "source \N{RIGHTWARDS ARROW} target", targets, rows, note)


def _risk_tile(risk: PairRisk | None) -> Tile | None:
    if risk is None:
        return None
    reached, still_open = (
        "" if count is None else wording.percent(count / risk.n).replace(".0%", "%")
        for count in (risk.reached, risk.open)
    )
    share = (risk.open or 0 if risk.reached is None else risk.reached) / risk.n
    return Tile(reached or wording.ABSENT, share, still_open, f"n={risk.n:,}")


def _pair_columns(report: Report) -> tuple[str, str]:
    certified, attacked = wording.headings(report, ["certified", "attacked"])
    return attacked.replace("Attacked", "Reached by attack"), certified.replace("Certified", "Not ruled out")


def weakest_table(report: Report, group: GroupDetails) -> Table:
    rows: list[Row] = [
        [risk.source, risk.target, *map(Cell.count, (risk.n, risk.reached, risk.open))]
        for risk in weakest_pairs(group)[:MAX_PAIRS]
    ]
    return Table.of("Weakest pairs", ["Source", "Target", "Images", *_pair_columns(report)], rows)


def masking_table(report: Report) -> Table:
    rows: list[Row] = [
        [sign.check, Cell("found", tone="refuted") if sign.found else Cell("clear", tone="proved"), sign.detail]
        for sign in (report.attack.masking if report.attack else ())
    ]
    note = "Where gradients are masked, attacks fail for the wrong reason and attacked figures are too high."
    return Table.of("Signs of masked gradients", ["Check", "Result", "Detail"], rows, note)


def escalation_table(report: Report) -> Table:
    rows: list[Row] = [
        [
            wording.set_label(report, step.set),
            *map(Cell.count, (step.survivors, step.sampled, step.fell)),
            step.escalated_to or "not needed",
            Cell.count(step.fell_in_all),
        ]
        for step in (report.attack.escalations if report.attack else ())
    ]
    note = "A seeded sample of the survivors meets stronger searches. If enough of it falls, all meet a stronger suite."
    return Table.of("Escalation", ["Set", "Survivors", "Sampled", "Fell", "Escalated to", "Fell in all"], rows, note)


def set_table(report: Report) -> Table:
    def tally(counts: dict[str, int]) -> str:
        return ", ".join(f"{name} {count:,}" for name, count in counts.items())

    rows: list[Row] = [
        [
            wording.set_label(report, name),
            "; ".join(f"{key}: {value}" for key, value in _leaves(details.origin)),
            Cell.count(details.size),
            tally(details.proved_by),
            tally(details.broken_by),
            details.fingerprint[:12],
        ]
        for name in wording.main_sets(report)
        if (details := report.sets.get(name))
    ]
    return Table.of("Sets", ["Set", "Origin", "Size", "Proved by", "Broken by", "Fingerprint"], rows)


def provenance_table(report: Report) -> Table:
    facts = {
        "Model": report.model.source,
        "SHA-256": report.model.sha256,
        "Trained with": report.model.method,
        "Step": report.model.step,
        "Threat": wording.ball(report.threat) if report.threat else "none",
        "Certifier": wording.certifier_name(report),
        "Attack": wording.attack_name(report),
        "Corruptions": report.corruptions and report.corruptions.source,
        "Perturbations": report.perturbations and report.perturbations.source,
        **{f"Metric {key}": measure.source for key, measure in report.measures.items()},
        "Seed": report.seed,
        "Versions": ", ".join(f"{name} {version}" for name, version in report.versions.items()),
    }
    return Table.of("Evaluation", ["Item", "Value"], [[k, str(v)] for k, v in facts.items() if v not in (None, "")])


def config_table(report: Report) -> Table:
    hashes = ("data.held_out.known", "data.held_out.sketches")
    return Table.of("Config", ["Key", "Value"], (row for row in _leaves(report.config) if row[0] not in hashes))


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        elif isinstance(value, list | tuple):
            yield from [(f"{prefix}{key}", ", ".join(map(str, value)))] * bool(value)
        elif value is not None:
            yield f"{prefix}{key}", str(value)
