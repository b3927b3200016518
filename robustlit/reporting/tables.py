"""The tables of one report. Each measure brings its own heading and format."""

from collections.abc import Iterable, Mapping, Sequence

from robustlit.evaluation.report import Report
from robustlit.measures import CELLS, Estimate
from robustlit.reporting import wording
from robustlit.reporting.claims import claims_in, statement
from robustlit.reporting.table import Cell, Row, Table

BRACKET = ("accuracy", "certified_accuracy", "attacked_accuracy")
FOUR_CELL_TITLES = {"confusion": "Correct and certified", "confusion_attacked": "Correct and certified, under attack"}
UNCERTIFIED = ("broken", "open")
MEANS = ("mean_error", "mce", "relative_mce")
GENERATED_NOTE = "Generated sets are made by robustlit: their figures are not leaderboard figures."


def figure_rows(
    report: Report, name: str, keys: Sequence[str], label: str = "", *, metrics: Mapping[str, Estimate] | None = None
) -> list[Row]:
    """A label, the images and the figures of one set, or no row if it has none. Where their n differ, each says its."""
    figures = [(report.metrics if metrics is None else metrics).get(f"{name}/{key}") for key in keys]
    if not (sizes := {figure.n for figure in figures if figure}):
        return []
    cells = [Cell.of(report.measure(key), f, with_n=len(sizes) > 1) for key, f in zip(keys, figures, strict=True)]
    return [[label or wording.set_label(report, name), "" if len(sizes) > 1 else Cell.count(*sizes), *cells]]


def by_set(report: Report, title: str, names: Iterable[str], keys: Sequence[str], note: str = "") -> Table:
    rows = [row for name in names for row in figure_rows(report, name, keys)]
    return Table.of(title, ["Set", "Images", *wording.headings(report, keys)], rows, note)


def accuracy_rows(report: Report, name: str, keys: Sequence[str] = BRACKET) -> list[Row]:
    """Figures from different samples never share a row."""
    found = {key: report.metrics[key] for key in (f"{name}/{key}" for key in keys) if key in report.metrics}
    sample, rows = report.metrics.get(f"{name}/sample_accuracy"), list[Row]()
    for n in sorted({figure.n for figure in found.values()}, reverse=True):
        metrics = {f"{name}/accuracy": sample} if sample and sample.n == n else {}
        metrics |= {key: figure for key, figure in found.items() if figure.n == n}
        rows += figure_rows(
            report, name, keys, wording.set_label(report, name) + ", sample" * bool(rows), metrics=metrics
        )
    return rows


def accuracy_table(report: Report, names: Sequence[str]) -> Table:
    rows = [row for name in names for row in accuracy_rows(report, name)]
    notes = [
        _radii_note(report),
        "Figures for corruptions are means over the corrupted sets, with the images of one set as n."
        * ("corruptions" in names),
        "Rows marked 'sample' use fewer images, because proofs and attacks are costly." * (len(rows) > len(names)),
        GENERATED_NOTE * any(wording.is_generated(report, name) for name in names),
    ]
    at = f" at {wording.ball(report.threat)}" if report.threat and not wording.two_radii(report) else ""
    columns = ["Set", "Images", *wording.headings(report, BRACKET)]
    return Table.of(f"Accuracy{at}", columns, rows, " ".join(filter(None, notes)))


def _radii_note(report: Report) -> str:
    attacked = wording.attack_ball(report)
    if report.threat and attacked and wording.two_radii(report):
        return (
            f"Certificates are for {wording.ball(report.threat)} and attacks for {wording.ball(attacked)}, "
            "so the two are not one bracket."
        )
    return "True robustness lies between the certified and the attacked figure." * bool(report.certifier and attacked)


def four_cell_table(report: Report, names: Sequence[str], kind: str = "confusion") -> Table:
    """``kind`` is ``confusion`` or ``confusion_attacked``."""
    note = "An incorrect, certified answer looks as safe as a correct one."
    if kind == "confusion_attacked" and report.threat and (attacked := wording.attack_ball(report)):
        note = f"Correct after the attack at {wording.ball(attacked)}; certified at {wording.ball(report.threat)}."
    return by_set(report, FOUR_CELL_TITLES[kind], names, [f"{kind}/{cell}" for cell in CELLS], note)


def group_keys(scenario: str) -> list[str]:
    return [
        f"group/{scenario}/certified",
        f"group/{scenario}/attacked",
        "accuracy",
        f"group/{scenario}/target_accuracy",
    ]


