"""What every benchmark shares: its arguments, its clock and its tables."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("ROBUSTLIT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"),
        help="the folder of real data that docs/benchmarks.md describes",
    )
    return parser


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the seconds that it took."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def command(*arguments: object, status: int = 0) -> tuple[float, float]:
    """The seconds and the peak MB of a robustlit command, which must end with ``status``."""
    words = [sys.executable, "-m", "robustlit", *map(str, arguments)]
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        errors = process.stderr.read()
        _, ended, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ended) != status:
        raise RuntimeError(errors)
    return time.perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def race(contestants: Mapping[str, Callable[[], object]], *, rounds: int = 3, warm_up: bool = True) -> dict[str, float]:
    """Median seconds of each. They take turns, so that a change of load falls on all alike."""
    if warm_up:
        for work in contestants.values():
            work()
    laps = [{name: timed(work)[1] for name, work in contestants.items()} for _ in range(rounds)]
    return {name: statistics.median(lap[name] for lap in laps) for name in contestants}


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in chain([header, ["---"] * len(header)], rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
