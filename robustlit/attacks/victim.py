"""The classifier under attack, and what a few trial runs reveal about it."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robustlit.attacks.borrowing import seeded_globally
from robustlit.errors import InputError
from robustlit.modes import in_eval_mode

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
    """It is random, but treats all the images of one call alike, so that copies do not sample it."""
    probabilities: bool
    """It ends in a softmax."""


def is_random(network: nn.Module, images: Tensor) -> bool:
    """Whether the network, in eval mode, draws random numbers or gives different outputs for the same image."""
    with in_eval_mode(network):
        return examine(with_ordinary_weights(network), images).random


def with_ordinary_weights(network: nn.Module) -> nn.Module:
    """The network, or a copy if it was made in inference mode, whose tensors autograd refuses."""
    made_for_inference = any(tensor.is_inference() for tensor in chain(network.parameters(), network.buffers()))
    return deepcopy(network) if made_for_inference else network


def examine(network: nn.Module, images: Tensor) -> Traits:
    """Try the network on two copies of the first image."""
    twins = images[[0, 0]]
    with seeded_globally(0, images.device):
        before = _generator_state(images.device)
        first = network(twins.clone())
        if not isinstance(first, Tensor) or first.ndim != 2 or len(first) != 2:
            raise InputError("the network must return one tensor of logits, of shape (images, classes)")
        # Outputs may differ only now and then, so drawing a number is enough; NumPy's draws show only in the outputs.
        random = not torch.equal(before, _generator_state(images.device)) or _differ(first, network(twins.clone()))
        # Logits can sum to 1 by chance at one image, so others have to agree.
        probabilities = _sums_to_one(first) and _sums_to_one(network(torch.rand_like(twins)))
    return Traits(
        classes=first.shape[1],
        random=random,
        shares_draws=random and not _differ(first[0], first[1]),
        probabilities=probabilities,
    )


def _sums_to_one(outputs: Tensor) -> bool:
    tolerance = max(1e-5, 2 * torch.finfo(outputs.dtype).eps) if outputs.is_floating_point() else 1e-5
    return bool((outputs >= 0).all() and ((outputs.float().sum(dim=1) - 1).abs() < tolerance).all())


def _generator_state(device: torch.device) -> Tensor:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return torch.cat(states)


def _differ(first: Tensor, second: Tensor) -> bool:
    """By more than kernels that add in no fixed order would."""
    first, second = (logits.float().nan_to_num(0, 0, 0) for logits in (first, second))
    return bool((first - second).abs().amax() > 1e-5 * first.masked_fill(first < -1e8, 0).abs().amax())
