"""The deployed function, which every figure is about: a network's argmax, or its vote where there is noise."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from robustlit.errors import InputError
from robustlit.modes import as_deployed, seeded_globally
from robustlit.randomness import differ, randomness_of
from robustlit.seeding import Draws, derive_seed

ABSTAIN = -1
FAR = 1e30
"""Stands for an infinite logit."""

Forward = Callable[[Tensor], Tensor]
Purpose = tuple[int | str, ...]
"""A seed and the names of a draw of noise: the same image and purpose meet the same noise."""

_PIXELS_A_CALL = 2**18
_NETWORK_VOTES = 101
_SMOOTHING_VOTES = 1000
_SMOOTHING_ALPHA = 0.001


class Traits(NamedTuple):
    classes: int = 0
    random: bool = False
    """The network draws random numbers, even in eval mode."""
    shares_draws: bool = False
    """Some of its draws are the same for all the images of one call, so that copies do not sample it."""
    probabilities: bool = False
    """It ends in a softmax."""


@dataclass(frozen=True, eq=False)
class Classifier:
    """Once ``probed``, it answers for (N, C, H, W) images in [0, 1], with the network in eval mode.

    Whatever is random in an answer comes from the seed and the image's index.
    """

    network: nn.Module
    """From images to logits. Under smoothing, the base network."""
    sigma: float = 0.0
    """The deviation of the smoothing noise."""
    judge: Callable[[Tensor, Tensor], Tensor] | None = None
    """From images and indices to the last word on each example, in place of the argmax or the vote."""
    traits: Traits = field(default=Traits(), kw_only=True)

    def probed(self, images: Tensor) -> Self:
        """With what a few trial runs on the first image, and on a grey one, reveal about the network."""
        twins = images[[0, 0]]
        with as_deployed(self.network), seeded_globally(0, images.device):
            first = self.network(twins.clone())
            if not isinstance(first, Tensor) or first.ndim != 2 or len(first) != 2:
                raise InputError("the network must return one tensor of logits, of shape (images, classes)")
            # Logits can sum to 1 by chance at one image, so others have to agree.
            probabilities = _sums_to_one(first) and _sums_to_one(self.network(torch.rand_like(twins)))
            draws = randomness_of(self.network, twins) or randomness_of(self.network, torch.full_like(twins, 0.5))
        shared = draws is not None and (draws.per_image is False or not differ(first[0], first[1]))
        return replace(self, traits=Traits(first.shape[1], draws is not None, shared, probabilities))

    def among(self, competing: Tensor) -> Self:
        """With only these classes to answer from. They are picked by a linear layer, which any prover can bound."""
        if len(competing) == (classes := self.traits.classes):
            return self
        picker = nn.utils.skip_init(nn.Linear, classes, len(competing), bias=False, device=competing.device)
        picker.weight = nn.Parameter(one_hot(competing, classes).float(), requires_grad=False)
        traits = self.traits._replace(classes=len(competing))
        return replace(self, network=nn.Sequential(self.network, picker.eval()), traits=traits)

    @property
    def noisy(self) -> bool:
        return self.sigma > 0 or self.traits.random

    @cached_property
    def differentiable_network(self) -> nn.Module:
        """The network, or a copy if it was made in inference mode, whose tensors autograd refuses."""
        tensors = chain(self.network.parameters(), self.network.buffers())
        return deepcopy(self.network) if any(tensor.is_inference() for tensor in tensors) else self.network

    def predict(self, images: Tensor, indices: Tensor, *, seed: int) -> tuple[Tensor, Tensor]:
        """(N,) classes or ``ABSTAIN``, and their softmax probabilities, which are NaN for a vote."""
        if self.noisy:
            return self._vote(images, indices, seed), torch.full((len(images),), torch.nan)
        outputs = self.network(images).float()
        shares = outputs / outputs.sum(dim=1, keepdim=True) if self.traits.probabilities else outputs.softmax(dim=1)
        return outputs.argmax(dim=1).masked_fill(outputs.isnan().any(dim=1), ABSTAIN), shares.amax(dim=1)

    def confirm(self, points: Tensor, indices: Tensor, *, seed: int) -> Tensor:
        """(N,) the answers for points that a search proposes, from a run of its own."""
        if self.judge is not None:
            return self.judge(points.clone(), indices).to(points.device)
        if self.noisy:
            return self._vote(points, indices, seed)
        return self.network(points.clone()).reshape(len(points), -1).argmax(dim=1)

    def logits(self, outputs: Tensor) -> Tensor:
        """The network's outputs as finite (N, K) logits."""
        # A network that ends in squeeze() loses its first dimension once a single image is left.
        outputs = outputs.reshape(-1, self.traits.classes).float()
        if self.traits.probabilities:  # near 1 they no longer change, whereas the logarithms of the others do
            outputs = torch.where(outputs > 1e-37, outputs.clamp_min(1e-37).log(), outputs - 86)
        return outputs.nan_to_num(FAR).clamp(-FAR, FAR)  # argmax ranks NaN first too

    def sample(self, forward: Forward, points: Tensor, indices: Tensor, purpose: Purpose, *, draws: int) -> Tensor:
        """(N, draws, K) logits under noise, by ``forward``, which computes the network."""
        seed, *use = purpose
        copies = points[:, None].expand(-1, draws, -1, -1, -1)
        if self.sigma:
            noise = Draws.of(indices, int(seed), "attack noise", *use, device=points.device)
            copies = copies + self.sigma * noise.normal(*copies.shape[1:])
        if not self.traits.random:
            return self.logits(forward(copies.flatten(0, 1))).unflatten(0, (len(points), draws))
        samples = []
        for own, index in zip(copies, indices.tolist(), strict=True):
            # The network draws for a whole call at once: only calls of its own keep an image apart from its batch.
            with seeded_globally(derive_seed(seed, "attack network", *use, index), points.device):
                calls = own.split(1 if self.traits.shares_draws else draws)
                samples.append(torch.cat([self.logits(forward(call.clone())) for call in calls]))
        return torch.stack(samples)

    def votes(self, points: Tensor, indices: Tensor, purpose: Purpose, *, draws: int) -> Tensor:
        """(N, K) counts of the classes predicted in ``draws`` independent draws."""
        counts = torch.zeros(len(points), self.traits.classes, dtype=torch.long, device=points.device)
        # A random network may share part of its draw within a call, so there each vote has a call of its own.
        at_once = 1 if self.traits.random else min(draws, copies_a_call(points))
        for row in range(len(points)):
            for done in range(0, draws, at_once):
                one, size = slice(row, row + 1), min(at_once, draws - done)
                logits = self.sample(self.network, points[one], indices[one], (*purpose, done), draws=size)
                counts[row] += one_hot(logits[0].argmax(dim=1), self.traits.classes).sum(dim=0)
        return counts

    def _vote(self, points: Tensor, indices: Tensor, seed: int) -> Tensor:
        votes = self.votes(points, indices, (seed, "judge"), draws=_SMOOTHING_VOTES if self.sigma else _NETWORK_VOTES)
        if not self.sigma:
            return votes.argmax(dim=1)
        from scipy.stats import binom

        top = votes.topk(2, dim=1)
        first, second = top.values.T.cpu().numpy()
        unclear = 2 * binom.sf(first - 1, first + second, 0.5) > _SMOOTHING_ALPHA  # PREDICT of Cohen et al., 2019
        return top.indices[:, 0].masked_fill(torch.as_tensor(unclear, device=points.device), ABSTAIN)


def copies_a_call(images: Tensor) -> int:
    """How many noisy copies go through a network at once."""
    return max(8, _PIXELS_A_CALL // images.shape[1:].numel())


def _sums_to_one(outputs: Tensor) -> bool:
    tolerance = max(1e-5, 2 * torch.finfo(outputs.dtype).eps) if outputs.is_floating_point() else 1e-5
    return bool((outputs >= 0).all() and ((outputs.float().sum(dim=1) - 1).abs() < tolerance).all())
