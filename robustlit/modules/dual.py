"""Training on the convex outer bound (Wong and Kolter, 2018)."""

from torch import Tensor

from robustlit.modules.certified import CertifiedModule, margin_loss
from robustlit.settings.methods import Dual


class DualModule(CertifiedModule[Dual]):
    """The bound is exact in every layer, without random projections, so it suits small networks."""

    verifier = "dual"

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return margin_loss(self.propagate(images).margins(labels, method="dual"), labels)
