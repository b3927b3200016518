"""The classifier under attack, and what a few trial runs reveal about it."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robustlit.errors import InputError
from robustlit.modes import seeded_globally
from robustlit.randomness import differ, randomness_of

Judge = Callable[[Tensor, Tensor], Tensor]
"""``(images, indices) -> (N,)`` deployed predictions; a negative one abstains."""


@dataclass(frozen=True)
class Victim:
    network: nn.Module
    """From (N, C, H, W) images in [0, 1] to logits. Under smoothing, the base network."""
    sigma: float = 0.0
    """The deviation of the smoothing noise, over which gradients are averaged."""
    judge: Judge | None = None
    """Has the last word on every example. By default the argmax, or a vote if the classifier is random."""


class Traits(NamedTuple):
    classes: int
    random: bool
    """The network draws random numbers."""
    shares_draws: bool
    """Some of its draws are the same for all the images of one call, so that copies do not sample it."""
    probabilities: bool
    """It ends in a softmax."""


def is_random(network: nn.Module, images: Tensor) -> bool:
    """Whether the network, in eval mode, draws random numbers or gives different outputs for the same image."""
    return randomness_of(network, images) is not None


def with_ordinary_weights(network: nn.Module) -> nn.Module:
    """The network, or a copy if it was made in inference mode, whose tensors autograd refuses."""
    made_for_inference = any(tensor.is_inference() for tensor in chain(network.parameters(), network.buffers()))
    return deepcopy(network) if made_for_inference else network


def examine(network: nn.Module, images: Tensor) -> Traits:
    """Try the network on two copies of the first image."""
    twins = images[[0, 0]]
    with seeded_globally(0, images.device):
        first = network(twins.clone())
        if not isinstance(first, Tensor) or first.ndim != 2 or len(first) != 2:
            raise InputError("the network must return one tensor of logits, of shape (images, classes)")
        # Logits can sum to 1 by chance at one image, so others have to agree.
        probabilities = _sums_to_one(first) and _sums_to_one(network(torch.rand_like(twins)))
    randomness = randomness_of(network, twins)
    return Traits(
        classes=first.shape[1],
        random=randomness is not None,
        shares_draws=randomness is not None and (randomness.per_image is False or not differ(first[0], first[1])),
        probabilities=probabilities,
    )


def _sums_to_one(outputs: Tensor) -> bool:
    tolerance = max(1e-5, 2 * torch.finfo(outputs.dtype).eps) if outputs.is_floating_point() else 1e-5
    return bool((outputs >= 0).all() and ((outputs.float().sum(dim=1) - 1).abs() < tolerance).all())
