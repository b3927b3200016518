"""A run's folder: one run at a time has it, the same command resumes it, and no other overwrites it unasked."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import StringIO
from itertools import chain, count
from os import PathLike
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError
from ruamel.yaml import YAML

from robustlit.commands import released
from robustlit.commands.identity import Identity, Run
from robustlit.commands.layout import CONFIG, IDENTITY, LOCK, fixed_files, is_from_training
from robustlit.errors import InputError
from robustlit.evaluation.processes import Processes
from robustlit.files import Manifest, blaming, write_text
from robustlit.reporting.report_files import REPORT_FILE


class Taken(InputError):
    """The folder is not free for this run."""


@contextmanager
def run_folder(
    out: str | PathLike[str] | None,
    run: Run,
    *,
    name: str = "",
    overwrite: bool = False,
    processes: Processes | None = None,
) -> Iterator[Path]:
    """The folder for ``run``, without any work that no longer holds. With no ``out``, it is one under ``runs/``."""
    with ExitStack() as stack:

        def claim() -> Path:
            if out is not None:
                return stack.enter_context(_claimed(Path(out).expanduser(), run, overwrite=overwrite))
            folders = _candidates(name, run)
            while True:
                with suppress(Taken):
                    return stack.enter_context(_claimed(next(folders), run, overwrite=False))

        folder = processes.from_leader(claim) if processes else claim()
        with blaming(folder), Manifest(folder).recording():
            yield folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system lifts the lock when its process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise Taken(f"{folder} is in use by a run that is still going; wait for it, or choose another out") from None
    with held:
        yield


def _candidates(name: str, run: Run) -> Iterator[Path]:
    """This run's own folders, then the free ones. Other runs' are only looked at, lest a lock turn their owner away."""
    stem, home = re.sub(r"[^\w.-]+", "-", name), Path("runs")
    used = (folder for folder in sorted(home.glob(f"{stem}*")) if re.fullmatch(r"(-\d+)?", folder.name[len(stem) :]))
    own = (folder for folder in used if (folder / IDENTITY).is_file() and not _difference(folder, run))
    numbered = (home / (stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return chain(own, (folder for folder in numbered if not (folder.is_file() or _holds_work(folder))))


@contextmanager
def _claimed(folder: Path, run: Run, *, overwrite: bool) -> Iterator[Path]:
    with locked(folder):
        manifest = Manifest(folder)
        if released.is_released(folder) and not manifest.path.exists():
            manifest.add(released.files(folder))
        own = manifest.files()
        for file in fixed_files(folder, (named.name for named in run.sets), trains=run.identity.trains):
            if file.exists() and file not in own:
                raise Taken(f"{file} is not from a run, and this one needs that name; choose another out")
        if difference := _difference(folder, run):
            _refuse_losing_inputs(own, run, folder)
            if not overwrite and _holds_work(folder):
                raise Taken(
                    f"{folder} holds a different run ({difference}); "
                    "choose another out, or add overwrite=true to the command to replace it"
                )
            manifest.remove(own)
        elif not ((earlier := _identity(folder)) and run.identity.measures_alike(earlier)):
            manifest.remove({file for file in own if not is_from_training(folder, file)})
        write_text(folder / IDENTITY, run.identity.model_dump_json())
        yaml = YAML(typ="safe", pure=True)
        yaml.default_flow_style = None
        yaml.dump(run.identity.config, text := StringIO())
        with manifest.recording():
            write_text(folder / CONFIG, text.getvalue())
        yield folder


def _holds_work(folder: Path) -> bool:
    return released.is_released(folder) or any(file.exists() for file in Manifest(folder).files())


def _identity(folder: Path) -> Identity | None:
    try:
        return Identity.model_validate_json((folder / IDENTITY).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def _difference(folder: Path, run: Run) -> str | None:
    if released.is_released(folder):
        return released.difference(folder, run)
    return run.identity.difference(earlier) if (earlier := _identity(folder)) else "it does not say which"


def _refuse_losing_inputs(doomed: set[Path], run: Run, folder: Path) -> None:
    """A run folder that is given as a baseline stands for the report in it."""
    reads = {place.resolve() for read in run.reads for place in (read, read / REPORT_FILE)}
    for file in sorted(doomed):
        if file.exists() and file.resolve() in reads:
            raise Taken(
                f"{folder} holds the run that made {file.name}, which this one reads; "
                f"choose another out, such as {folder / 'test'}"
            )
