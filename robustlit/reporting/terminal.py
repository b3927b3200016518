"""The report on a terminal of 80 columns or more."""

from collections.abc import Iterable
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from robustlit.evaluation.report import Report
from robustlit.reporting import wording
from robustlit.reporting.summary import cautions
from robustlit.reporting.table import Cell, Table
from robustlit.reporting.tables import main_tables

MAX_WIDTH = 110
_STYLES = {
    "danger": "red",
    "refuted": "bold red",
    "unmet": "bold red",
    "proved": "green",
    "unrefuted": "yellow",
    "untested": "bold yellow",
}


def print_report(report: Report, *, console: Console | None = None) -> None:
    """Print the main tables, then whatever should temper trust in them."""
    console = console or Console()
    heading = _text(console, f"{report.model.source} on {wording.data_name(report)}", "bold")
    console.print(Text("\n") + heading)
    if report.certifier or report.attack:
        attack = wording.attack_name(report)
        console.print(_text(console, f"Certifier: {wording.certifier_name(report)}. Attack: {attack}.", "dim"))
    left_to_the_page = ["shifts", "uncertified", *["confusion_attacked"] * (not wording.two_radii(report))]
    accuracy, *others = (table for name, table in main_tables(report).items() if name not in left_to_the_page)
    note = f"Below each figure is its 95% interval. {accuracy.note}"
    print_table(replace(accuracy, note=note), console, intervals=True)
    for table in others:
        print_table(table, console)
    print_cautions(cautions(report), console)


def print_cautions(warnings: Iterable[str], console: Console) -> None:
    for caution in warnings:
        console.print(_text(console, f"Warning: {caution}", "yellow"))


def print_table(table: Table, console: Console, *, intervals: bool = False) -> None:
    if not table:
        return
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    rows = [[_cell(console, cell, intervals=intervals) for cell in row] for row in table.rows]
    for at, (column, numeric) in enumerate(zip(table.columns, table.numeric, strict=True)):
        # Figures and verdicts keep their width, so that only names ever fold.
        parts = [*column.split(), *(line for row in rows for line in row[at].plain.splitlines())]
        drawn.add_column(
            _text(console, column),
            justify="right" if numeric else "left",
            overflow="fold",
            width=max(map(len, parts)) if numeric or table.rows[0][at].tone else None,
        )
    for row in rows:
        drawn.add_row(*row)
    width = min(console.width, MAX_WIDTH)
    console.print(Text("\n") + _text(console, table.title, "bold"), width=width)
    console.print(drawn, width=width)
    if table.note:
        console.print(_text(console, table.note, "dim"), width=width)


def _cell(console: Console, cell: Cell, *, intervals: bool) -> Text:
    small_print = [_text(console, line, "dim") for line in (cell.interval * intervals, cell.basis) if line]
    return Text("\n").join([_text(console, cell.text, _STYLES.get(cell.tone, "")), *small_print])


def _text(console: Console, text: str, style: str = "") -> Text:
    printable = wording.plain(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
    return Text(printable, style=style)
