"""The names in a run's folder."""

from collections.abc import Iterable
from pathlib import Path

from robustlit.callbacks.checkpoints import BEST, LAST
from robustlit.evaluation.evaluator import RESULTS_FOLDER
from robustlit.reporting.report_files import PAGE_FILE, PICTURES_FILE, REPORT_FILE

CHECKPOINTS, BASELINE, LOGS = "checkpoints", "baseline", "logs"
CONFIG, HISTORY, IDENTITY, LOCK = "config.yaml", "history.json", ".run", ".lock"


def fixed_files(folder: Path, sets: Iterable[str], *, trains: bool) -> list[Path]:
    """The files that a run may write, but for the numbered ones."""
    names = [CONFIG, REPORT_FILE, PAGE_FILE, PICTURES_FILE, "broken_certificate.npz"]
    names += [f"{RESULTS_FOLDER}/{name}.{suffix}" for name in sets for suffix in ("csv", "tsv")]
    if trains:
        names += [HISTORY, *(f"{home}/{CHECKPOINTS}/{name}" for home in (".", BASELINE) for name in (BEST, LAST))]
    return [folder / name for name in names]


def is_from_training(folder: Path, file: Path) -> bool:
    """As opposed to the evaluations, which can be made again from the checkpoints."""
    return file.relative_to(folder).parts[0] in (CHECKPOINTS, BASELINE, LOGS)
