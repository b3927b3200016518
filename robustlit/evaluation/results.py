"""What was found for each image. Every figure is a count over these."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from robustlit.files import replacing


@dataclass(frozen=True, eq=False)
class Predictions:
    """What the deployed classifier said."""

    index: NDArray[np.int64]
    label: NDArray[np.int64]
    prediction: NDArray[np.int64]
    """Negative where it abstains."""
    confidence: NDArray[np.float32]
    """The softmax probability of the prediction; NaN for a smoothed or random classifier."""

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: NDArray | slice) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    @classmethod
    def join(cls, parts: Sequence[Predictions]) -> Self:
        """The parts end to end, with the columns of this class."""
        return cls(**{name: np.concatenate([vars(part)[name] for part in parts]) for name in cls.__dataclass_fields__})

    def by_index(self) -> Self:
        return self[self.index.argsort(kind="stable")]

    @property
    def correct(self) -> NDArray[np.bool_]:
        return self.prediction == self.label


@dataclass(frozen=True, eq=False)
class Verdicts(Predictions):
    """What was also proved and broken."""

    certified: NDArray[np.bool_]
    radius: NDArray[np.float64]
    proved_by: NDArray[np.str_]
    attacked_prediction: NDArray[np.int64]
    """A wrong class that the attack reached, or else the prediction."""
    broken_by: NDArray[np.str_]
    broken: NDArray[np.bool_]
    """Some point of the threat is classified otherwise than the image. What is neither this nor certified is open."""
    contradicted: NDArray[np.bool_]
    """An attack contradicted a smoothing certificate, which was then withdrawn."""
    reached: NDArray[np.bool_]
    """(N, K) classes that some point of the ball was classified as; (N, 0) where no game needs them."""
    ruled_out: NDArray[np.bool_]
    """(N, K) classes that none can be; (N, 0) where no game needs them."""
    team_losses: NDArray[np.float32]
    """(N, K, 2) each pair's MD loss before and after one step; (N, K, 0) where no team strategy needs them."""
    gradients: NDArray[np.int64]
    """How many our attacks took."""
    offered: NDArray[np.int64]
    """(N, A) how many points each of the plan's outside attacks returned."""
    thrown_out: NDArray[np.int64]
    """(N, A) how many of those were not in the ball."""
    stood_in: NDArray[np.bool_]
    """They gave no point of the ball, so one of our suites attacked in their place."""

    @property
    def survived(self) -> NDArray[np.bool_]:
        return self.attacked_prediction == self.label


@dataclass(frozen=True, eq=False)
class SetResults:
    """One set's images, in the order of their indices."""

    predictions: Predictions
    verdicts: Verdicts | None
    """Of all those images, or of a sample."""

    @classmethod
    def of(cls, parts: Sequence[Predictions]) -> SetResults:
        measured = [part for part in parts if isinstance(part, Verdicts)]
        return cls(Predictions.join(parts).by_index(), Verdicts.join(measured).by_index() if measured else None)

    def amended(self, newer: Verdicts) -> SetResults:
        """With these measures in place of the same images' earlier ones."""
        assert self.verdicts is not None
        others = self.verdicts[~np.isin(self.verdicts.index, newer.index)]
        return SetResults(self.predictions, Verdicts.join([others, newer]).by_index())

    def write_csv(self, path: Path, *, certified: bool, attacked: bool, broken: bool) -> None:
        """One row an image. Classes are positions in the report's ``classes``; what was not measured is blank."""
        table = {name: vars(self.predictions)[name] for name in ("index", "label", "prediction")}
        if self.verdicts is not None:
            rows = np.searchsorted(self.predictions.index, self.verdicts.index)
            names = ("certified", "radius", "proved_by") * certified + ("attacked_prediction", "broken_by") * attacked
            for name in names + ("broken",) * broken:
                table[name] = np.full(len(self.predictions), "", dtype=object)
                table[name][rows] = vars(self.verdicts)[name].tolist()
        with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([table, *zip(*(column.tolist() for column in table.values()), strict=True)])
