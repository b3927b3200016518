"""Bringing into view the operators that run where Python cannot intercept them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from robustlit.models.classifier import Forward
from robustlit.torch_private import Operators, unintercepted
from robustlit.watching import each_leaf, eagerly, leaves


def replayed(network: Forward) -> Forward:
    """The network, run once to list its operators and then again by calling each from Python.

    This opens TorchScript, activation checkpoints, and ``autograd.Function``s, whose own backward passes are left out.
    """
    return partial(_replay, network)


def _replay(network: Forward, images: Tensor) -> Tensor:
    calls = []

    def see(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        calls.append((operator, args, kwargs, result := operator(*args, **kwargs)))
        return result

    with unintercepted(), eagerly(), torch.enable_grad():  # so that torch chooses operators that have a derivative
        given = images.detach().clone()
        with Operators(see):
            output = network(given)
    twins = {id(given): images}
    twin = partial(each_leaf, lambda leaf: twins.get(id(leaf), leaf) if isinstance(leaf, Tensor) else leaf)
    for operator, args, kwargs, result in calls:
        again = operator(*map(twin, args), **{name: twin(value) for name, value in kwargs.items()})
        twins |= zip(map(id, leaves([result])), leaves([again]), strict=True)
    return twin(output)
