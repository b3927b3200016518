"""What the methods that train on bounds share: the engine, the loss on margins, and the certified score."""

import logging
import math
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot
from torchmetrics import Metric

from robustlit.certify.engine import BoundEngine, Bounds
from robustlit.certify.selection import make_engine
from robustlit.data.imageset import Batch
from robustlit.metrics import CertifiedConfusion
from robustlit.modules.base import Outcomes, RobustModule
from robustlit.seeding import generator_for
from robustlit.settings.certify import BoundMethod
from robustlit.settings.methods import CrownIbp, Ibp, RampedMethod
from robustlit.threat import Threat

R = TypeVar("R", bound=RampedMethod)

log = logging.getLogger(__name__)


def margin_loss(margins: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy from (N, K) margins z[label] - z[j]. Lower bounds on those give an upper bound on it."""
    return cross_entropy(-margins, labels)


def mixed_margins(bounds: Bounds, labels: Tensor, *, beta: float) -> Tensor:
    """beta * CROWN-IBP + (1 - beta) * IBP. A bound whose weight is 0 is not computed."""
    if beta in (0, 1):
        return bounds.margins(labels, method="crown_ibp" if beta else "ibp")
    return beta * bounds.margins(labels, method="crown_ibp") + (1 - beta) * bounds.margins(labels, method="ibp")


def initialise_for_ibp(network: nn.Module, generator: torch.Generator) -> None:
    """Draw each affine layer but the last from N(0, 2 pi / fan_in^2), under which intervals keep their width."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    with torch.no_grad():
        for layer in layers[:-1]:
            deviation = math.sqrt(2 * math.pi) / layer.weight[0].numel()
            layer.weight.copy_(deviation * torch.randn(layer.weight.shape, generator=generator))


class CertifiedModule(RobustModule[R]):
    """In training, batch norm is bounded at the statistics of the clean batch; in validation, at running ones."""

    scored_by: ClassVar[tuple[str, ...]] = ("certified_accuracy",)
    verifier: ClassVar[BoundMethod] = "ibp"
    """The cheapest bound that suits networks trained this way, which validation uses."""
    prefers_native: ClassVar[bool] = True
    """Whether ``bounds.engine=auto`` tries the native engine before auto_LiRPA."""

    _engine: BoundEngine | None = None

    def why_unfit(self, threat: Threat) -> str:
        return threat.why_unprovable()

    def engine(self, images: Tensor) -> BoundEngine:
        """Built at first use, when the network is on its device, and left out of checkpoints."""
        if self._engine is None:
            with self.seeded("engine"):  # tracing may draw, which would shift this step's randomness after a resume
                options: dict[str, Any] = dict(self.bounds, prefer_native=self.prefers_native)
                engine = make_engine(self.network, images.shape[1:], training=True, **options)
            self._engine, self.engine_name = engine, engine.name
            rank_zero_only(log.info)(f"{self.method.name} computes bounds with the {engine.name} engine")
        return self._engine

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_engine": None}  # it is tied to this network, and a copy builds its own

    def setup(self, stage: str) -> None:
        self._engine = None  # the device may have changed since the last run
        # Lightning loads a checkpoint after this hook, so a resumed run keeps its weights.
        if stage == "fit" and self.untrained and isinstance(self.method, Ibp | CrownIbp) and self.method.initialise:
            initialise_for_ibp(self.network, generator_for(self.seed, "initialise"))

    def propagate(self, images: Tensor) -> Bounds:
        """The clean pass, and bounds over this step's ball."""
        return self.engine(images).propagate(images, self.step_threat)

    def batch_loss(self, batch: Sequence[Tensor]) -> Tensor:
        self.engine(batch[0])  # a network that cannot be bounded fails now, not after the warm-up
        if self.step_threat.eps == 0:
            return self.warmup_loss(batch[0], batch[1])
        return super().batch_loss(batch)

    def warmup_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.network(images), labels)

    def make_metrics(self) -> dict[str, Metric]:
        return super().make_metrics() | {"confusion": CertifiedConfusion()}

    def measure(self, batch: Batch, predictions: Tensor) -> Outcomes:
        margins = self.validation_margins(batch.images, predictions)
        certified = ((margins > 0) | one_hot(predictions, margins.shape[1]).to(torch.bool)).all(dim=1)
        return super().measure(batch, predictions) | {"confusion": (predictions == batch.labels, certified)}

    def figures(self) -> dict[str, Tensor]:
        found = super().figures()
        return found | {"certified_accuracy": found["confusion/correct_certified"]}

    def validation_margins(self, images: Tensor, reference: Tensor) -> Tensor:
        engine = self.engine(images)
        # CROWN-IBP is not always tighter than the intervals that it starts from.
        methods: list[BoundMethod] = ["crown_ibp", "ibp"] if self.verifier == "crown_ibp" else [self.verifier]
        with engine.capture.holding(images):
            bounds = [engine.margin_bounds(images, reference, self.full_threat, method=method) for method in methods]
        return torch.stack(bounds).amax(dim=0)
