"""Counting what an attack costs, whoever wrote it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass
class Passes:
    """Counts of images, not of calls."""

    forward: int = 0
    gradient: int = 0
    """Those of the forward passes that were also run backward."""


@contextmanager
def count_passes(network: nn.Module) -> Iterator[Passes]:
    """Count what goes through the network inside the block, whoever's attack it is."""
    passes = Passes()

    def on_backward(gradient: Tensor) -> None:
        passes.gradient += len(gradient)

    def on_forward(module: nn.Module, inputs: object, logits: Tensor) -> None:
        passes.forward += len(logits)
        if logits.requires_grad:
            logits.register_hook(on_backward)

    with network.register_forward_hook(on_forward):
        yield passes
