"""Correct or not, against certified or not."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from robustlit.measures import CELLS, Estimate
from robustlit.metrics.base import check_per_image, figure_on
from robustlit.metrics.intervals import proportion


def confusion_cells(correct: Tensor, certified: Tensor) -> dict[str, Tensor]:
    """For each cell, which images are in it; all are (N,) bool."""
    check_per_image(correct=correct, certified=certified)
    right, proved = correct.bool(), certified.to(correct.device, torch.bool)
    return dict(zip(CELLS, (right & proved, right & ~proved, ~right & proved, ~right & ~proved), strict=True))


class CertifiedConfusion(Metric):
    """The share of images in each of four cells, which sum to 1.

    A certificate is about the model's own prediction, so a wrong prediction can hold one.
    """

    full_state_update = False
    counts: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("counts", torch.zeros(len(CELLS), dtype=torch.long), dist_reduce_fx="sum")

    def update(self, correct: Tensor, certified: Tensor) -> None:
        """Count a batch; both are (N,) bool."""
        self.counts += torch.stack([*confusion_cells(correct, certified).values()]).sum(dim=1).to(self.device)

    def compute(self) -> dict[str, Tensor]:
        counts = self.counts.cpu().double()
        return dict(zip(CELLS, figure_on(self.device, counts / counts.sum()), strict=True))

    def estimates(self) -> dict[str, Estimate]:
        """The same cells with their intervals. Like ``compute``, every process must call it."""
        with self.sync_context(should_sync=self.sync_on_compute):
            return {cell: proportion(count, self.counts.sum()) for cell, count in zip(CELLS, self.counts, strict=True)}
