"""Training against a scenario: robustness is spent only on the mistakes that matter (Lin et al., NDSS 2024)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot, softplus
from torchmetrics import Metric

from robustlit.attacks import losses, training_pgd
from robustlit.data.datamodule import FilledBatch, Filling
from robustlit.data.imageset import Batch
from robustlit.metrics import GroupRobustness
from robustlit.modules.adversarial import VALIDATION_STEPS, attack_labels
from robustlit.modules.base import Outcomes, RobustModule
from robustlit.modules.certified import CertifiedModule, mixed_margins
from robustlit.modules.schedules import between
from robustlit.settings.methods import GroupAdversarial, GroupCertified, GroupMethod

G = TypeVar("G", bound=GroupMethod)


class GroupModule(RobustModule[G]):
    """Cross-entropy on the batch, plus a penalty on its source images and on those that fill it.

    The cheapest way to lose no game is never to predict a target. ``target_weight`` resists that until the training
    images are fitted, and ``target_margin`` also after that, as in Cao et al. (2019).
    """

    measures = ("target_accuracy",)

    @property
    def pairs(self) -> Tensor:
        assert self.game is not None
        return self.game.pairs.to(self.device)

    @property
    def filling(self) -> Filling:
        assert self.game is not None
        return Filling(self.game.sources, self.method.fill)

    def batch_loss(self, batch: Sequence[Tensor]) -> Tensor:
        if isinstance(batch, FilledBatch) and self.step_threat.eps > 0:
            images = torch.cat([batch.images, batch.extra_images])
            return self.loss(images, torch.cat([batch.labels, batch.extra_labels]), plain=len(batch.labels))
        return super().batch_loss(batch)

    def loss(self, images: Tensor, labels: Tensor, *, plain: int | None = None) -> Tensor:
        """Only the first ``plain`` images enter the cross-entropy, so that filling leaves the class prior alone."""
        raise NotImplementedError

    def handicapped(self, logits: Tensor) -> Tensor:
        return logits - self.method.target_margin * self.pairs.any(dim=0)

    def plain_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        weights = torch.where(self.pairs.any(dim=0)[labels], self.method.target_weight, 1.0)
        return (weights * cross_entropy(self.handicapped(logits), labels, reduction="none")).mean()

    def reachable(self, sources: Batch, targets: Tensor) -> Tensor:
        """(N, K) bool: the classes that an attack on these images reaches, or that no bound rules out."""
        raise NotImplementedError

    def make_metrics(self) -> dict[str, Metric]:
        assert self.game is not None
        alone = replace(self.game, need=None, draws_target=False)
        return super().make_metrics() | {self.scored_by[-1]: GroupRobustness(alone)}

    def measure(self, batch: Batch, predictions: Tensor) -> Outcomes:
        outcomes = super().measure(batch, predictions)
        outcomes["target_accuracy"] = (predictions == batch.labels)[self.pairs.any(dim=0)[batch.labels]]
        sources = batch.rows(self.pairs.any(dim=1)[batch.labels])
        if len(sources.labels):
            reachable = self.reachable(sources, self.pairs[sources.labels])
            outcomes[self.scored_by[-1]] = reachable, sources.labels, sources.indices
        return outcomes

    def score(self, figures: Tensor) -> Tensor:
        """Accuracy * accuracy on targets * group robustness: a network that stops predicting targets scores 0.

        Robustness is against a lone attacker, also in a team game. A factor with no validation image is left out.
        """
        return figures.nan_to_num(1.0).prod()


class GroupAdversarialModule(GroupModule[GroupAdversarial]):
    """The penalty is on source images that PGD has pushed towards their targets.

    The paper's loss is ``penalty="mdtrain"``, ``nudge=0``, ``target_weight=1`` and ``target_margin=0``. The paper
    replays each batch with one attack step at a time; here each batch gets a whole PGD attack.
    """

    scored_by = ("accuracy", "target_accuracy", "group_attacked")

    def loss(self, images: Tensor, labels: Tensor, *, plain: int | None = None) -> Tensor:
        threat, method = self.step_threat, self.method
        sources = self.pairs.any(dim=1)[labels] & (threat.eps > 0)
        targets = self.pairs[labels[sources]]
        goal, penalty = _PENALTIES[method.penalty]
        attacked = training_pgd(self.network, images[sources], lambda z: goal(z, targets), threat, steps=method.steps)
        # If only sources were perturbed, the network would learn that perturbed means no target, not what one is.
        nudged = attack_labels(
            self.network, images[:plain], labels[:plain], threat.at(method.nudge * threat.eps), steps=1
        )
        # One pass for both, so that batch norm cannot tell attacked images by their statistics.
        logits, attacked_logits = self.network(torch.cat([nudged, attacked])).split([len(nudged), len(attacked)])
        penalties = penalty(self.handicapped(attacked_logits), targets)
        return self.plain_loss(logits, labels[:plain]) + method.weight * _mean(penalties)

    def reachable(self, sources: Batch, targets: Tensor) -> Tensor:
        # MDMAX, since an attack other than the one trained on is harder to flatter.
        attacked = training_pgd(
            self.network, sources.images, lambda z: losses.mdmax(z, targets), self.full_threat, steps=VALIDATION_STEPS
        )
        predictions = torch.stack([self.network(points).argmax(dim=1) for points in (sources.images, attacked)])
        return one_hot(predictions, targets.shape[1]).any(dim=0)


class GroupCertifiedModule(GroupModule[GroupCertified], CertifiedModule[GroupCertified]):
    """The penalty bounds the cross-entropy of a source image among its own class and its targets, over the ball.

    No other margin is bounded, so no capacity goes into proving what the scenario does not ask.
    """

    scored_by = ("accuracy", "target_accuracy", "group_certified")

    def warmup_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.plain_loss(self.network(images), labels)

    def loss(self, images: Tensor, labels: Tensor, *, plain: int | None = None) -> Tensor:
        bounds, method, targets = self.propagate(images), self.method, self.pairs[labels]
        margins = mixed_margins(bounds, labels, beta=between(method.beta_start, method.beta_end, self.strength))
        shift = self.handicapped(torch.zeros_like(margins))
        leads = shift - shift.gather(1, labels[:, None]) - margins
        penalties = softplus(leads.masked_fill(~targets, -losses.FAR).logsumexp(dim=1))[targets.any(dim=1)]
        return self.plain_loss(bounds.logits[:plain], labels[:plain]) + method.weight * self.strength * _mean(penalties)

    def reachable(self, sources: Batch, targets: Tensor) -> Tensor:
        harmless = self.network(sources.images).masked_fill(targets, -torch.inf).argmax(dim=1)
        return ~(self.validation_margins(sources.images, harmless) > 0)


def _likelihood(logits: Tensor, targets: Tensor) -> Tensor:
    """-log P(no target). Unlike a hinge at 0, it cannot be lowered by shrinking all the logits."""
    return softplus(-losses.cross_entropy(logits, targets))


def _mean(penalties: Tensor) -> Tensor:
    """0 for a batch without source images."""
    return penalties.sum() / max(len(penalties), 1)


_PENALTIES = {"likelihood": (losses.cross_entropy, _likelihood), "mdtrain": (losses.mdmul, losses.mdtrain)}
"""What the attack minimises, and what training does."""
