"""A run's folder, which the same command resumes and no other command overwrites unasked."""

import json
import re
import shutil
from hashlib import sha256
from io import StringIO
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from robustlit.errors import InputError
from robustlit.files import write_text

CHECKPOINTS, BASELINE, HISTORY = "checkpoints", "baseline", "history.json"
_IDENTITY = ".run"
_REPORT = ("report.json", "report.html", "report.pictures.json")
_OURS = (
    *_REPORT,
    "config.yaml",
    HISTORY,
    CHECKPOINTS,
    BASELINE,
    "results",
    "examples",
    "broken_certificate.npz",
    ".progress",
)
# These change how a run is carried out or mirrored, and none of its results.
_INCIDENTAL = {"out", "overwrite", "wandb", "enable_progress_bar", "workers", "cache_mb", "download"}


def claim_folder(
    out: str | Path | None,
    *,
    name: str,
    config: dict[str, Any],
    inputs: object,
    overwrite: bool = False,
    leads: bool = True,
    keep: Path | None = None,
) -> Path:
    """The folder for this ``config`` on these ``inputs`` (hashes of data and weights). Only the leader writes.

    ``keep`` is a file that the run reads, which must not be overwritten with the rest.
    """
    identity = sha256(json.dumps([_essential(config), inputs], sort_keys=True).encode()).hexdigest()
    if out is None:
        stem = re.sub(r"[^\w.-]+", "-", name)
        folders = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in count(1))
        folder = next(folder for folder in folders if _obstacle(folder, identity) is None)
    else:
        folder = Path(out).expanduser()
    if not leads:
        return folder
    if obstacle := _obstacle(folder, identity):
        if not (folder / _IDENTITY).is_file():
            raise InputError(f"{folder} already holds a {obstacle} that is not from a run; choose another out")
        if keep and folder.resolve() in keep.resolve().parents:
            raise InputError(
                f"{folder} holds the run that made {keep.name}; choose another out, such as {folder / 'test'}"
            )
        if not overwrite:
            raise InputError(f"{folder} holds a different run; choose another out, or add overwrite=true to replace it")
        for entry in (folder / part for part in _OURS):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink(missing_ok=True)
    write_text(folder / _IDENTITY, identity)
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = None
    yaml.dump(config, text := StringIO())
    write_text(folder / "config.yaml", text.getvalue())
    return folder


def _obstacle(folder: Path, identity: str) -> str | None:
    """Something in the folder that this run would write over."""
    mark = folder / _IDENTITY
    if mark.is_file() and mark.read_text() == identity:
        return None
    return next((part for part in _OURS if (folder / part).exists()), None)


def _essential(config: dict[str, Any]) -> dict[str, Any]:
    groups = {key: value for key, value in config.items() if key not in _INCIDENTAL}
    return {
        key: {inner: value for inner, value in group.items() if inner not in _INCIDENTAL}
        if key in ("trainer", "data", "corruptions")
        else group
        for key, group in groups.items()
    }
