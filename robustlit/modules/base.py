"""The one training loop. A method adds a loss, and what it counts on validation images."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Generic, TypeVar

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from robustlit.data.datamodule import Filling
from robustlit.data.imageset import Batch
from robustlit.errors import InputError, RobustlitError
from robustlit.models import Card
from robustlit.modes import seeded_globally
from robustlit.modules.schedules import ramp_share, rate_factor, smoothed
from robustlit.modules.tally import Tally
from robustlit.scenario import Game
from robustlit.seeding import derive_seed
from robustlit.settings.certify import BoundsSettings
from robustlit.settings.methods import Method, RampedMethod
from robustlit.settings.optimizer import OptimizerSettings
from robustlit.threat import Threat

M = TypeVar("M", bound=Method)


class RobustModule(LightningModule, Generic[M]):
    """Trains ``network`` on batches that start with (N, C, H, W) images in [0, 1] and (N,) labels.

    Everything random in a step comes from ``seed``, the step and the rank, and every schedule from the step, so a
    resumed run repeats an unbroken one bit for bit. ``val/score`` is always measured at the full threat.
    """

    settings: ClassVar[type[Method]]
    measures: ClassVar[tuple[str, ...]] = ()
    """The keys that ``measure`` returns."""

    def __init__(
        self,
        network: nn.Module,
        *,
        threat: Threat | None = None,
        method: M | None = None,
        optimizer: OptimizerSettings | None = None,
        game: Game | None = None,
        bounds: BoundsSettings | None = None,
        card: Card | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.method: M = method or self.settings()  # type: ignore[assignment, call-arg]
        if not isinstance(self.method, self.settings):
            raise InputError(f"{type(self).__name__} takes {self.settings.__name__} settings, not {self.method!r}")
        self.method.check(threat)
        if threat and (reason := self.why_unfit(threat)):
            raise InputError(f"method {self.method.name}: {reason}")
        if self.method.needs_scenario and game is None:
            raise InputError(f"method {self.method.name} needs a scenario to defend: set scenario")
        self.network = network
        self.threat = threat
        self.game = game
        self.optimizer_settings = self.method.complete(optimizer or OptimizerSettings())
        self.bounds = bounds or BoundsSettings()
        self.card = card or Card()
        self.seed = seed
        self.tally = Tally(("accuracy", *self.measures))
        self.done = 1.0
        """The share of the run that lies before this step; 1 outside a run."""
        self.engine_name: str | None = None
        """The bound engine that training uses, once it has started."""
        self._shape = self.card.shape
        self._validated: dict[int, int] = {}

    # What a method defines

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def batch_loss(self, batch: Sequence[Tensor]) -> Tensor:
        return self.loss(batch[0], batch[1])

    def measure(self, batch: Batch, correct: Tensor) -> dict[str, Tensor]:
        """A bool for each image that counts, under each name in ``measures``. The network is in eval mode."""
        return {}

    def score(self, shares: Mapping[str, Tensor]) -> Tensor:
        """The figure by which checkpoints are chosen."""
        return torch.stack([shares[name] for name in self.measures or ("accuracy",)]).mean()

    @property
    def filling(self) -> Filling | None:
        """What the method asks ``ImageDataModule`` to add to each batch."""
        return None

    # Schedules

    @property
    def strength(self) -> float:
        """The share of the training radius that this step uses: 0 through the warm-up, 1 after the ramp."""
        return smoothed(ramp_share(self.method, self.done)) if isinstance(self.method, RampedMethod) else 1.0

    def why_unfit(self, threat: Threat) -> str:
        """Why this method cannot train for the threat; empty if it can."""
        return ""

    @property
    def full_threat(self) -> Threat:
        assert self.threat is not None
        return self.threat

    @property
    def step_threat(self) -> Threat:
        assert isinstance(self.method, RampedMethod)
        return self.full_threat.at(self.full_threat.eps * self.method.eps_factor * self.strength)

    # Training

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        settings = self.optimizer_settings
        options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
        if settings.kind == "sgd":
            return torch.optim.SGD(self.network.parameters(), momentum=0.9, **options)
        return torch.optim.Adam(self.network.parameters(), decoupled_weight_decay=settings.kind == "adamw", **options)

    def on_train_start(self) -> None:
        self.network.train()  # Lightning keeps the mode that it finds, and loaded networks come in eval mode
        self._steps = self.trainer.estimated_stepping_batches
        if not 0 <= self._steps < math.inf:
            raise InputError("schedules are shares of the run, so it needs an end: set trainer.max_epochs or max_steps")

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        if batch_idx == 0:
            _check_pixels(batch[0])
        self._shape = tuple(batch[0].shape[1:])  # type: ignore[assignment]
        self.done = min(self.global_step / self._steps, 1.0)
        rate = self._set_rate()
        with self.seeded("train", self.current_epoch, batch_idx, self.global_rank):
            loss = self.batch_loss(batch)
        if not self.trainer.strategy.reduce_boolean_decision(bool(loss.isfinite())):
            raise self._diverged("loss")
        if self._logs_this_step(batch_idx):
            self.log("train/loss", loss.detach(), prog_bar=True)
            self.log("train/lr", rate)
            if isinstance(self.method, RampedMethod):
                self.log("train/eps", self.step_threat.eps, prog_bar=True)
        return loss

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        norm = nn.utils.get_total_norm([weight.grad for weight in weights], foreach=True)
        # Gradients are the same on all ranks by now. Under float16 the scaler expects overflows, and skips the step.
        if self.trainer.precision != "16-mixed" and not norm.isfinite():
            raise self._diverged("gradient")
        if gradient_clip_val is not None:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif (limit := self.optimizer_settings.clip) and norm > limit:
            nn.utils.clip_grads_with_norm_(weights, limit, norm)

    @property
    def full_card(self) -> Card:
        """The given card, with what the module knows itself."""
        facts = {"method": self.method.name, "threat": self.threat, "sigma": self.method.noise(self.threat)}
        return self.card.model_copy(update=facts | {"shape": self._shape})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["robustlit"] = self.full_card.model_dump(mode="json")

    def seeded(self, *purpose: int | str) -> AbstractContextManager[None]:
        """Seed the global generators for a block, dropout included, and put them back after it."""
        return seeded_globally(derive_seed(self.seed, *purpose), self.device)

    def _set_rate(self) -> float:
        settings = self.optimizer_settings
        assert settings.lr and settings.schedule
        hold = self.method.warmup + self.method.ramp if isinstance(self.method, RampedMethod) else 0.5
        rate = settings.lr * rate_factor(settings.schedule, self.done, hold=hold)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = rate
        return rate

    def _logs_this_step(self, batch_idx: int) -> bool:
        """``self.log`` costs as much as a small network's step, so call it only when a logger or the bar will read."""
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return batch_idx == 0 or (every > 0 and (self.global_step + 1) % every == 0)

    def _diverged(self, what: str) -> RobustlitError:
        return RobustlitError(
            f"the {what} is NaN or infinite at step {self.global_step}, so training stopped before it reached the "
            "weights; try a lower optimizer.lr"
        )

    # Validation and test

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._count(batch, batch_idx, dataloader_idx, self.trainer.val_dataloaders)

    def test_step(self, batch: Sequence[Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._count(batch, batch_idx, dataloader_idx, self.trainer.test_dataloaders)

    def on_validation_epoch_end(self) -> None:
        self._log_shares("val")

    def on_test_epoch_end(self) -> None:
        self._log_shares("test")

    def _count(self, batch: Sequence[Tensor], batch_idx: int, loader_idx: int, loaders: Any) -> None:
        if batch_idx == 0:
            _check_pixels(batch[0])
            self._validated[loader_idx] = 0
        seen = self._validated[loader_idx]
        self._validated[loader_idx] += len(batch[0])
        # Lightning tests in inference mode, whose tensors can carry no gradient for an attack.
        with torch.inference_mode(False), torch.no_grad(), self.seeded("validate"):
            places = (seen + torch.arange(len(batch[0]), device=self.device)) * self.trainer.world_size
            places += self.global_rank
            whole = Batch(batch[0], batch[1], batch.indices if isinstance(batch, Batch) else places)
            real = whole.rows(places < _unpadded_length(loaders, loader_idx))  # copies, out of inference mode
            outcomes = {}
            if len(real.labels):
                correct = self.network(real.images).argmax(dim=1) == real.labels
                outcomes = {"accuracy": correct, **self.measure(real, correct)}
        self.tally.update(outcomes)

    def _log_shares(self, stage: str) -> None:
        shares = self.tally.compute()
        with torch.inference_mode(False):
            self.tally.reset()
        for name, value in (shares | {"score": self.score(shares)}).items():
            if not value.isnan():
                self.log(f"{stage}/{name}", value, prog_bar=name in {"accuracy", "score"}, sync_dist=True)


def _unpadded_length(loaders: Any, index: int) -> float:
    """Where the repeats begin with which a distributed sampler evens out the ranks."""
    loader = loaders[index] if isinstance(loaders, Sequence) else loaders
    sampler = getattr(loader, "sampler", None)
    return len(sampler.dataset) if isinstance(sampler, DistributedSampler) else math.inf  # type: ignore[arg-type]


def _check_pixels(images: Tensor) -> None:
    if images.ndim != 4 or not images.is_floating_point() or ((images < 0) | (images > 1)).any():
        raise InputError(
            "images must be (N, C, H, W) floats in [0, 1], since eps and sigma are in those units; "
            "normalise in the network's first layer"
        )
