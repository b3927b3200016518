"""Layering what the user typed: a recipe or file, then dotted overrides."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import attrgetter
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from robustlit.config.schema import Config
from robustlit.errors import InputError, nearest
from robustlit.files import parse_yaml, read_yaml, shipped
from robustlit.settings.data import DataSettings
from robustlit.settings.model import ModelSettings

Tree = dict[str, Any]

# Naming one of these keys chooses anew, so the earlier choice and its own settings no longer apply.
_ALTERNATIVES = {"data": {"name", "path"}, "model": {"name", "factory"}}
_SHARED_KEYS = {"data": DataSettings.model_fields, "model": ModelSettings.model_fields}


def recipes(folder: str = "") -> dict[str, str]:
    """The shipped recipes, or those in a folder of them, with the description on each one's second line."""
    files = sorted(shipped(folder).glob("*.yaml"))
    return {file.stem: file.read_text(encoding="utf-8").splitlines()[1].lstrip("# ") for file in files}


@dataclass(frozen=True)
class Request:
    """What the user asked for, before any default."""

    tree: Tree

    @classmethod
    def read(cls, source: str | None, overrides: Sequence[str] = (), *, folder: str = "") -> Request:
        base = _without_saved_overwrite(read_yaml(_locate(source, folder))) if source else {}
        with _refusing_in_one_line():
            tree = _layered(_spelled_out(base), _merged({}, *map(_spelled_out, map(_override, overrides))))
            resolved: Any = OmegaConf.to_container(OmegaConf.create(tree), resolve=True, throw_on_missing=True)
        return cls(resolved)

    def config(self, defaults: Tree | None = None) -> Config:
        """The checked config. ``defaults`` may come from a checkpoint, so nothing in them is ever interpolated."""
        with _refusing_in_one_line():
            return Config.parse(_layered(defaults or {}, self.tree))

    def check(self) -> None:
        """Refuse at once whatever is wrong for any checkpoint, which may still supply the threat."""
        name = isinstance(threat := self.tree.get("threat"), dict) and threat.get("name")
        self.config({"threat": {"name": name, "eps": 0} if name else {"norm": "l2", "eps": 0}})


@contextmanager
def _refusing_in_one_line() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key or 'config'}: {str(error).splitlines()[0]}") from error


def _locate(source: str, folder: str) -> Path:
    if Path(source).is_file():
        return Path(source)
    if source in (names := recipes(folder)):
        return shipped(folder) / f"{source}.yaml"
    raise InputError(f"{source!r} is neither a file nor a recipe; {nearest(Path(source).stem, names)}")


def _without_saved_overwrite(tree: Tree) -> Tree:
    """Leave to delete a run was given to one command. Release 0.1 saved it in config.yaml, with every other key."""
    saved = isinstance(tree.get("data"), dict) and {"held_out", "split_seed"} <= tree["data"].keys()
    return {key: value for key, value in tree.items() if not (saved and key == "overwrite")}


def _override(argument: str) -> Tree:
    key, equals, text = argument.removeprefix("--").partition("=")
    if not (key and equals):
        raise InputError(f"expected key=value, not {argument!r}")
    # Only lists, mappings, quoted text and plain constants are YAML: `out=007` and `out=a #1` are folder names.
    value: Any = (
        parse_yaml(text, source=key) if text[:1] in "[{'\"" or text.lower() in ("null", "true", "false") else text
    )
    for number in (int, float):
        try:
            if str(number(text)) == text:
                value = number(text)
        except ValueError:
            continue
    return reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value)


def _spelled_out(tree: Tree) -> Tree:
    """``model: cnn7`` is short for ``model: {name: cnn7}``, and a group with nothing under it says nothing."""
    groups = {key: value for key, value in tree.items() if value is not None or key in ("threat", "scenario")}
    return groups | {key: {"name": tree[key]} for key in ("data", "model", "method") if isinstance(tree.get(key), str)}


def _names_another_threat(old: Any, new: Any) -> bool:
    """Neither the size nor the settings of a ball mean anything to a user's threat, or the other way round."""
    chooses = isinstance(old, dict) and isinstance(new, dict) and new.keys() & {"name", "norm"}
    return bool(chooses) and old.get("name") != new.get("name")


def _layered(base: Tree, top: Tree) -> Tree:
    base = dict(base)
    if _names_another_threat(base.get("threat"), top.get("threat")):
        del base["threat"]
    for group in ("data", "model", "method"):
        old, new = base.get(group), top.get(group)
        if not (isinstance(old, dict) and isinstance(new, dict)):
            continue
        if group == "method":
            base[group] = old if new.get("name", old.get("name")) == old.get("name") else {}
        elif any(new.get(key) not in (None, old.get(key)) for key in _ALTERNATIVES[group]):
            base[group] = {key: old[key] for key in (old.keys() & _SHARED_KEYS[group]) - _ALTERNATIVES[group]}
    return _merged(base, top)


class _Verbatim:
    """A value that OmegaConf carries through a merge without reading it: it interpolates while it merges."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _merged(*layers: Tree) -> Tree:
    """Groups merge key by key. Any other value, a list too, replaces what was there."""
    wrapped = (OmegaConf.create(_each_value(_Verbatim, layer), flags={"allow_objects": True}) for layer in layers)
    return _each_value(attrgetter("value"), OmegaConf.to_container(OmegaConf.merge(*wrapped)))


def _each_value(change: Callable[[Any], Any], node: Any) -> Any:
    return {key: _each_value(change, node[key]) for key in node} if isinstance(node, dict) else change(node)
