"""Progress bars, which appear only on a terminal and only once the work has proved to be long."""

import sys
import time
from typing import Self

from rich import get_console
from rich.console import Console
from rich.progress import DownloadColumn, MofNCompleteColumn, Progress, ProgressColumn, TextColumn

_DELAY_SECONDS, _REDRAW_SECONDS = 1, 0.1


class Bar:
    def __init__(self, progress: Progress, description: str, total: int | None) -> None:
        self.progress, self.task = progress, progress.add_task(description, total=total)
        self.n, self.due = 0, time.monotonic() + _DELAY_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.progress.live.stop()

    def update(self, count: int = 1) -> None:
        self.n += count
        self.progress.advance(self.task, count)
        if time.monotonic() >= self.due:
            self.progress.start()
            self.progress.refresh()
            self.due = time.monotonic() + _REDRAW_SECONDS


def progress_bar(description: str, *, total: int | None, unit: str = "image", show: bool = True) -> Bar:
    """It goes to stderr unless stdout is a terminal, where it must share a console with Lightning's bar."""
    shared = sys.stdout.isatty()
    console = get_console() if shared else Console(stderr=True)
    counts: list[str | ProgressColumn] = [DownloadColumn()] if unit == "B" else [MofNCompleteColumn(), f"{unit}s"]
    columns = TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:], *counts
    hidden = not (show and console.file.isatty())
    progress = Progress(
        *columns, console=console, transient=True, redirect_stdout=shared, disable=hidden, auto_refresh=False
    )
    return Bar(progress, description, total)
