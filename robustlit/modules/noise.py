"""Training for randomized smoothing. Noise is fresh at every step, unclipped, and in pixel units."""

import math
from statistics import NormalDist
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from robustlit.data.imageset import Batch
from robustlit.modules.adversarial import attack_labels
from robustlit.modules.base import Outcomes, RobustModule
from robustlit.seeding import Draws
from robustlit.settings.methods import Consistency, GaussianNoise, NoiseMethod, SmoothAdv
from robustlit.threat import Threat

N = TypeVar("N", bound=NoiseMethod)

VALIDATION_DRAWS = 8
PREDICTION_DRAWS = 100


class NoiseModule(RobustModule[N]):
    """Scores the share of images whose votes under noise reach what a certificate at the threat's radius needs.

    A few draws estimate that share. It ranks checkpoints, and certifies nothing.
    """

    measures = scored_by = ("enough_votes",)

    @property
    def sigma(self) -> float:
        return self.method.noise(self.threat)

    def why_unfit(self, threat: Threat) -> str:
        return threat.why_unprovable(smoothed=True)

    def draw_noise(self, images: Tensor, draws: int) -> Tensor:
        """(draws, N, C, H, W)."""
        return self.sigma * torch.randn(draws, *images.shape, dtype=images.dtype, device=images.device)

    def predict(self, images: Tensor, indices: Tensor) -> Tensor:
        """(N, K): each class's share of the votes of noisy copies, since the smoothed classifier is the deployed one.

        The largest share estimates its prediction, without abstaining or certifying. ``module(images)`` gives logits.
        """
        draws, votes = Draws.of(indices, self.seed, "prediction noise", device=self.device), torch.tensor(0)
        for _ in range(PREDICTION_DRAWS):
            logits = self.network(images + self.sigma * draws.normal(*images.shape[1:]))
            votes = votes + one_hot(logits.argmax(dim=1), logits.shape[1])
        return votes / PREDICTION_DRAWS

    def measure(self, batch: Batch, predictions: Tensor) -> Outcomes:
        draws = Draws.of(batch.indices, self.seed, "validation noise", device=self.device)
        noise = self.sigma * draws.normal(VALIDATION_DRAWS, *batch.images.shape[1:])
        votes = sum(self.network(batch.images + one).argmax(dim=1) == batch.labels for one in noise.unbind(dim=1))
        radius = self.threat.eps * self.threat.l2_per_eps(batch.images.shape[1:]) if self.threat else 0.0
        needed = min(math.floor(VALIDATION_DRAWS * NormalDist().cdf(radius / self.sigma)) + 1, VALIDATION_DRAWS)
        return super().measure(batch, predictions) | {"enough_votes": torch.as_tensor(votes) >= needed}


class GaussianNoiseModule(NoiseModule[GaussianNoise]):
    """Cohen et al. (2019)."""

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.network(images + self.draw_noise(images, 1)[0]), labels)


class SmoothAdvModule(NoiseModule[SmoothAdv]):
    """Salman et al. (2019): attack the mean prediction under fixed noise, then train under that same noise."""

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        noisy = _UnderNoise(self.network, self.draw_noise(images, self.method.draws))
        attacked = attack_labels(noisy, images, labels, self.step_threat, steps=self.method.steps)
        return _mean_cross_entropy(noisy.log_probabilities(attacked), labels)


class ConsistencyModule(NoiseModule[Consistency]):
    """Jeong and Shin (2020): adds KL(mean prediction || each copy's) and the entropy of the mean prediction."""

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        each = _UnderNoise(self.network, self.draw_noise(images, self.method.draws)).log_probabilities(images)
        mean = _log_mean(each)
        disagreement = (mean.exp() * (mean - each)).sum(dim=-1).mean()
        entropy = -(mean.exp() * mean).sum(dim=-1).mean()
        return _mean_cross_entropy(each, labels) + self.method.weight * disagreement + self.method.entropy * entropy


class _UnderNoise(nn.Module):
    """The soft smoothed classifier for one fixed sample of (draws, N, C, H, W) noise."""

    def __init__(self, network: nn.Module, noise: Tensor) -> None:
        super().__init__()
        self.network = network
        self.noise = noise

    def log_probabilities(self, images: Tensor) -> Tensor:
        """(draws, N, K)."""
        return self.network((images + self.noise).flatten(0, 1)).log_softmax(dim=1).unflatten(0, self.noise.shape[:2])

    def forward(self, images: Tensor) -> Tensor:
        return _log_mean(self.log_probabilities(images))


def _log_mean(log_probabilities: Tensor) -> Tensor:
    return log_probabilities.logsumexp(dim=0) - math.log(len(log_probabilities))


def _mean_cross_entropy(log_probabilities: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.nll_loss(log_probabilities.mean(dim=0), labels)
