"""Importing the functions that users name."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from robustlit.errors import InputError, nearest


def import_function(reference: str) -> Callable[..., Any]:
    """The function or class at ``file.py:function`` or ``module:function``.

    This runs the named code, so a reference must come from the user, never from a checkpoint.
    """
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise InputError(f"{reference!r} must have the form file.py:function or module:function")
    with blamed_on(f"cannot import {location}"):
        if location.endswith(".py"):
            module = _import_file(Path(location).expanduser().resolve())
        else:
            search_last(Path.cwd())
            module = import_module(location)
    try:
        function = reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        advice = nearest(name, public) if public else "it defines no function"
        raise InputError(f"{location} has no {name!r}; {advice}") from None
    if not callable(function):
        raise InputError(f"{reference} is of type {type(function).__name__}, not a function")
    return function


@contextmanager
def blamed_on(what: str) -> Iterator[None]:
    """Turn a failure of a user's code or file into a one-line error that starts with ``what``."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        detail = " ".join(str(error).split())
        detail = detail if len(detail) <= 300 else f"{detail[:300]} ..."
        raise InputError(f"{what}: {type(error).__name__}{': ' if detail else ''}{detail}") from error


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    # Named after the whole path, so that neither another model.py nor an installed package is mistaken for it.
    name = f"_robustlit_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        search_last(path.parent)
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
