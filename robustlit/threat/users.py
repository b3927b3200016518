"""Finding and recognising the class of a user's threat."""

import sys
from functools import cache
from hashlib import sha256
from typing import TypeVar
from uuid import uuid4

from robustlit.errors import InputError
from robustlit.plugins import Registry
from robustlit.plugins.user_code import UserCode

T = TypeVar("T")


def threat_class(name: str, base: type[T]) -> type[T]:
    """This runs the named code, so the name must come from the user, never from a checkpoint or a report."""
    found = Registry("threat.name", base).find(name)
    if not (isinstance(found, type) and issubclass(found, base)) or found.__module__.startswith(f"{__package__}."):
        raise InputError(f"threat.name: {name} must be your own subclass of robustlit.Threat")
    return found


@cache
def code_of(kind: type, base: type) -> str:
    """A hash of the files that define it, wherever they are kept, and of the user's files that those import.

    A class that was typed at a prompt or made by a function has no source that tells it apart, and is like no other.
    """
    own = [part for part in kind.__mro__ if part not in base.__mro__]
    files = [str(getattr(sys.modules.get(part.__module__), "__file__", "")) for part in own]
    if "<locals>" in kind.__qualname__ or not all(file.endswith(".py") for file in files):
        return uuid4().hex[:16]
    return sha256("".join(UserCode.at(file).digest for file in dict.fromkeys(files)).encode()).hexdigest()[:16]
