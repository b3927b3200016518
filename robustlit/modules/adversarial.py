"""Adversarial training (Madry et al., 2018), and the untargeted attack that other methods share."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from robustlit.attacks import training_pgd
from robustlit.data.imageset import Batch
from robustlit.modules.base import M, Outcomes, RobustModule
from robustlit.settings.methods import Adversarial
from robustlit.threat import Threat

VALIDATION_STEPS = 10


def attack_labels(network: nn.Module, images: Tensor, labels: Tensor, threat: Threat, *, steps: int) -> Tensor:
    """Points of the ball with a high cross-entropy. Batch norm is in eval mode during the search."""
    return training_pgd(network, images, lambda z: -cross_entropy(z, labels, reduction="none"), threat, steps=steps)


class AttackedModule(RobustModule[M]):
    """Validates under attack."""

    measures = ("attacked_accuracy",)

    def measure(self, batch: Batch, predictions: Tensor) -> Outcomes:
        attacked = attack_labels(self.network, batch.images, batch.labels, self.full_threat, steps=VALIDATION_STEPS)
        unbroken = (predictions == batch.labels) & (self.network(attacked).argmax(dim=1) == batch.labels)
        return super().measure(batch, predictions) | {"attacked_accuracy": unbroken}


class AdversarialModule(AttackedModule[Adversarial]):
    scored_by = ("attacked_accuracy",)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        attacked = attack_labels(self.network, images, labels, self.step_threat, steps=self.method.steps)
        return cross_entropy(self.network(attacked), labels)
