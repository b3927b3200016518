import io
import sys

import pytest

from robustlit import progress
from robustlit.progress import progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "delay", "show", "appears"),
    [
        (Terminal, 0, True, True),
        (Terminal, 60, True, False),
        (Terminal, 0, False, False),
        (io.StringIO, 0, True, False),
    ],
)
def test_a_bar_appears_only_for_long_work_on_a_terminal(monkeypatch, stream, delay, show, appears):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_DELAY_SECONDS", delay)
    monkeypatch.setattr(sys, "stdout", piped := io.StringIO())
    monkeypatch.setattr(sys, "stderr", errors := stream())
    with progress_bar("[/odd] {name}", total=5, show=show) as bar:
        bar.update(3)
        print("result")
    assert (bar.n, piped.getvalue()) == (3, "result\n")
    shown = errors.getvalue()
    assert all(part in shown for part in ("[/odd] {name}", "3/5", "images")) if appears else not shown
