"""What a search may ask of the victim: scores, gradients and votes, averaged over noise where there is any."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from robustlit.attacks.aids import Aids
from robustlit.attacks.differentiation import NoGradient, gradient_of
from robustlit.attacks.losses import FAR
from robustlit.attacks.replay import Forward
from robustlit.attacks.victim import Victim, examine, with_ordinary_weights
from robustlit.modes import seeded_globally
from robustlit.seeding import Draws, derive_seed

_PIXELS_A_CALL = 2**18
"""Noisy copies go through the network in calls of this size, or of the caller's batch size if that is larger."""

_NETWORK_VOTES = 101
_SMOOTHING_VOTES = 1000
_SMOOTHING_ALPHA = 0.001

Purpose = tuple[int | str, ...]
"""Names a draw of noise: the same image and purpose meet the same noise."""


class Reading(NamedTuple):
    scores: Tensor
    """(N, K) finite logits; under noise, the log of the mean softmax (Salman et al., 2019)."""
    loss: Tensor
    gradient: Tensor
    """Zero where the network has none; it holds NaN only if the oracle does not mend."""


class Oracle:
    def __init__(self, victim: Victim, images: Tensor, *, draws: int, seed: int, mends: bool = True) -> None:
        self.victim = victim
        self.network = with_ordinary_weights(victim.network)
        self.traits = examine(self.network, images)
        self.noisy = victim.sigma > 0 or self.traits.random
        self.aids = Aids(self.network, images)
        self.mends = mends
        self.draws = draws
        self.seed = seed
        self.capacity = max(len(images), _PIXELS_A_CALL // images[0].numel())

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
                    scores = self._as_logits(stem.nudged(points[part], leaf))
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

    def votes(self, points: Tensor, indices: Tensor, purpose: Purpose, *, draws: int) -> Tensor:
        """(N, K) counts of the classes predicted in ``draws`` independent draws."""
        counts = torch.zeros(len(points), self.traits.classes, dtype=torch.long, device=points.device)
        # A random network may share part of its draw within a call, so there each vote has a call of its own.
        at_once = 1 if self.traits.random else min(draws, self.capacity)
        for row in range(len(points)):
            for done in range(0, draws, at_once):
                one = slice(row, row + 1)
                logits = self._sample(
                    self.network, points[one], indices[one], (*purpose, done), min(at_once, draws - done)
                )
                counts[row] += one_hot(logits[0].argmax(dim=1), self.traits.classes).sum(dim=0)
        return counts

    def judge(self, points: Tensor, indices: Tensor) -> Tensor:
        """The deployed classifier's answers, from a run of its own; negative where it abstains."""
        if self.victim.judge is not None:
            return self.victim.judge(points.clone(), indices).to(points.device)
        if not self.noisy:
            return self._outputs(self.network, points.clone()).argmax(dim=1)
        if not self.victim.sigma:
            return self.votes(points, indices, ("judge",), draws=_NETWORK_VOTES).argmax(dim=1)
        from scipy.stats import binom

        top = self.votes(points, indices, ("judge",), draws=_SMOOTHING_VOTES).topk(2, dim=1)
        first, second = top.values.T.cpu().numpy()
        unclear = 2 * binom.sf(first - 1, first + second, 0.5) > _SMOOTHING_ALPHA  # PREDICT of Cohen et al., 2019
        return top.indices[:, 0].masked_fill(torch.as_tensor(unclear, device=points.device), -1)

    def _parts(self, count: int) -> Iterator[slice]:
        size = max(1, self.capacity // self.draws) if self.noisy else count
        return (slice(start, start + size) for start in range(0, count, size))

    def _scores(self, network: Forward, points: Tensor, indices: Tensor, purpose: Purpose) -> Tensor:
        if not self.noisy:
            return self._logits(network, points.clone())  # a copy, for networks that normalise in place
        samples = self._sample(network, points, indices, purpose, self.draws)
        return samples.log_softmax(dim=2).logsumexp(dim=1) - math.log(self.draws)

    def _sample(self, network: Forward, points: Tensor, indices: Tensor, purpose: Purpose, draws: int) -> Tensor:
        """(N, draws, K) logits."""
        copies = points[:, None].expand(-1, draws, -1, -1, -1)
        if self.victim.sigma:
            noise = Draws.of(indices, self.seed, "attack noise", *purpose, device=points.device)
            copies = copies + self.victim.sigma * noise.normal(*copies.shape[1:])
        if not self.traits.random:
            return self._logits(network, copies.flatten(0, 1)).unflatten(0, (len(points), draws))
        samples = []
        for own, index in zip(copies, indices.tolist(), strict=True):
            # The network draws for a whole call at once: only calls of its own keep an image apart from its batch.
            with seeded_globally(derive_seed(self.seed, "attack network", *purpose, index), points.device):
                calls = own.split(1 if self.traits.shares_draws else draws)
                samples.append(torch.cat([self._logits(network, call.clone()) for call in calls]))
        return torch.stack(samples)

    def _outputs(self, network: Forward, points: Tensor) -> Tensor:
        # A network that ends in squeeze() loses its first dimension once a single image is left.
        return network(points).reshape(len(points), self.traits.classes)

    def _logits(self, network: Forward, points: Tensor) -> Tensor:
        return self._as_logits(self._outputs(network, points))

    def _as_logits(self, outputs: Tensor) -> Tensor:
        outputs = outputs.float()
        if self.traits.probabilities:  # near 1 they no longer change, whereas the logarithms of the others do
            outputs = torch.where(outputs > 1e-37, outputs.clamp_min(1e-37).log(), outputs - 86)
        return outputs.nan_to_num(FAR).clamp(-FAR, FAR)  # argmax ranks NaN first too
