"""The Trainer of ``robustlit train``: ours and the user's callbacks and loggers, and going on from the last epoch."""

import logging
import pickle
import sys
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FunctionType
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger

from robustlit.callbacks import AtomicCheckpointIO, RunCheckpoints
from robustlit.callbacks.checkpoints import BEST, LAST, read_checkpoint
from robustlit.commands.devices import checked_by_lightning, placement
from robustlit.commands.layout import CHECKPOINTS, LOGS
from robustlit.commands.signals import take_back_sigterm
from robustlit.config import Config
from robustlit.data.datamodule import ImageDataModule
from robustlit.errors import InputError
from robustlit.files import Manifest
from robustlit.models import LoadedModel, load_model
from robustlit.modules import RobustModule
from robustlit.plugins import Registry, checked_arguments
from robustlit.plugins.importing import FILE_MODULES, blamed_on
from robustlit.settings.methods import Method
from robustlit.settings.trainer import TrainerSettings

_log = logging.getLogger(__name__)
_CALLBACKS = Registry("trainer.callbacks", Callback)
_LOGGERS = Registry("trainer.logger", Logger)  # type: ignore[type-abstract]


def checked_callbacks(config: Config) -> list[Callback]:
    """The user's callbacks. Whatever is wrong under ``trainer`` is refused here, before there is a folder."""
    settings = config.trainer
    callbacks = [_CALLBACKS.build(named) for named in settings.callbacks]
    if named := settings.logger:  # it is not built yet, as that may start a run on a server
        key = f"{_LOGGERS.key} {named.name}"
        if isinstance(maker := _LOGGERS.find(named.name), type) and not issubclass(maker, Logger):
            raise InputError(f"{key} is not a Logger")
        check_sendable(settings, maker)
        checked_arguments(maker, named.arguments, key=key, offers={"save_dir": ""})
    _trainer(settings, callbacks=[*callbacks], logger=False)
    return callbacks


def check_sendable(settings: TrainerSettings, *things: object) -> None:
    """A spawned process cannot import what came from ``file.py:Name``, and the Trainer would wait for it for ever."""

    class Inspector(pickle.Pickler):
        def persistent_id(self, thing: Any) -> str | None:
            if isinstance(thing, type | FunctionType) and str(thing.__module__).startswith(FILE_MODULES):
                raise InputError(
                    f"trainer.strategy={settings.strategy} cannot send {thing.__name__} to its processes; use ddp"
                )
            return "data" if isinstance(thing, torch.Tensor | np.ndarray) else None

    if settings.strategy.startswith("ddp_spawn"):
        with blamed_on(f"trainer.strategy={settings.strategy} cannot send the run to its processes"):
            Inspector(BytesIO()).dump(things)


def run_loggers(out: Path, mirror: Logger | None = None) -> list[Logger]:
    return [CSVLogger(out, name=LOGS), *([mirror] if mirror else [])]


def fit(
    module: RobustModule,
    data: ImageDataModule,
    config: Config,
    out: Path,
    *,
    manifest: Manifest,
    loggers: Sequence[Logger],
    callbacks: Sequence[Callback] = (),
) -> LoadedModel:
    """Train in ``out``, or go on there, and load the best checkpoint."""
    folder, settings = out / CHECKPOINTS, config.trainer
    last = folder / LAST if (folder / LAST).is_file() else None
    # Only a kill in the first epoch leaves a best checkpoint and no last one. Otherwise that was deleted.
    if not last and (folder / BEST).is_file() and read_checkpoint(folder / BEST)["epoch"]:
        raise InputError(
            f"{folder / LAST} is gone, and training from the start would write over {BEST}; "
            f"`robustlit evaluate {out}` measures that, or choose another out"
        )
    loggers = [*loggers, *([_LOGGERS.build(settings.logger, save_dir=str(out))] if settings.logger else [])]
    callbacks = [_Member(manifest), *callbacks, RunCheckpoints(folder, count=config.checkpoints.count)]
    # Under SLURM, Lightning resumes from any hpc_ckpt that it finds in its root, whichever run left it there.
    with TemporaryDirectory() as root:
        trainer = _trainer(settings, callbacks=callbacks, logger=loggers, default_root_dir=root)
        if settings.max_epochs is None and settings.max_steps in (None, -1):
            processes = trainer.num_devices * trainer.num_nodes
            trainer.fit_loop.max_epochs = epochs_of(config, module.method, len(data.sets.train), processes)
        if trainer.is_global_zero:
            _log.info("%s %s in %s", "Resuming" if last else "Training", module.method.name, out)
        try:
            trainer.fit(module, datamodule=data, ckpt_path=last, weights_only=True)
        except (RuntimeError, MisconfigurationException) as error:
            # Only now is it known which figures are logged.
            if any((key := getattr(callback, "monitor", None)) and key in str(error) for callback in callbacks):
                raise InputError(f"trainer.callbacks: {error}") from error
            raise
    return load_model(folder / BEST, config.model)


def epochs_of(config: Config, method: Method, images: int, processes: int = 1) -> int:
    batch_size = config.data.batch_size * processes
    if (steps := config.trainer.max_steps or -1) > 0:
        return steps * batch_size // images + 1
    return config.trainer.max_epochs or method.default_epochs(images, batch_size)


def _trainer(settings: TrainerSettings, *, callbacks: list[Callback], **own: Any) -> Trainer:
    has_bar = sys.stdout.isatty() or any(isinstance(callback, ProgressBar) for callback in callbacks)
    with checked_by_lightning():
        stated = settings.model_dump(exclude_none=True, exclude={"callbacks", "logger"})
        options: dict[str, Any] = {"enable_progress_bar": has_bar} | stated | placement(settings)
        options["plugins"].append(AtomicCheckpointIO())
        return Trainer(**options, callbacks=callbacks, **own)


class _Member(Callback):
    """Keeps the Trainer part of the run: its files are listed and hold no objects, and signals stay the command's."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.manifest.join()
        if isinstance(ours := trainer.logger, CSVLogger) and trainer.is_global_zero:
            self.manifest.add(Path(ours.log_dir, name) for name in ("metrics.csv", "hparams.yaml"))

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        take_back_sigterm()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        take_back_sigterm()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        for name, state in checkpoint.get("callbacks", {}).items():
            torch.save(state, content := BytesIO())
            content.seek(0)
            if objects := torch.serialization.get_unsafe_globals_in_checkpoint(content):
                raise InputError(
                    f"trainer.callbacks: the state of {name} holds a {min(objects)}, so the run could not be resumed; "
                    "keep only tensors, numbers and text in its state_dict"
                )
