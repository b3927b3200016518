"""Validation counts, which add up over batches and processes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchmetrics import Metric


class Tally(Metric):
    """The share of successes for each named measure; NaN for one that saw no image."""

    full_state_update = False
    counts: Tensor

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = tuple(names)
        self.add_state("counts", torch.zeros(len(names), 2, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, outcomes: Mapping[str, Tensor]) -> None:
        for name, successes in outcomes.items():
            row = self.names.index(name)
            self.counts[row, 0] += successes.sum()
            self.counts[row, 1] += len(successes)

    def compute(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.counts[:, 0] / self.counts[:, 1], strict=True))
