"""Run folders of release 0.1, which kept one hash for an identity, and no list of their files."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from robustlit.callbacks.checkpoints import LAST
from robustlit.commands.identity import Run, changed_setting
from robustlit.commands.layout import BASELINE, CHECKPOINTS, CONFIG, IDENTITY, LOGS, fixed_files
from robustlit.config import Config
from robustlit.errors import InputError
from robustlit.evaluation.journal import PROGRESS_FOLDER
from robustlit.evaluation.report import Report
from robustlit.files import read_yaml
from robustlit.models import read_card

_UNHASHED = {"out", "overwrite", "wandb", "enable_progress_bar", "workers", "cache_mb", "download"}
_PROGRESS = r"\.progress/[0-9a-f]{32}\.npz"
_OF_TRAINING = r"(baseline/)?(checkpoints/epoch-\d{3,}\.ckpt|logs/version_\d+/(metrics\.csv|hparams\.yaml))"


def is_released(folder: Path) -> bool:
    return (mark := folder / IDENTITY).is_file() and bool(re.fullmatch(b"[0-9a-f]{64}", mark.read_bytes()))


def difference(folder: Path, run: Run) -> str | None:
    """Why the folder holds another run. The hash covers no code, and files by their times, so times must decide."""
    mark, last, config = folder / IDENTITY, folder / CHECKPOINTS / LAST, _config(folder)
    if ("method" in config) != run.identity.trains:
        return "it is from another command"
    # Users edit config.yaml, and a checkpoint says how it was really trained.
    stated = config
    with suppress(InputError):
        stated = read_card(last).config if run.identity.trains else config
    if key := changed_setting(run.identity.config, stated):
        return f"{key} is not the same"
    started = min(file.stat().st_mtime for file in (mark, *(folder / CHECKPOINTS).glob("*.ckpt")))
    if run.identity.trains and any(file.stat().st_mtime > started for file in run.reads if file.suffix == ".py"):
        return "the code was edited since"
    if mark.read_text() == _hash(config, [*run.released_inputs, *(named.fingerprint for named in run.sets)]):
        return None
    if run.identity.trains and _divides_the_same_set(run.identity.config, stated):
        return None
    if key := changed_setting(run.identity.config, stated, places=True):
        return f"{key} is not the same"
    inputs = _within(read for read in run.reads if read.suffix != ".py")
    untouched = run.reads and all(file.stat().st_ctime <= mark.stat().st_mtime for file in inputs)
    return None if untouched or _is_known_set(run) else "the images or the weights changed"


def files(folder: Path) -> list[Path]:
    """Those that have the very names which its run would have written."""
    config = _config(folder)
    sets = {"clean", *config.get("shifts", ())}
    with suppress(InputError):
        sets |= Report.read(folder).sets.keys() - {"corruptions"}
    trains = "method" in config
    examples = rf"examples/({'|'.join(map(re.escape, sets))}|corruptions/\w+/\d)/\d+\.npz"
    saves = isinstance(attack := config.get("attack"), dict) and attack.get("save")
    numbered = [_PROGRESS, *(pattern for pattern, wrote in ((_OF_TRAINING, trains), (examples, saves)) if wrote)]
    candidates = _within(folder / name for name in (CHECKPOINTS, BASELINE, LOGS, PROGRESS_FOLDER, "examples"))
    found = [file for file in candidates if re.fullmatch("|".join(numbered), file.relative_to(folder).as_posix())]
    return [file for file in (*fixed_files(folder, sets, trains=trains), *found) if file.is_file()]


def _config(folder: Path) -> dict[str, Any]:
    with suppress(InputError):
        return read_yaml(folder / CONFIG)
    return {}


def _divides_the_same_set(config: dict[str, Any], stated: dict[str, Any]) -> bool:
    """A set with no test split was recorded by content, so a copy of it is known. Code was not, and must stay put."""
    ours, theirs = Config.parse(config), Config.parse(stated)
    first, second = (one.data.held_out and one.data.held_out.fingerprint for one in (ours, theirs))
    return bool(first) and first == second and ours.model.factory == theirs.model.factory


def _is_known_set(run: Run) -> bool:
    return run.identity.trains and run.identity.config["data"]["name"] is not None


def _within(places: Iterable[Path]) -> Iterator[Path]:
    return (entry for place in places for entry in (place, *place.rglob("*")))


def _hash(config: dict[str, Any], inputs: object) -> str:
    def hashed(group: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in group.items() if key not in _UNHASHED}

    groups = {key: hashed(config[key]) for key in ("trainer", "data", "corruptions") if key in config}
    return sha256(json.dumps([hashed(config) | groups, inputs], sort_keys=True).encode()).hexdigest()
