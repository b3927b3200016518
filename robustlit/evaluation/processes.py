"""The processes that share one evaluation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from robustlit.errors import RobustlitError

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def of_running_job(cls, device: torch.device) -> "Processes":
        """All the processes that Lightning has started."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return cls(device, torch.distributed.get_rank(), torch.distributed.get_world_size())
        return cls(device)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every process's result of ``work``, by rank. If one fails, all do, so that none is left waiting."""
        if self.size == 1:
            return [work()]
        outcome: Any
        try:
            outcome = work()
        except (RobustlitError, OSError) as error:
            outcome = error
        outcomes: list[Any] = [None] * self.size
        torch.distributed.all_gather_object(outcomes, outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def from_leader(self, work: Callable[[], T]) -> T:
        """The result of ``work``, which only the first process does."""
        results: list[Any] = self.gather(lambda: work() if self.leads else None)
        return results[0]
