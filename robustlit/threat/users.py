"""Finding and recognising the class of a user's threat."""

from functools import cache
from typing import TypeVar
from uuid import uuid4

from robustlit.errors import InputError
from robustlit.plugins import Registry
from robustlit.plugins.user_code import digest_of_definitions

T = TypeVar("T")


def threat_class(name: str, base: type[T]) -> type[T]:
    """This runs the named code, so the name must come from the user, never from a checkpoint or a report."""
    found = Registry("threat.name", base).find(name)
    if not (isinstance(found, type) and issubclass(found, base)) or found.__module__.startswith(f"{__package__}."):
        raise InputError(f"threat.name: {name} must be your own subclass of robustlit.Threat")
    return found


@cache
def code_of(kind: type) -> str:
    """A class that was typed at a prompt has no source to hash, and is taken for no other."""
    return (digest_of_definitions(kind.__mro__[:-1]) or uuid4().hex)[:16]
