"""Gradients through rounding: the simplest backward-pass approximation (Athalye et al., 2018)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_STEP_FUNCTIONS = {
    function
    for name in ("round", "floor", "ceil", "trunc", "sign")
    for function in (getattr(torch, name), getattr(Tensor, name), getattr(torch.ops.aten, name).default)
}


class StraightThrough(TorchFunctionMode):
    """While active, step functions keep their values but have the gradient of the identity."""

    def __init__(self) -> None:
        super().__init__()
        self.used = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _STEP_FUNCTIONS or not args or not args[0].requires_grad:
            return result
        self.used = True
        return result.detach() + (args[0] - args[0].detach())
