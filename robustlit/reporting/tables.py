"""The tables of one report."""

from collections.abc import Iterator, Sequence

from robustlit.evaluation.report import Report
from robustlit.reporting import wording
from robustlit.reporting.claims import statement
from robustlit.reporting.table import Cell, Table
from robustlit.settings.claims import Claim

CELLS = {
    "correct_certified": "Correct, certified",
    "correct_uncertified": "Correct, uncertified",
    "incorrect_certified": "Incorrect, certified",
    "incorrect_uncertified": "Incorrect, uncertified",
}
FOUR_CELL_TITLES = {"confusion": "Correct and certified", "confusion_attacked": "Correct and certified, under attack"}
GENERATED_NOTE = "Generated sets are made by robustlit: their figures are not leaderboard figures."
POOLED_NOTE = "Figures for corruptions are means over the corrupted sets, with the images of one set as n."
SAMPLE_NOTE = "Rows marked 'sample' use fewer images, because proofs and attacks are costly."

Row = list[Cell | str]


def end_names(report: Report) -> list[str]:
    """The headings of the certified and the attacked figures, with their radii where those differ."""
    attacked = wording.attack_ball(report)
    if report.threat and attacked and wording.two_radii(report):
        return [f"Certified at {wording.radius(report.threat)}", f"Attacked at {wording.radius(attacked)}"]
    return ["Certified", "Attacked"]


def radii_note(report: Report) -> str:
    attacked = wording.attack_ball(report)
    if report.threat and attacked and wording.two_radii(report):
        return (
            f"Certificates are for {wording.ball(report.threat)} and attacks for {wording.ball(attacked)}, "
            "so the two are not one bracket."
        )
    if report.certifier and attacked:
        return "True robustness lies between the certified and the attacked figure."
    return ""


def accuracy_rows(report: Report, name: str) -> Iterator[Row]:
    """Set, images, accuracy, certified, attacked. Figures from different samples never share a row."""
    keys = [
        f"{name}/{measure}" for measure in ("accuracy", "sample_accuracy", "certified_accuracy", "attacked_accuracy")
    ]
    figures = [report.metrics.get(key) for key in keys]
    for position, n in enumerate(sorted({figure.n for figure in figures if figure}, reverse=True)):
        whole, sample, certified, attacked = (figure if figure and figure.n == n else None for figure in figures)
        label = wording.set_label(report, name) + (", sample" if position else "")
        cells = [Cell.of(keys[0], whole or sample), Cell.of(keys[2], certified), Cell.of(keys[3], attacked)]
        yield [label, Cell.count(n), *cells]


def accuracy_table(report: Report, names: Sequence[str]) -> Table:
    rows = [row for name in names for row in accuracy_rows(report, name)]
    sampled = len(rows) > len(names)
    generated = any(wording.is_generated(report, name) for name in names)
    notes = [
        radii_note(report),
        POOLED_NOTE * ("corruptions" in names),
        SAMPLE_NOTE * sampled,
        GENERATED_NOTE * generated,
    ]
    title = (
        f"Accuracy at {wording.ball(report.threat)}" if report.threat and not wording.two_radii(report) else "Accuracy"
    )
    return Table.of(title, ["Set", "Images", "Accuracy", *end_names(report)], rows, " ".join(filter(None, notes)))


def four_cell_rows(report: Report, name: str, kind: str) -> Iterator[Row]:
    keys = [f"{name}/{kind}/{cell}" for cell in CELLS]
    if keys[0] in report.metrics:
        cells = [Cell.of(key, report.metrics.get(key)) for key in keys]
        yield [wording.set_label(report, name), Cell.count(report.metrics[keys[0]].n), *cells]


def four_cell_table(report: Report, names: Sequence[str], kind: str = "confusion") -> Table:
    """``kind`` is ``confusion`` or ``confusion_attacked``."""
    rows = [row for name in names for row in four_cell_rows(report, name, kind)]
    note = "An incorrect, certified answer looks as safe as a correct one."
    if kind == "confusion_attacked" and report.threat and (attacked := wording.attack_ball(report)):
        note = f"Correct after the attack at {wording.ball(attacked)}; certified at {wording.ball(report.threat)}."
    return Table.of(FOUR_CELL_TITLES[kind], ["Set", "Images", *CELLS.values()], rows, note)


def group_rows(report: Report, name: str, scenario: str) -> Iterator[Row]:
    """Set, certified, attacked, accuracy, accuracy on the targets."""
    prefix = f"{name}/group/{scenario}"
    if any(f"{prefix}/{end}" in report.metrics for end in ("certified", "attacked")):
        keys = [f"{prefix}/certified", f"{prefix}/attacked", f"{name}/accuracy", f"{prefix}/target_accuracy"]
        yield [wording.set_label(report, name), *(Cell.of(key, report.metrics.get(key), with_n=True) for key in keys)]


