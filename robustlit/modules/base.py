"""The one training loop. A method adds a loss, and what it counts on validation images."""

import inspect
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any, ClassVar, Generic, Self, TypeVar, get_args

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from robustlit.data.datamodule import Filling
from robustlit.data.imageset import Batch
from robustlit.errors import InputError, RobustlitError
from robustlit.metrics import Share
from robustlit.models.building import normalisation
from robustlit.models.card import CARD_KEY, Card, with_normalisation
from robustlit.models.normalising import refuse_normalising_twice
from robustlit.modes import seeded_globally
from robustlit.modules.batches import BatchReader, unpadded_length
from robustlit.modules.restoring import SETUP_KEY, Setup, Source, built_in_network, read_setup
from robustlit.modules.schedules import RunSchedule, ramp_share, rate_factor, smoothed
from robustlit.scenario import Game
from robustlit.schema import tag_of
from robustlit.seeding import derive_seed
from robustlit.settings.certify import BoundsSettings
from robustlit.settings.methods import Method, RampedMethod
from robustlit.settings.model import ModelSettings
from robustlit.settings.optimizer import OptimizerSettings
from robustlit.threat import Threat

M = TypeVar("M", bound=Method)
Outcomes = dict[str, Tensor | tuple[Tensor, ...]]
"""For each metric that a batch bears on, the arguments of its ``update``."""

MODULES: dict[str, type["RobustModule"]] = {}
"""The built-in ones, by the names of their methods."""


class _Flags(Share):
    """Counts in whole numbers. The Trainer casts a metric's floats to its precision, and bfloat16 stops at 256."""

    def update(self, flags: Tensor) -> None:
        self.count(flags)


