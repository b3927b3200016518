"""Gradients through rounding: the simplest backward-pass approximation (Athalye et al., 2018)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robustlit.attacks.interception import Interception

_STEP_FUNCTIONS = {
    function
    for name in ("round", "floor", "ceil", "trunc", "sign")
    for function in (getattr(torch, name), getattr(Tensor, name), getattr(torch.ops.aten, name).default)
}


class StraightThrough(Interception):
    """While active, step functions keep their values but have the gradient of the identity."""

    def substitute(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        if func not in _STEP_FUNCTIONS or not args or not args[0].requires_grad:
            return None
        return func(*args, **kwargs).detach() + (args[0] - args[0].detach())
