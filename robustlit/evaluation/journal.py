"""Finished pieces of an evaluation, kept on disk so that an interrupted one goes on."""

import json
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from robustlit.evaluation.report import Picture
from robustlit.evaluation.results import Predictions, Verdicts
from robustlit.files import Manifest, replacing

PROGRESS_FOLDER = ".progress"


class Piece(NamedTuple):
    """The results of some rows, in one or more sets."""

    sets: list[str]
    results: Predictions
    """Set after set, equally many rows of each."""
    pictures: list[Picture]


class Journal:
    """A piece is found again only under the same ``identity`` (weights and settings) and ``key`` (data and rows)."""

    def __init__(self, folder: Path, identity: str) -> None:
        self.folder, self.identity = folder, identity

    def load(self, key: Sequence[object]) -> Piece | None:
        try:
            with np.load(self._path(key)) as saved:
                columns = dict(saved)
        except (OSError, ValueError, EOFError, BadZipFile):
            return None
        sets, pictures = json.loads(columns.pop("about").tobytes())
        kind = Verdicts if "certified" in columns else Predictions
        return Piece(sets, kind(**columns), [Picture(**picture) for picture in pictures])

    def save(self, key: Sequence[object], piece: Piece) -> None:
        about = json.dumps([piece.sets, [picture.model_dump() for picture in piece.pictures]]).encode()
        with replacing(self._path(key)) as draft, draft.open("wb") as file:
            np.savez(file, about=np.frombuffer(about, np.uint8), **vars(piece.results))

    def _path(self, key: Sequence[object]) -> Path:
        return self.folder / f"{sha256(repr((self.identity, key)).encode()).hexdigest()[:32]}.npz"


def forget_progress(out: Path) -> None:
    """Drop the finished pieces, once the report that they led to is written."""
    manifest = Manifest(out)
    manifest.remove({file for file in manifest.files() if file.parent == out / PROGRESS_FOLDER})
