"""Finding the reader for a name or a path."""

from pathlib import Path

from robustlit.data import embedded
from robustlit.data.imageset import Splits
from robustlit.data.npz import open_npz
from robustlit.errors import InputError
from robustlit.settings.data import SourceSettings


def open_source(source: SourceSettings) -> Splits:
    if source.name in ("digits", "badges"):
        return getattr(embedded, source.name)()
    if source.path is None:
        raise InputError("no data: set data.name or data.path")
    return open_npz(Path(source.path).expanduser())
