"""Importing the functions that users name."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module, invalidate_caches
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from robustlit.errors import InputError, nearest
from robustlit.plugins.user_code import UserCode

FILE_MODULES = "_robustlit_"
"""How the names of the modules start that are imported from a path."""

_imported: dict[str, UserCode] = {}


def is_reference(name: object) -> bool:
    """Whether a name is a user's code rather than something built in."""
    return isinstance(name, str) and ":" in name


def import_function(reference: str) -> Callable[..., Any]:
    """The function or class at ``file.py:function`` or ``module:function``.

    This runs the named code, so a reference must come from the user, never from a checkpoint.
    """
    location, _, name = reference.rpartition(":")
    with blamed_on(f"cannot import {location}"), code_behind(reference).watched():
        module = _import_file(_path(location)) if location.endswith(".py") else import_module(location)
    try:
        function = reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        advice = nearest(name, public) if public else "it defines no function"
        raise InputError(f"{location} has no {name!r}; {advice}") from None
    if not callable(function):
        raise InputError(f"{reference} is of type {type(function).__name__}, not a function")
    return function


def code_behind(reference: str) -> UserCode:
    """The files behind a reference, as they were when this process first used it."""
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise InputError(f"{reference!r} must have the form file.py:function or module:function")
    if location.endswith(".py"):
        if not (path := _path(location)).is_file():
            raise InputError(f"there is no file {path}")
        location = str(path)
    search_last(Path(location).parent if location.endswith(".py") else Path.cwd())
    if location not in _imported:
        _imported[location] = UserCode.at(location)
    return _imported[location]


def forget_edited_code() -> None:
    """Have the next import run the files as they are now. This is for the start of a run, never for its middle."""
    invalidate_caches()
    for location in [location for location, code in _imported.items() if code.is_edited()]:
        code = _imported.pop(location)
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if name != "__main__" and file and Path(file).resolve() in code.sources | code.opened:
                del sys.modules[name]


@contextmanager
def blamed_on(what: str, *, but: type[Exception] = InputError) -> Iterator[None]:
    """Turn a failure of a user's code or file into a one-line error that starts with ``what``."""
    try:
        yield
    except (InputError, but):
        raise
    except (Exception, SystemExit) as error:
        detail = " ".join(str(error).split())
        detail = detail if len(detail) <= 300 else f"{detail[:300]} ..."
        raise InputError(f"{what}: {type(error).__name__}{': ' if detail else ''}{detail}") from error


def _path(location: str) -> Path:
    return Path(location).expanduser().resolve()


def _import_file(path: Path) -> ModuleType:
    # Named after the whole path, so that neither another model.py nor an installed package is mistaken for it.
    name = f"{FILE_MODULES}{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def search_last(folder: Path) -> None:
    """Let users' code import its neighbours, without those shadowing an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
