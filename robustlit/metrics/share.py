"""A share of images, which comes with its interval."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from robustlit.errors import InputError
from robustlit.measures import Estimate
from robustlit.metrics.base import figure_on
from robustlit.metrics.intervals import proportion


class Share(Metric):
    """The base of a metric that is a share of images: write an ``update`` that calls ``count``."""

    full_state_update = False
    format = "percent"
    counts: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("counts", torch.zeros(2, dtype=torch.long), dist_reduce_fx="sum")

    def count(self, flags: Tensor) -> None:
        """One bool for each image that the share is out of."""
        if flags.ndim != 1 or flags.dtype != torch.bool:
            raise InputError(f"a share counts one bool for each image, not {flags.dtype} of shape {tuple(flags.shape)}")
        self.counts[0] += flags.sum().to(self.device)
        self.counts[1] += len(flags)

    def compute(self) -> Tensor:
        flagged, seen = self.counts.cpu().double()
        return figure_on(self.device, flagged / seen)

    def estimate(self) -> Estimate:
        """The share with its Clopper-Pearson interval. Like ``compute``, every process must call it."""
        with self.sync_context(should_sync=self.sync_on_compute):
            return proportion(*self.counts)
