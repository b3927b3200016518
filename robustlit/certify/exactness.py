"""The probes that check what was made of a network."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, nn


def probe_images(network: nn.Module, shape: Sequence[int], *, seed: int, count: int = 2) -> Tensor:
    """Random images where the network is, drawn without touching the global generator."""
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed)).to(_sample(network))


def same_logits(ours: Tensor, theirs: Tensor, *, slack: Tensor | float = 0.0) -> bool:
    """Whether a graph gave the network's logits, wherever those are finite."""
    allowed = 1e-4 * theirs.abs().amax(dim=1, keepdim=True) + slack
    return ours.shape == theirs.shape and not ((aligned(ours, theirs) - theirs).abs() > allowed).any()


def aligned(ours: Tensor, theirs: Tensor) -> Tensor:
    """A graph's logits, moved to meet the network's largest: a final ``log_softmax`` is not in the graph."""
    return ours + (theirs - ours).gather(1, theirs.argmax(dim=1, keepdim=True))


def _sample(network: nn.Module) -> Tensor:
    tensors = chain(network.parameters(), network.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
