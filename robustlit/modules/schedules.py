"""Schedules as pure functions of the share of the run that is done. They hold no state, so they resume exactly."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from robustlit.settings.methods import RampedMethod

KNEE = 0.25
POWER = 4


def ramp_share(method: RampedMethod, done: float) -> float:
    """0 through the warm-up, then linear, and 1 from the end of the ramp."""
    if done >= min(method.warmup + method.ramp, 1):
        return 1.0
    return (done - method.warmup) / method.ramp if done > method.warmup else 0.0


def smoothed(share: float) -> float:
    """From 0 to 1: a quartic over the first quarter that joins a line without a kink (Xu et al., 2020)."""
    slope = 1 / (1 - KNEE + KNEE / POWER)
    if share < KNEE:
        return slope * KNEE / POWER * (share / KNEE) ** POWER
    return 1 - slope * (1 - share)


def between(start: float, end: float, share: float) -> float:
    return start * (1 - share) + end * share


def rate_factor(schedule: str, done: float, *, hold: float) -> float:
    """The share of the highest learning rate. ``hold`` is the point at which the radius is full."""
    if schedule == "constant":
        return 1.0
    if schedule == "step":
        return 0.2 ** ((done >= 0.75) + (done >= 0.9))
    if schedule == "late_cosine":
        hold = min(hold, 0.9)
        done = max(done - hold, 0) / (1 - hold)
    return (1 + math.cos(math.pi * done)) / 2


class RunSchedule(LRScheduler):
    """Each group's first rate times ``factor()``, which follows the Trainer's step, so there is nothing to save."""

    def __init__(self, optimizer: Optimizer, factor: Callable[[], float]) -> None:
        self.factor: Callable[[], float] = lambda: 1.0  # torch asks at once, before the run's length is known
        super().__init__(optimizer)
        self.factor = factor

    def step(self, epoch: int | None = None) -> None:
        """It counts nothing, so it may be called at any time."""
        groups, factor = self.optimizer.param_groups, self.factor()
        self.base_lrs += [group["lr"] for group in groups[len(self.base_lrs) :]]  # fine-tuning callbacks add groups
        for group, rate in zip(groups, self.base_lrs, strict=True):
            group["lr"] = rate * factor

    def get_last_lr(self) -> list[float | Tensor]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {}
