"""A few pictures of what went wrong, for the report."""

from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import Any

import numpy as np
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from robustlit.data import Batch
from robustlit.evaluation.examiner import Examined
from robustlit.evaluation.report import Picture
from robustlit.evaluation.results import Verdicts
from robustlit.evaluation.sets import NamedSet
from robustlit.scenario import Game

LONGEST_SIDE = 128


class Gallery:
    def __init__(self, classes: Sequence[str], games: Sequence[Game]) -> None:
        self.classes, self.games = classes, games
        self._taken: Counter[tuple[str, str, str | None]] = Counter()

    def collect(self, named: NamedSet, batch: Batch, findings: Examined, *, again: bool = False) -> list[Picture]:
        """Pictures of this batch, of the kinds that the set still lacks. Seen ``again``, only its attacks are new."""
        pictures = []
        for kind, row, answer, example, scenario in self._candidates(named, batch, findings):
            if again and example is None:
                continue
            if self._taken[named.name, kind, scenario] < (1 if named.corruption else 8):
                self._taken[named.name, kind, scenario] += 1
                picture = Picture(
                    kind=kind,
                    set=named.name,
                    index=int(batch.indices[row]),
                    label=self.classes[int(batch.labels[row])],
                    prediction=self.classes[answer] if answer >= 0 else "abstains",
                    png=_png(batch.images[row] if example is None else example),
                    original_png=None if example is None else _png(batch.images[row]),
                    scenario=scenario,
                )
                pictures.append(picture)
        return pictures

    def _candidates(
        self, named: NamedSet, batch: Batch, findings: Examined
    ) -> Iterator[tuple[Any, int, int, Tensor | None, str | None]]:
        results = findings.results
        if named.corruption and batch.indices[0] == named.images.indices[0]:
            yield "corruption", 0, results.prediction[0], None, None
        if not isinstance(results, Verdicts):
            return
        for row in np.flatnonzero(results.certified & ~results.correct).tolist():
            yield "incorrect_certified", row, results.prediction[row], None, None
        for example in () if named.corruption else findings.examples:
            label = results.label[example.row]
            if results.prediction[example.row] == label and results.attacked_prediction[example.row] == example.target:
                yield "attack", example.row, example.target, example.image, None
            for game in self.games:
                if game.pairs[label, example.target]:
                    yield "impersonation", example.row, example.target, example.image, game.name


def _png(image: Tensor) -> str:
    shown = image if len(image) == 3 else image[:1]
    picture = to_pil_image(shown.clamp(0, 1).mul(255).round().byte().cpu())
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    picture.save(buffer := BytesIO(), "PNG")
    return b64encode(buffer.getvalue()).decode()
