"""CROWN-IBP training (Zhang et al., 2020), with the loss fusion of Xu et al. (2020)."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from robustlit.certify.engine import Bounds
from robustlit.modules.certified import CertifiedModule, margin_loss, mixed_margins
from robustlit.modules.schedules import between
from robustlit.settings.methods import CrownIbp

MOST_CLASSES_UNFUSED = 20


class CrownIbpModule(CertifiedModule[CrownIbp]):
    """kappa * clean loss + (1 - kappa) * loss on (beta * CROWN-IBP + (1 - beta) * IBP) margins.

    Both weights move in step with the radius. Loss fusion yields no margins, so under it beta mixes the two losses.
    """

    prefers_native = False

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        bounds = self.propagate(images)
        return self.with_clean_loss(self._robust_loss(bounds, labels), bounds.logits, labels)

    def with_clean_loss(self, robust: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        kappa = between(self.method.kappa_start, self.method.kappa_end, self.strength)
        # Even with a weight of 0, the clean loss would cost a backward pass.
        return kappa * cross_entropy(logits, labels) + (1 - kappa) * robust if kappa else robust

    def _robust_loss(self, bounds: Bounds, labels: Tensor) -> Tensor:
        beta = between(self.method.beta_start, self.method.beta_end, self.strength)
        fuse = self.method.loss_fusion
        if beta > 0 and (bounds.logits.shape[1] > MOST_CLASSES_UNFUSED if fuse is None else fuse):
            loose = margin_loss(bounds.margins(labels, method="ibp"), labels)
            return beta * bounds.fused_loss(labels).mean() + (1 - beta) * loose
        return margin_loss(mixed_margins(bounds, labels, beta=beta), labels)
