"""Training against a scenario: robustness is spent only on the mistakes that matter (Lin et al., NDSS 2024)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from robustlit.attacks import mdmax, mdmul, mdtrain, training_pgd
from robustlit.data.datamodule import FilledBatch, Filling
from robustlit.data.imageset import Batch
from robustlit.modules.base import RobustModule
from robustlit.modules.bounded import BoundedModule, margin_loss, mixed_margins
from robustlit.modules.schedules import between
from robustlit.modules.search import VALIDATION_STEPS
from robustlit.scenario import Game
from robustlit.settings.methods import GroupAdversarial, GroupCertified


def group_score(shares: Mapping[str, Tensor]) -> Tensor:
    """Accuracy * accuracy on targets * group robustness: a network that stops predicting targets scores 0.

    Group robustness is that of a lone attacker, also in a team game. A factor with no validation image is left out.
    """
    return torch.stack(list(shares.values())).nan_to_num(1.0).prod()


def _targets_of(game: Game | None, labels: Tensor) -> Tensor:
    """(N, K) bool: the classes that each image must not pass as."""
    assert game is not None
    return game.pairs.to(labels.device)[labels]


def _is_target(game: Game | None, labels: Tensor) -> Tensor:
    assert game is not None
    return game.targets.to(labels.device)[labels]


class GroupAdversarialModule(RobustModule[GroupAdversarial]):
    """Clean cross-entropy + weight * mean MDTRAIN of source images that were attacked with MDMUL.

    The paper replays each batch with one attack step at a time; here each batch gets a whole PGD attack.
    """

    settings = GroupAdversarial
    measures = ("target_accuracy", "group_attacked")

    @property
    def filling(self) -> Filling:
        assert self.game is not None
        return Filling(self.game.sources, self.method.fill)

    def batch_loss(self, batch: Sequence[Tensor]) -> Tensor:
        if isinstance(batch, FilledBatch):
            images, labels = (
                torch.cat([batch.images, batch.extra_images]),
                torch.cat([batch.labels, batch.extra_labels]),
            )
            return self.loss(images, labels, clean=len(batch.labels))
        return super().batch_loss(batch)

    def loss(self, images: Tensor, labels: Tensor, *, clean: int | None = None) -> Tensor:
        """Only the first ``clean`` images enter the cross-entropy; by default, all."""
        targets = _targets_of(self.game, labels)
        sources = targets.any(dim=1)
        if self.step_threat.eps == 0 or not sources.any():
            return cross_entropy(self.network(images[:clean]), labels[:clean])
        targets = targets[sources]
        attacked = training_pgd(
            self.network, images[sources], lambda z: mdmul(z, targets), self.step_threat, steps=self.method.steps
        )
        # One pass for both, so that batch norm cannot tell attacked images by their statistics.
        logits = self.network(torch.cat([images[:clean], attacked]))
        penalty = mdtrain(logits[-len(attacked) :], targets).mean()
        return cross_entropy(logits[: -len(attacked)], labels[:clean]) + self.method.weight * penalty

    def measure(self, batch: Batch, correct: Tensor) -> dict[str, Tensor]:
        outcomes = {"target_accuracy": correct[_is_target(self.game, batch.labels)]}
        sources = batch.rows(_targets_of(self.game, batch.labels).any(dim=1))
        if len(sources.labels):
            targets = _targets_of(self.game, sources.labels)
            # MDMAX, since an attack other than the one trained on is harder to flatter.
            attacked = training_pgd(
                self.network, sources.images, lambda z: mdmax(z, targets), self.full_threat, steps=VALIDATION_STEPS
            )
            predictions = torch.stack(
                [self.network(points).argmax(dim=1) for points in (sources.images, attacked)], dim=1
            )
            outcomes["group_attacked"] = ~targets.gather(1, predictions).any(dim=1)
        return outcomes

    def score(self, shares: Mapping[str, Tensor]) -> Tensor:
        return group_score(shares)


class GroupCertifiedModule(BoundedModule[GroupCertified]):
    """Mixes clean cross-entropy with one in which each (source, target) margin is replaced by its lower bound.

    All other margins keep their clean values, so no capacity goes into proving what the scenario does not ask.
    """

    settings = GroupCertified
    measures = ("target_accuracy", "group_certified")

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        bounds = self.propagate(images)
        clean = bounds.logits.gather(1, labels[:, None]) - bounds.logits
        beta = between(self.method.beta_start, self.method.beta_end, self.strength)
        worst = torch.where(_targets_of(self.game, labels), mixed_margins(bounds, labels, beta=beta), clean)
        weight = self.method.weight * self.strength
        return (1 - weight) * margin_loss(clean, labels) + weight * margin_loss(worst, labels)

    def measure(self, batch: Batch, correct: Tensor) -> dict[str, Tensor]:
        targets = _targets_of(self.game, batch.labels)
        harmless = self.network(batch.images).masked_fill(targets, -torch.inf).argmax(dim=1)
        ruled_out = self.validation_margins(batch.images, harmless) > 0
        return {
            "target_accuracy": correct[_is_target(self.game, batch.labels)],
            "group_certified": (ruled_out | ~targets).all(dim=1)[targets.any(dim=1)],
        }

    def score(self, shares: Mapping[str, Tensor]) -> Tensor:
        return group_score(shares)