class RobustModule(LightningModule, Generic[M]):
    """Trains ``network`` on tuples or dicts of (N, C, H, W) images and (N,) labels, by the method with settings ``M``.

    ``model={"mean": ..., "std": ...}`` says that the network expects that normalisation, which becomes its first layer.
    A loader may then give images normalised so or in [0, 1]; ``normalised`` says which, where they do not show it.

    Everything random in a step comes from ``seed``, the step and the rank, and every schedule from the step, so a
    resumed run repeats an unbroken one bit for bit. ``val/score`` is always measured at the full threat.
    """

    settings: ClassVar[type[Method]] = Method
    measures: ClassVar[tuple[str, ...]] = ()
    """Shares of the validation images, beside accuracy, for which ``measure`` gives a bool an image."""
    scored_by: ClassVar[tuple[str, ...]] = ("accuracy",)
    """The validation figures that choose the checkpoint."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for kind in (kind for base in vars(cls).get("__orig_bases__", ()) for kind in get_args(base)):
            if "settings" not in vars(cls) and isinstance(kind, type) and issubclass(kind, Method):
                cls.settings = kind
        if cls.__module__.startswith("robustlit.") and tag_of(cls.settings):
            MODULES[tag_of(cls.settings)] = cls

    def __init__(
        self,
        network: nn.Module,
        *,
        threat: Threat | None = None,
        method: M | None = None,
        optimizer: OptimizerSettings | None = None,
        game: Game | None = None,
        bounds: BoundsSettings | None = None,
        model: ModelSettings | Mapping[str, Any] | None = None,
        normalised: bool | None = None,
        card: Card | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        stated = method or self.settings.parse({}, source="method")
        if not isinstance(stated, self.settings):
            raise InputError(f"{type(self).__name__} takes {self.settings.__name__} settings, not {stated!r}")
        self.method: M = stated.model_copy(update={"name": stated.name or type(self).__name__})  # type: ignore[assignment]
        self.method.check(threat)
        if threat and (reason := self.why_unfit(threat)):
            raise InputError(f"method {self.method.name}: {reason}")
        if self.method.needs_scenario and game is None:
            raise InputError(f"method {self.method.name} needs a scenario to defend: set scenario, or pass game=")
        self.network, self.card = with_normalisation(network, card or Card(), model)
        self.added_normalisation, self._tried = self.network is not network, False
        self.normalised = normalised
        self.threat = threat
        self.game = game
        self.optimizer_settings = self.method.complete(optimizer or OptimizerSettings())
        self.bounds = bounds or BoundsSettings()
        self.seed = seed
        self.metrics = nn.ModuleDict(self.make_metrics())
        self.done = 1.0
        """The share of the run that lies before this step; 1 outside a run."""
        self.untrained = True
        """Until it has been fitted, or loaded from a checkpoint."""
        self.engine_name: str | None = None
        """The bound engine that training uses, once it has started."""
        self._shape = self.card.shape
        self._readers: dict[int, BatchReader] = {}

    # What a method defines

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def batch_loss(self, batch: Sequence[Tensor]) -> Tensor:
        return self.loss(batch[0], batch[1])

    def make_metrics(self) -> dict[str, Metric]:
        return {name: _Flags() for name in ("accuracy", *self.measures)}

    def measure(self, batch: Batch, predictions: Tensor) -> Outcomes:
        """What a validation batch adds to the metrics. The network is in eval mode."""
        return {"accuracy": predictions == batch.labels}

    def figures(self) -> dict[str, Tensor]:
        """What the metrics say, to be logged. One that saw no image gives NaN."""
        found: dict[str, Tensor] = {}
        for name, metric in self.metrics.items():
            value = metric.compute()  # type: ignore[operator]
            found |= {f"{name}/{key}": value[key] for key in value} if isinstance(value, dict) else {name: value}
        return found

    def score(self, figures: Tensor) -> Tensor:
        """From the figures in ``scored_by`` to the one by which checkpoints are chosen."""
        return figures.mean()

    def predict(self, images: Tensor, indices: Tensor) -> Tensor:
        """What ``Trainer.predict`` gives: (N, K) logits."""
        return self.network(images)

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

    def configure_optimizers(self) -> Any:
        settings = self.optimizer_settings
        options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
        if settings.kind == "sgd":
            options["momentum"] = settings.momentum
        else:
            options |= {"betas": (settings.momentum, 0.999), "decoupled_weight_decay": settings.kind == "adamw"}
        kind = torch.optim.SGD if settings.kind == "sgd" else torch.optim.Adam
        optimizer = kind(self.network.parameters(), **options)
        schedule = RunSchedule(optimizer, self._rate_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_start(self) -> None:
        self.network.train()  # Lightning keeps the mode that it finds, and loaded networks come in eval mode
        self.untrained, self._training_reader = False, self._new_reader()
        self._steps = self.trainer.estimated_stepping_batches
        if not 0 <= self._steps < math.inf:
            raise InputError("schedules are shares of the run, so it needs an end: set trainer.max_epochs or max_steps")
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, RunSchedule):
                config.scheduler.step()  # a resumed run may have another length than the one that saved the rates

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = self._training_reader.labelled(batch)
        self._shape = tuple(batch[0].shape[1:])  # type: ignore[assignment]
        self._try_network(batch[0])
        self.done = self._share_done()
        with self.seeded("train", self.current_epoch, batch_idx, self.global_rank):
            loss = self.batch_loss(batch)
        if not self.trainer.strategy.reduce_boolean_decision(bool(loss.isfinite())):
            raise self._diverged("loss")
        if self._logs_this_step(batch_idx):
            self.log("train/loss", loss.detach(), prog_bar=True)
            self.log("train/lr", self.trainer.optimizers[0].param_groups[0]["lr"])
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

    def seeded(self, *purpose: int | str) -> AbstractContextManager[None]:
        """Seed the global generators for a block, dropout included, and put them back after it."""
        return seeded_globally(derive_seed(self.seed, *purpose), self.device)

    def _try_network(self, images: Tensor) -> None:
        if self.added_normalisation and not self._tried:
            refuse_normalising_twice(self.network, images.shape[1:])
            self._tried = True

    def _share_done(self) -> float:
        return min(self.global_step / max(self._steps, 1), 1.0)

    def _rate_factor(self) -> float:
        hold = self.method.warmup + self.method.ramp if isinstance(self.method, RampedMethod) else 0.5
        return rate_factor(str(self.optimizer_settings.schedule), self._share_done(), hold=hold)

    def _logs_this_step(self, batch_idx: int) -> bool:
        """``self.log`` costs as much as a small network's step, so call it only when a logger or the bar will read."""
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return batch_idx == 0 or (every > 0 and (self.global_step + 1) % every == 0)

    def _diverged(self, what: str) -> RobustlitError:
        return RobustlitError(
            f"the {what} is NaN or infinite at step {self.global_step}, so training stopped before it reached the "
            "weights; try a lower optimizer.lr"
        )

    # Validation, test and prediction

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._count(batch, batch_idx, dataloader_idx, self.trainer.val_dataloaders)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._count(batch, batch_idx, dataloader_idx, self.trainer.test_dataloaders)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        reader = self._reader(batch_idx, dataloader_idx)
        self._try_network(images := reader.images(batch))
        return self.predict(images, batch.indices if isinstance(batch, Batch) else reader.places(images))

    def on_validation_epoch_end(self) -> None:
        self._log_figures("val")

    def on_test_epoch_end(self) -> None:
        self._log_figures("test")

    def _new_reader(self) -> BatchReader:
        return BatchReader(self.card.model, self.normalised, rank=self.global_rank, ranks=self.trainer.world_size)

    def _reader(self, batch_idx: int, loader_idx: int) -> BatchReader:
        if batch_idx == 0 or loader_idx not in self._readers:
            self._readers[loader_idx] = self._new_reader()
        return self._readers[loader_idx]

    def _count(self, batch: Any, batch_idx: int, loader_idx: int, loaders: Any) -> None:
        reader = self._reader(batch_idx, loader_idx)
        images, labels = reader.labelled(batch)[:2]
        self._try_network(images)
        if labels.shape != images.shape[:1]:  # comparing them with the predictions would broadcast
            raise InputError(f"validation needs (N,) labels, one class for each image, not {tuple(labels.shape)}")
        # Lightning tests in inference mode, whose tensors can carry no gradient for an attack.
        with torch.inference_mode(False), torch.no_grad(), self.seeded("validate"):
            places = reader.places(images)
            # Several loaders are pooled, and a game counts each index once.
            indices = (batch.indices if isinstance(batch, Batch) else places) + (loader_idx << 32)
            real = Batch(images, labels, indices).rows(places < unpadded_length(loaders, loader_idx))  # copies
            if not len(real.labels):
                return
            outcomes = self.measure(real, self.network(real.images).argmax(dim=1))
            if wrong := {"accuracy", *self.measures} - outcomes.keys() or outcomes.keys() - self.metrics.keys():
                raise InputError(
                    f"{type(self).__name__}.measure must add to super().measure(batch, predictions) just the names "
                    f"in its measures, and {min(wrong)!r} is missing from one of them"
                )
            for name, outcome in outcomes.items():
                self.metrics[name].update(*outcome if isinstance(outcome, tuple) else (outcome,))  # type: ignore[operator]

    def _log_figures(self, stage: str) -> None:
        with torch.inference_mode(False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # a process may have had no image for a metric
            figures = {name: value.float() for name, value in self.figures().items()}
            for metric in self.metrics.values():
                metric.reset()  # type: ignore[operator]
        if unknown := set(self.scored_by) - figures.keys():
            raise InputError(f"{type(self).__name__}.scored_by names {min(unknown)!r}, which is not in its measures")
        figures["score"] = self.score(torch.stack([figures[name] for name in self.scored_by]))
        for name, value in figures.items():
            if not value.isnan():
                self.log(f"{stage}/{name}", value, prog_bar=name in {"accuracy", "score"}, sync_dist=True)

    # Checkpoints

    @property
    def full_card(self) -> Card:
        """The given card, with what the module knows itself."""
        facts = {"method": self.method.name, "threat": self.threat, "sigma": self.method.noise(self.threat)}
        return self.card.model_copy(update=facts | {"shape": self._shape})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[CARD_KEY] = self.full_card.model_dump(mode="json")
        checkpoint[SETUP_KEY] = Setup(
            module=type(self).__name__,
            method=self.method.model_dump(mode="json", exclude={"name"}),
            optimizer=self.optimizer_settings,
            bounds=self.bounds,
            game=asdict(self.game) if self.game else None,
            seed=self.seed,
            engine=self.engine_name,
        ).model_dump()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The weights replace the first layer's values, while loaders would still be read by the stated ones.
        saved = [checkpoint["state_dict"].get(f"network.normalize.{key}") for key in ("mean", "std")]
        stated = self.card.model and self.card.model.normalisation
        if (
            stated
            and None not in saved
            and not normalisation(stated.mean, stated.std, channels=None).agrees_with(*saved)
        ):
            raise InputError("the checkpoint was trained with another normalisation than model's mean and std")
        self.untrained, self.engine_name = False, checkpoint.get(SETUP_KEY, {}).get("engine")

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Source, map_location: Any = None, *, weights_only: bool | None = None, **given: Any
    ) -> Self:
        """The module as it was saved, but for the arguments that are ``given``. A network of your own must be.

        ``RobustModule`` itself finds the class of any built-in method. Another method's class needs ``method=``.
        """
        card, setup = read_setup(checkpoint_path, weights_only=weights_only is not False)
        if "method" in given and not isinstance(given["method"], Method):
            raise InputError(f"method must be a method's settings, such as Ibp(), not {given['method']!r}")
        kind, name = cls, given["method"].name if "method" in given else card.method
        built_in = MODULES.get(str(name))
        if built_in and issubclass(built_in, cls) and ("method" in given or setup.module in ("", built_in.__name__)):
            kind = built_in
        elif not ("method" in given or cls.__name__ == setup.module or tag_of(cls.settings) == name):
            own = setup.module or (built_in.__name__ if built_in else name)
            raise InputError(
                f"{checkpoint_path} was trained by {own}, not {cls.__name__}; "
                "load it with that class, or pass method= to go on by another method"
            )
        if "network" not in given and "network" in inspect.signature(kind).parameters:
            given["network"] = built_in_network(checkpoint_path, card)
        # Lightning would import an instantiator that the file names.
        options = setup.arguments(card, kind.settings, given) | {"_instantiator": None}
        load = super(RobustModule, kind).load_from_checkpoint
        module = load(checkpoint_path, map_location, weights_only=weights_only is not False, **options)
        if "method" not in given and (sigma := module.full_card.sigma) != card.sigma:
            raise InputError(f"{checkpoint_path} was trained at sigma {card.sigma}, not {sigma}; pass method=")
        if (
            given.keys() <= {"network", "strict"}
            and card.threat
            and getattr(module.threat, "eps", None) != card.threat.eps
        ):
            raise InputError(
                f"{checkpoint_path} was trained for {card.threat}, but {kind.__name__} sets its own threat; "
                "pass its arguments again, or have it call save_hyperparameters()"
            )
        return module
