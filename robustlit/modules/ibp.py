"""IBP training with a short warm-up (Shi et al., 2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from robustlit.certify.engine import Bounds
from robustlit.models import Normalize
from robustlit.modules.certified import CertifiedModule, margin_loss
from robustlit.settings.methods import Ibp

Interval = tuple[Tensor, Tensor]

PROBE = 0.01
"""The share of the radius at which the regularisers measure intervals during the clean warm-up."""
TINY = 1e-12


class IbpModule(CertifiedModule[Ibp]):
    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        bounds = self.propagate(images)
        robust = margin_loss(bounds.margins(labels, method="ibp"), labels)
        return robust + self._regularisers(bounds, self.step_threat.box(images))

    def warmup_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        probe = self.full_threat.at(PROBE * self.full_threat.eps)
        bounds = self.engine(images).propagate(images, probe)
        return cross_entropy(bounds.logits, labels) + self._regularisers(bounds, probe.box(images))

    def _regularisers(self, bounds: Bounds, box: Interval) -> Tensor | float:
        weight = self.method.regulariser * (1 - self.strength)
        if weight == 0 or not (hidden := bounds.relu_inputs()):
            return 0.0
        # The paper measures growth from the normalised input.
        normalise = next((layer for layer in self.network.modules() if isinstance(layer, Normalize)), nn.Identity())
        first, tolerance = (normalise(box[0]), normalise(box[1])), self.method.tolerance
        return weight * (tightness_penalty(first, hidden, tolerance) + balance_penalty(hidden, tolerance))


def tightness_penalty(first: Interval, hidden: Sequence[Interval], tolerance: float) -> Tensor:
    """Penalises each ReLU layer whose intervals are over 1 / tolerance times as wide as the input's."""
    widths = torch.stack([(upper - lower).mean() for lower, upper in hidden])
    return _shortfall((first[1] - first[0]).mean() / widths.clamp_min(TINY), tolerance).mean()


def balance_penalty(hidden: Sequence[Interval], tolerance: float) -> Tensor:
    """Penalises each ReLU layer whose active and inactive neurons differ much in total size or in spread."""
    penalties = []
    for lower, upper in hidden:
        centre = (lower + upper) / 2
        spread = (centre - centre.mean()).square()
        active, inactive = lower > 0, upper < 0
        of_active = torch.stack([(centre * active).sum(), (spread * active).sum()])
        of_inactive = torch.stack([-(centre * inactive).sum(), (spread * inactive).sum()])
        ratios = of_active.minimum(of_inactive) / of_active.maximum(of_inactive).clamp_min(TINY)
        penalties.append(_shortfall(ratios, tolerance).sum() * (active.any() & inactive.any()))
    return torch.stack(penalties).mean()


def _shortfall(ratios: Tensor, tolerance: float) -> Tensor:
    return (tolerance - ratios).relu() / tolerance
