"""Failures that a user can act on. The command line prints them as one line, with no traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class RobustlitError(Exception):
    """Base of every failure that robustlit reports on purpose."""


class InputError(RobustlitError, ValueError):
    """A config, file, data set or model that cannot be used; the message names the cause."""


class SoundnessError(RobustlitError):
    """An attack broke a certificate, so no figure from this run can be trusted."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Say what the block's refusals are about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error


def nearest(word: str, choices: Iterable[str], *, prefix: str = "") -> str:
    """The end of an error message: the closest valid choice, or else the choices."""
    options = list(choices)
    if close := get_close_matches(word, options, n=1) or get_close_matches(word.lower(), options, n=1):
        return f"did you mean {prefix + close[0]!r}?"
    return f"choose from {', '.join(options[:20])}{', ...' if len(options) > 20 else ''}"
