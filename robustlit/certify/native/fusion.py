"""Compiling the elementwise kernels of a training step, on request. Convolutions gain nothing, and stay as they are."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

log = logging.getLogger(__name__)

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

FEWEST_VALUES = 2**17
"""Smaller tensors are not worth the compiler's time."""


class Fuser:
    """One engine's compiled kernels. If compiling fails, as without a C++ compiler, it says so once and gives up."""

    def __init__(self, *, enabled: bool) -> None:
        self.enabled = enabled
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def run(self, kernel: Callable[..., Any], tensors: tuple[Tensor, ...]) -> Any:
        try:
            if kernel not in self._compiled:
                self._compiled[kernel] = torch.compile(kernel, dynamic=False)
            return self._compiled[kernel](*tensors)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.enabled = False
            log.warning(f"bounds.compile is ignored, since compiling failed: {str(error).strip().splitlines()[0]}")
            return kernel(*tensors)


_active: ContextVar[Fuser | None] = ContextVar("fuser", default=None)


def fusable(kernel: Kernel) -> Kernel:
    @wraps(kernel)
    def run(*tensors: Tensor) -> Any:
        fuser = _active.get()
        if fuser and fuser.enabled and tensors[0].requires_grad and tensors[0].numel() >= FEWEST_VALUES:
            return fuser.run(kernel, tensors)
        return kernel(*tensors)

    return cast(Kernel, run)
