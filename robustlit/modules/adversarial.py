"""Adversarial training (Madry et al., 2018)."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from robustlit.data.imageset import Batch
from robustlit.modules.base import Outcomes, RobustModule
from robustlit.modules.search import attack_labels, survives
from robustlit.settings.methods import Adversarial


class AdversarialModule(RobustModule[Adversarial]):
    measures = scored_by = ("attacked_accuracy",)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        attacked = attack_labels(self.network, images, labels, self.step_threat, steps=self.method.steps)
        return cross_entropy(self.network(attacked), labels)

    def measure(self, batch: Batch, predictions: Tensor) -> Outcomes:
        unbroken = survives(self.network, batch, predictions, self.full_threat)
        return super().measure(batch, predictions) | {"attacked_accuracy": unbroken}
