"""``robustlit compare``: read several runs, print them, and write the page and the exports."""

import os
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from robustlit.errors import InputError
from robustlit.files import write_text
from robustlit.reporting.comparison import Comparison
from robustlit.reporting.report_files import REPORT_FILE, read_report
from robustlit.reporting.table import markdown, to_csv, to_latex, to_markdown
from robustlit.reporting.terminal import print_cautions, print_table

MAX_RUNS = 100


def compare(runs: Sequence[Path | str], out: Path | str, *, console: Console | None = None) -> Path:
    """Write compare.html, .csv, .md and .tex into ``out``, and return the page's path.

    A run is a run folder or a report.json.
    """
    from robustlit.reporting.page import comparison_page

    if not 1 <= len(runs) <= MAX_RUNS:
        raise InputError(f"compare takes from 1 to {MAX_RUNS} runs, not {len(runs)}")
    comparison = Comparison({name: read_report(path) for name, path in _named(runs).items()})
    console, out = console or Console(), Path(out)
    tables = [table for section in comparison.tables.values() for table in section]
    write_text(out / "compare.html", comparison_page(comparison))
    write_text(out / "compare.csv", to_csv(comparison.records()))
    write_text(
        out / "compare.md",
        "\n".join([*map(to_markdown, tables), *(f"> {markdown(caution)}\n" for caution in comparison.cautions())]),
    )
    write_text(out / "compare.tex", "\n".join([r"% Needs \usepackage{booktabs}", *map(to_latex, tables)]))
    for table in (table for name in ("accuracy", "own_metrics", "claims") for table in comparison.tables[name]):
        print_table(table, console)
    print_cautions(comparison.cautions(), console)
    return out / "compare.html"


def _named(runs: Sequence[Path | str]) -> dict[str, Path]:
    """Each run by the shortest ending of its path that tells the runs apart. One given twice counts once."""
    paths: dict[Path, Path] = {}
    for run in map(Path, runs):
        place = Path(os.path.normpath(run.absolute()))
        paths.setdefault(place.parent if place.name == REPORT_FILE else place, run)
    depth = 1
    while len({place.parts[-depth:] for place in paths}) < len(paths):
        depth += 1
    return {Path(*place.parts[-depth:]).as_posix(): run for place, run in paths.items()}
