"""Methods between adversarial and certified training, which give up some of IBP's guarantee for accuracy."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from robustlit.modules.adversarial import AttackedModule, attack_labels
from robustlit.modules.certified import CertifiedModule, R, margin_loss
from robustlit.settings.methods import MtlIbp, Sabr
from robustlit.threat import Ball, Threat


class HybridModule(AttackedModule[R], CertifiedModule[R]):
    """Scores the middle of the bracket, since cheap bounds alone understate these networks."""

    scored_by = ("certified_accuracy", "attacked_accuracy")
    verifier = "crown_ibp"


class MtlIbpModule(HybridModule[MtlIbp]):
    """De Palma et al. (2024): (1 - alpha) * adversarial loss + alpha * IBP loss."""

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        attacked = attack_labels(self.network, images, labels, self.step_threat, steps=self.method.steps)
        adversarial = cross_entropy(self.network(attacked), labels)
        certified = margin_loss(self.propagate(images).margins(labels, method="ibp"), labels)
        return (1 - self.method.alpha) * adversarial + self.method.alpha * certified


class SabrModule(HybridModule[Sabr]):
    """Müller et al. (2023), without ReLU shrinking. The small ball always lies inside the full one."""

    def why_unfit(self, threat: Threat) -> str:
        return Ball.needed(threat, by="method sabr").why_unprovable()

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        threat = Ball.needed(self.step_threat, by="method sabr")
        small = threat.at(self.method.subselection * threat.eps)
        attacked = attack_labels(self.network, images, labels, threat, steps=self.method.steps)
        centres = threat.at(threat.eps - small.eps).project(attacked, around=images)
        bounds = self.engine(images).propagate(images, small, around=centres)
        return margin_loss(bounds.margins(labels, method="ibp"), labels)
