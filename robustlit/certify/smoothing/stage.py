"""The smoothed classifier as the deployed one, and its certificate as a stage."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robustlit.analysis import Record, Stage
from robustlit.certify.smoothing.classifier import SmoothedClassifier
from robustlit.models.classifier import Classifier


@dataclass(frozen=True, eq=False, kw_only=True)
class Smoothed(Classifier):
    """Answers by the vote that the certificates are about."""

    vote: SmoothedClassifier

    def predict(self, images: Tensor, indices: Tensor, *, seed: int) -> tuple[Tensor, Tensor]:
        return self.vote.predict(images, indices=indices, seed=seed), torch.full((len(images),), torch.nan)

    def confirm(self, points: Tensor, indices: Tensor, *, seed: int) -> Tensor:
        return self.vote.predict(points, indices=indices, seed=seed + 1)


@dataclass
class Smoothing(Stage):
    vote: SmoothedClassifier
    radii: Sequence[float]
    name = "smoothing"
    proves = predicts = True

    def run(self, record: Record) -> None:
        images, _, indices = record.batch
        targets = record.union([goal.classes for goal in record.goals if goal.every_pair])
        found = self.vote.certify(
            images, record.threat, indices=indices, seed=record.seed, radii=self.radii, targets=targets
        )
        record.answer(found.prediction)
        record.rule_out(record.all_but(found.prediction) & (found.radius > 0)[:, None], self.name, within=found.radius)
        record.rule_out(found.ruled_out, self.name)
