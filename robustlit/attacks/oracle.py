"""What a search may ask of the classifier: scores and gradients, averaged over noise where there is any."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from robustlit.attacks.aids import Aids
from robustlit.attacks.differentiation import NoGradient, gradient_of
from robustlit.models.classifier import Classifier, Forward, Purpose, copies_a_call

_aids: WeakKeyDictionary[Classifier, Aids] = WeakKeyDictionary()
"""Tried once on each classifier."""


class Reading(NamedTuple):
    scores: Tensor
    """(N, K) finite logits; under noise, the log of the mean softmax (Salman et al., 2019)."""
    loss: Tensor
    gradient: Tensor
    """Zero where the network has none; it holds NaN only if the oracle does not mend."""


class Oracle:
    def __init__(self, classifier: Classifier, images: Tensor, *, draws: int, seed: int, mends: bool = True) -> None:
        self.classifier, self.network, self.noisy = classifier, classifier.differentiable_network, classifier.noisy
        self.aids = _aids.setdefault(classifier, Aids(self.network, images[:1].clone()))
        self.mends, self.draws, self.seed = mends, draws, seed
        self.capacity = max(len(images), copies_a_call(images))

    def scores(self, points: Tensor, indices: Tensor, purpose: Purpose) -> Tensor:
        parts = self._parts(len(points))
        return torch.cat([self._scores(self.network, points[part], indices[part], purpose) for part in parts])

    def read(
        self,
        points: Tensor,
        indices: Tensor,
        purpose: Purpose,
        loss: Callable[[Tensor, slice], Tensor],
        *,
        softness: float = 0.0,
        behind_stem: bool = False,
    ) -> Reading:
        """Scores, and the value and gradient of ``loss(scores, which rows they are)``.

        With ``softness`` the gradient is that of ``Softening``; with ``behind_stem``, that at the stem's output.
        """

        def read_part(part: slice) -> Reading:
            found: list[Tensor] = []

            def forward(leaf: Tensor) -> Tensor:
                if behind_stem and (stem := self.aids.stem):
                    scores = self.classifier.logits(stem.nudged(points[part], leaf))
                else:
                    scores = self._scores(self.aids.forward(softness), leaf, indices[part], purpose)
                values = loss(scores, part)
                found[:] = scores.detach(), values.detach()
                return values

            try:
                at = torch.zeros_like(points[part]) if behind_stem else points[part]
                gradient = gradient_of(forward, at, mend=self.mends)
            except NoGradient as cut:
                if not (softness or behind_stem):
                    warnings.warn(f"the network has no gradients, so attacks must do without: {cut}", stacklevel=1)
                scores = self.scores(points[part], indices[part], purpose)
                return Reading(scores, loss(scores, part), torch.zeros_like(points[part]))
            return Reading(found[0], found[1], gradient)

        readings = [read_part(part) for part in self._parts(len(points))]
        return readings[0] if len(readings) == 1 else Reading(*map(torch.cat, zip(*readings, strict=True)))

    def _parts(self, count: int) -> Iterator[slice]:
        size = max(1, self.capacity // self.draws) if self.noisy else count
        return (slice(start, start + size) for start in range(0, count, size))

    def _scores(self, forward: Forward, points: Tensor, indices: Tensor, purpose: Purpose) -> Tensor:
        if not self.noisy:
            return self.classifier.logits(forward(points.clone()))  # a copy, for networks that normalise in place
        samples = self.classifier.sample(forward, points, indices, (self.seed, *purpose), draws=self.draws)
        return samples.log_softmax(dim=2).logsumexp(dim=1) - math.log(self.draws)