def group_rows(report: Report, name: str, keys: Sequence[str]) -> list[Row]:
    """No row for a set on which the game was not played."""
    return figure_rows(report, name, keys) if figure_rows(report, name, keys[:2]) else []


def group_table(report: Report, names: Sequence[str], scenario: str) -> Table:
    rows: list[Row] = []
    for name in names:
        for game in dict.fromkeys([scenario, *wording.ORDINARY_GAMES]):
            # The ordinary games have every class as a target, and the set's accuracy is in the row above.
            keys = group_keys(game)[: None if game == scenario else 2]
            rows += [[label, game, *cells] for label, *cells in group_rows(report, name, keys)]
    note = "The share of trials that the attacker loses. It means little unless the target classes are recognised."
    note += f" {_radii_note(report)}" * wording.two_radii(report)
    columns = ["Set", "Game", "Images", *wording.headings(report, group_keys(scenario))]
    return Table.of(f"Group robustness: {scenario}", columns, rows, note)


def _means_table(report: Report, title: str, labels: Mapping[str, str], note: str = "") -> Table:
    rows = [row for key, label in labels.items() for row in figure_rows(report, "corruptions", [key], label)]
    return Table.of(title + wording.qualifiers(report, "corruptions"), ["Measure", "Images", "Value"], rows, note)


def corruption_table(report: Report) -> Table:
    details, labels = report.corruptions, {key: report.measure(key).title for key in MEANS}
    labels |= {f"category/{name}/error": f"Error: {name}" for name in (details.categories.values() if details else ())}
    baseline = details and details.baseline
    note = f"mCE is relative to {baseline}, which scores 100." if baseline else "With no baseline there is no mCE."
    return _means_table(report, "Corruptions", labels, note)


def severity_table(report: Report) -> Table:
    labels = {f"severity/{severity}/error": f"Error at severity {severity}" for severity in range(1, 6)}
    return _means_table(report, "By severity", labels)


def history_table(report: Report) -> Table:
    keys = [*BRACKET, *report.measures]
    rows = [
        [label, Cell.count(snapshot.step), *cells]
        for snapshot in report.history
        for label, *cells in figure_rows(report, "clean", keys, snapshot.checkpoint, metrics=snapshot.metrics)
    ]
    return Table.of("Checkpoints", ["Checkpoint", "Step", "Images", *wording.headings(report, keys)], rows)


def perturbation_table(report: Report) -> Table:
    keys, rows = ("flip_probability", "top5_distance", "accuracy"), list[Row]()
    for name in dict.fromkeys(key.split("/")[1] for key in report.metrics if key.startswith("perturbations/")):
        rows += figure_rows(report, f"perturbations/{name}", keys, name)
    for key in ("mean_flip_probability", "mfr"):
        rows += figure_rows(report, "perturbations", [key], report.measure(key).title)
    title = f"Perturbations{wording.qualifiers(report, 'perturbations')}"
    columns = ["Perturbation", "Sequences", *wording.headings(report, keys)]
    return Table.of(title, columns, rows, "A constant model never flips, so read the accuracy too.")


def claim_table(report: Report) -> Table:
    rows: list[Row] = [
        [statement(claim), Cell(verdict.status, tone=verdict.status), verdict.reason]
        for claim, verdict in claims_in(report)
    ]
    return Table.of("Claims", ["Claim", "Verdict", "Why"], rows)


def main_tables(report: Report) -> dict[str, Table]:
    """Under names that are fit for files. Those that the report cannot fill are empty."""
    names, scenarios = wording.main_sets(report), wording.scenarios(report)
    changes = ("drop", "incorrect_certified_growth", "abstained", "calibration_error", "aurra")
    return {
        "accuracy": accuracy_table(report, names),
        **{kind: four_cell_table(report, names, kind) for kind in FOUR_CELL_TITLES},
        "uncertified": by_set(report, "Broken and open", names, UNCERTIFIED),
        **{f"group_{number}": group_table(report, names, scenario) for number, scenario in enumerate(scenarios)},
        "shifts": by_set(report, "Shift and confidence", names, changes),
        "corruption_means": corruption_table(report),
        "perturbations": perturbation_table(report),
        "own_metrics": by_set(report, "Further metrics", names, list(report.measures)),
        "claims": claim_table(report),
    }