def group_table(report: Report, names: Sequence[str], scenario: str) -> Table:
    rows: list[Row] = []
    for name in names:
        for game in dict.fromkeys([scenario, "targeted", "untargeted"]):
            for label, *cells in group_rows(report, name, game):
                # The ordinary games have every class as a target, and the set's accuracy is in the row above.
                rows.append([label, game, *cells] if game == scenario else [label, game, *cells[:2], "", ""])
    columns = ["Set", "Game", *end_names(report), "Accuracy", "Target accuracy"]
    note = "The share of trials that the attacker loses. It means little unless the target classes are recognised."
    note += f" {radii_note(report)}" * wording.two_radii(report)
    return Table.of(f"Group robustness: {scenario}", columns, rows, note)


def figure_table(report: Report, title: str, labels: dict[str, str], note: str = "") -> Table:
    """One row for each of these keys that the report has."""
    rows: list[Row] = [
        [label, Cell.of(key, figure), Cell.count(figure.n)]
        for key, label in labels.items()
        if (figure := report.metrics.get(key))
    ]
    return Table.of(title, ["Measure", "Value", "Images"], rows, note)


def corruption_table(report: Report) -> Table:
    details = report.corruptions
    labels = {
        "corruptions/mean_error": "Mean error",
        "corruptions/mce": "mCE",
        "corruptions/relative_mce": "Relative mCE",
    }
    for category in dict.fromkeys(details.categories.values() if details else ()):
        labels[f"corruptions/category/{category}/error"] = f"Error: {category}"
    baseline = details.baseline if details else None
    note = f"mCE is relative to {baseline}, which scores 100." if baseline else "With no baseline there is no mCE."
    return figure_table(report, f"Corruptions{wording.qualifiers(report, 'corruptions')}", labels, note)


def severity_table(report: Report) -> Table:
    labels = {f"corruptions/severity/{severity}/error": f"Error at severity {severity}" for severity in range(1, 6)}
    return figure_table(report, f"By severity{wording.qualifiers(report, 'corruptions')}", labels)


def history_table(report: Report) -> Table:
    keys = [f"clean/{measure}" for measure in ("accuracy", "certified_accuracy", "attacked_accuracy")]
    rows: list[Row] = [
        [
            snapshot.checkpoint,
            Cell.count(snapshot.step),
            *(Cell.of(key, snapshot.metrics.get(key), with_n=True) for key in keys),
        ]
        for snapshot in report.history
    ]
    return Table.of("Checkpoints", ["Checkpoint", "Step", "Accuracy", *end_names(report)], rows)


def perturbation_table(report: Report) -> Table:
    title = f"Perturbations{wording.qualifiers(report, 'perturbations')}"
    measures = ("flip_probability", "top5_distance", "accuracy")
    rows: list[Row] = []
    for key, figure in report.metrics.items():
        if key.startswith("perturbations/") and key.endswith("/flip_probability"):
            name = key.split("/")[1]
            keys = [f"perturbations/{name}/{measure}" for measure in measures]
            rows.append([name, Cell.count(figure.n), *(Cell.of(key, report.metrics.get(key)) for key in keys)])
    for label, key in (("mean", "perturbations/mean_flip_probability"), ("mFR (AlexNet 100)", "perturbations/mfr")):
        if mean := report.metrics.get(key):
            rows.append([label, Cell.count(mean.n), Cell.of(key, mean), "", ""])
    columns = ["Perturbation", "Sequences", "Flip probability", "Top-5 distance", "Accuracy"]
    return Table.of(title, columns, rows, "A constant model never flips, so read the accuracy too.")


def shift_table(report: Report) -> Table:
    measures = {
        "drop": "Drop from clean",
        "incorrect_certified_growth": "Growth of incorrect, certified",
        "abstained": "Abstained",
        "calibration_error": "Calibration error",
        "aurra": "AURRA",
    }
    rows: list[Row] = []
    for name in wording.main_sets(report):
        keys = [f"{name}/{measure}" for measure in measures]
        if any(key in report.metrics for key in keys):
            cells = [Cell.of(key, report.metrics.get(key), with_n=True) for key in keys]
            rows.append([wording.set_label(report, name), *cells])
    return Table.of("Shift and confidence", ["Set", *measures.values()], rows)


def claim_table(report: Report) -> Table:
    rows: list[Row] = [
        [statement(Claim.model_validate(verdict.claim)), Cell(verdict.status, tone=verdict.status), verdict.reason]
        for verdict in report.claims
    ]
    return Table.of("Claims", ["Claim", "Verdict", "Why"], rows)


def summary_tables(report: Report) -> list[Table]:
    """The tables that fit on a terminal, accuracy first. Those that the report cannot fill are empty."""
    names = wording.main_sets(report)
    return [
        accuracy_table(report, names),
        four_cell_table(report, names),
        *([four_cell_table(report, names, "confusion_attacked")] if wording.two_radii(report) else []),
        *(group_table(report, names, scenario) for scenario in wording.scenarios(report)),
        corruption_table(report),
        perturbation_table(report),
        claim_table(report),
    ]
