"""A table that every medium can draw, and its text formats."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from robustlit.measures import MEASURES, Estimate, Measure
from robustlit.reporting import wording


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None
    """The unrounded number, where the cell holds one."""
    interval: str = ""
    basis: str = ""
    """What the cell rests on, where its row does not say: the sample's size, or another run."""
    tone: str = ""
    """A claim's status, or ``danger`` for mistakes that carry a certificate."""

    @classmethod
    def of(cls, measure: Measure, figure: Estimate | None, *, with_n: bool = False) -> "Cell":
        if figure is None:
            return cls(wording.ABSENT)
        tone = "danger" if measure is MEASURES["incorrect_certified"] and figure.value > 0 else ""
        text, interval = wording.show(measure, figure.value), wording.interval(measure, figure)
        return cls(text, figure.value, interval, f"n={figure.n:,}" * with_n, tone)

    @classmethod
    def count(cls, number: int | None) -> "Cell":
        return cls(wording.ABSENT) if number is None else cls(f"{number:,}", number)

    @property
    def detail(self) -> str:
        return ", ".join(filter(None, [self.interval, self.basis]))


Row = Sequence[Cell | str]


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[Cell]]
    note: str = ""

    @classmethod
    def of(cls, title: str, columns: Sequence[str], rows: Iterable[Row], note: str = "") -> "Table":
        """A short row ends in blanks, and columns with nothing in them are left out."""
        padded = ([*row, *[""] * (len(columns) - len(row))] for row in rows)
        cells = [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in padded]
        kept = [at for at in range(len(columns)) if any(row[at].text not in ("", wording.ABSENT) for row in cells)]
        return cls(title, [columns[at] for at in kept], [[row[at] for at in kept] for row in cells], note)

    def __bool__(self) -> bool:
        return bool(self.rows)

    @property
    def numeric(self) -> list[bool]:
        return [any(row[at].value is not None for row in self.rows) for at in range(len(self.columns))]


def to_csv(rows: Iterable[Sequence[str | float | None]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    file = io.StringIO()
    csv.writer(file).writerows([_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return file.getvalue()


def _inert(text: str) -> str:
    text = wording.plain(text)
    # Where the list separator is a semicolon, a cell also starts after each of those.
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", text)


def to_markdown(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = [f"## {markdown(table.title)}", "", line(map(markdown, table.columns))]
    lines.append(line("---:" if numeric else "---" for numeric in table.numeric))
    for row in table.rows:
        lines.append(line(markdown(f"{cell.text} ({cell.detail})" if cell.detail else cell.text) for cell in row))
    return "\n".join([*lines, "", markdown(table.note)]).rstrip() + "\n"


def markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~$&]", r"\\\g<0>", wording.plain(text))


_LATEX = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    # At the start of a row these would be read as arguments of the line break before it.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)


def to_latex(table: Table) -> str:
    """A ``table`` environment for the booktabs package."""

    def escaped(text: str) -> str:
        return wording.plain(text).translate(_LATEX)

    def line(texts: Iterable[str]) -> str:
        return " & ".join(map(escaped, texts)) + r" \\"

    lines = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{escaped(f'{table.title}. {table.note}'.strip())}}}",
        rf"\begin{{tabular}}{{{''.join('r' if numeric else 'l' for numeric in table.numeric)}}}",
        *(r"\toprule", line(table.columns), r"\midrule"),
        *(line(cell.text for cell in row) for row in table.rows),
        *(r"\bottomrule", r"\end{tabular}", r"\end{table}"),
    ]
    return "\n".join(lines) + "\n"
