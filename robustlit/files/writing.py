"""Writing files that are whole or absent, and keeping track of which ones a run wrote."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from robustlit.errors import InputError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_recording: "ContextVar[Manifest | None]" = ContextVar("manifest", default=None)


@dataclass(frozen=True)
class Manifest:
    """The files that a run wrote in its folder. Each is listed before it exists, so that a kill hides none."""

    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / ".files"

    @contextmanager
    def recording(self) -> Iterator[None]:
        """In this block, ``replacing`` lists what it writes in the folder, and writes over nothing else there."""
        token = _recording.set(self)
        try:
            yield
        finally:
            _recording.reset(token)

    def join(self) -> None:
        """Record from a process that the run has spawned."""
        _recording.set(self)

    def files(self) -> set[Path]:
        lines = self.path.read_text(encoding="utf-8").splitlines() if self.path.is_file() else []
        # A folder may come from anyone, and its list must not reach outside it.
        return {self.folder / name for name in map(Path, lines) if not (name.anchor or ".." in name.parts)}

    def add(self, files: Iterable[Path]) -> None:
        with blaming(self.path), self.path.open("a", encoding="utf-8") as listing:
            listing.write(self._lines(files))

    def is_foreign(self, file: Path) -> bool:
        return file.is_relative_to(self.folder) and os.path.lexists(file) and file not in self.files()

    def remove(self, files: set[Path]) -> None:
        """Delete some of the listed files, and the folders that this leaves empty."""
        for file in files:
            if not file.is_dir():
                file.unlink(missing_ok=True)
        for parent in sorted({parent for file in files for parent in file.parents}, reverse=True):
            if self.folder in parent.parents:
                with suppress(OSError):
                    parent.rmdir()
        with _drafted(self.path) as draft:
            draft.write_text(self._lines(sorted(filter(os.path.lexists, self.files()))), encoding="utf-8")

    def _lines(self, files: Iterable[Path]) -> str:
        return "".join(f"{file.relative_to(self.folder).as_posix()}\n" for file in files)


def is_foreign(path: Path) -> bool:
    """Whether this is someone else's file in the folder of the run that is going on."""
    return (manifest := _recording.get()) is not None and manifest.is_foreign(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write to. It becomes ``path`` only once it is complete and on disk."""
    if is_foreign(path):
        raise InputError(f"{path} is not from this run, which needs that name; move it, and give the command again")
    with _drafted(path) as draft:
        if (manifest := _recording.get()) and path.is_relative_to(manifest.folder):
            manifest.add([path, draft])
        yield draft


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """The system does not say which file a full disk stopped."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM and error.filename is None:
            error.filename = str(path)
        raise


@contextmanager
def _drafted(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid4().hex[:8]}.part")
    try:
        with blaming(path):
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
