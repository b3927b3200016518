"""Bringing into view the operators that run where Python cannot intercept them."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

Forward = Callable[[Tensor], Tensor]


def uncompiled() -> AbstractContextManager[object]:
    """Without ``torch.compile``, which would compile an interception along with the network."""
    # Nothing is compiled unless the compiler has been imported, which takes seconds.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def replayed(network: Forward) -> Forward:
    """The network, run once to list its operators and then again by calling each from Python.

    This opens TorchScript, activation checkpoints, and ``autograd.Function``s, whose own backward passes are left out.
    """

    def forward(images: Tensor) -> Tensor:
        # With gradients on, torch chooses operators that have a derivative.
        with torch._C.DisableTorchFunction(), torch.jit.optimized_execution(False), torch.enable_grad():
            given = images.detach().clone()
            with _Tape() as tape:
                output = network(given)
        twins = {id(given): images}

        def twin(tensor: Tensor) -> Tensor:
            return twins.get(id(tensor), tensor)

        for operator, arguments, result in tape.calls:
            args, kwargs = tree_map_only(Tensor, twin, arguments)
            twins |= zip(map(id, tree_leaves(result)), tree_leaves(operator(*args, **kwargs)), strict=True)
        return twin(output)

    return forward


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Callable[..., Any], Any, Any]] = []

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, (args, kwargs or {}), result))
        return result
