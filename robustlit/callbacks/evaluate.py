"""Evaluating each saved checkpoint while training goes on."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from pydantic import TypeAdapter

from robustlit.callbacks.checkpoints import read_checkpoint
from robustlit.errors import InputError
from robustlit.evaluation.evaluator import Evaluator
from robustlit.evaluation.given import prepared
from robustlit.evaluation.processes import Processes
from robustlit.evaluation.report import Snapshot
from robustlit.files import is_foreign, write_text
from robustlit.models import network_and_card
from robustlit.models.normalising import leading_normalisation, normalising
from robustlit.settings.model import Normalisation

_HISTORY = TypeAdapter(list[Snapshot])


class EvaluateCheckpoints(Callback):
    """Evaluates the weights in each file that the Trainer's checkpoint callbacks save, and logs them at its step.

    ``data`` and ``options`` are those of ``robustlit.evaluate``. Every checkpoint meets the same seeded sample of at
    most ``sample`` images of each set, so that the curves compare. The figures go to the loggers and to ``history``,
    and never to ``callback_metrics``, so that no checkpoint can be chosen by test data.
    ``record`` is a JSON file that keeps the history, for a resumed run to go on with. ``loggers`` narrows the
    Trainer's to those that may see test figures.
    """

    def __init__(
        self,
        data: Any,
        *,
        sample: int = 200,
        pattern: str = "*.ckpt",
        record: Path | None = None,
        loggers: Sequence[Logger] | None = None,
        **options: Any,
    ) -> None:
        self.data, self.sample, self.pattern, self.record, self.options = data, sample, pattern, record, options
        self.evaluator = data if isinstance(data, Evaluator) else None
        self.loggers = loggers
        self.history: list[Snapshot] = []
        self._normalisation: Normalisation | None = None
        self._seen: set[tuple[Path, int]] = set()
        self._pending = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not any(map(_saves, trainer.checkpoint_callbacks)):
            raise InputError(
                "EvaluateCheckpoints evaluates the checkpoints that the Trainer saves, and this one saves none; "
                "leave enable_checkpointing on, and give any ModelCheckpoint something to save"
            )
        if self.evaluator is None:
            loaded, self.evaluator = prepared(pl_module, self.data, for_curves=self.sample, **self.options)
            if loaded.network is not network_and_card(pl_module)[0]:
                self._normalisation = leading_normalisation(loaded.network)
        if self.record and self.record.is_file():
            self.history = _HISTORY.validate_json(self.record.read_bytes())
        # Without a record, older files in the folder may be another run's.
        self._seen = set() if self.record else self._files(trainer, self.pattern)
        self._pending = True

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._pending = True  # the file does not exist yet

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._pending:
            self._catch_up(trainer, pl_module, self.pattern)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._catch_up(trainer, pl_module, "*.ckpt")
        if not self.history:  # an error here would cost the trained weights
            warnings.warn("EvaluateCheckpoints evaluated nothing, as the Trainer saved no .ckpt file", stacklevel=1)

    def _catch_up(self, trainer: Trainer, module: LightningModule, pattern: str) -> None:
        self._pending = False
        processes = Processes.of_running_job(trainer.strategy.root_device)
        for file in sorted(processes.from_leader(lambda: self._files(trainer, pattern) - self._seen)):
            self._seen.add(file)
            path, _ = file
            step, weights = processes.from_leader(partial(_read, path))
            if all(snapshot.step != step for snapshot in self.history):
                figures = self._figures(module, weights, processes)
                self._add(Snapshot(checkpoint=path.name, step=step, metrics=figures), trainer)

    def _figures(
        self, module: LightningModule, weights: dict[str, torch.Tensor], processes: Processes
    ) -> dict[str, Any]:
        assert self.evaluator
        live = {name: tensor.detach().clone() for name, tensor in module.state_dict().items()}
        module.load_state_dict(weights)
        try:
            # Anew each time, since Lightning moves the module off its device before the last call.
            network = normalising(
                network_and_card(module)[0], self._normalisation, self.evaluator.suite.clean.images.shape
            )
            return self.evaluator(network, processes=processes, brief=True).metrics
        finally:
            module.load_state_dict(live)

    def _add(self, snapshot: Snapshot, trainer: Trainer) -> None:
        self.history = sorted([*self.history, snapshot], key=lambda known: known.step)
        if trainer.is_global_zero:
            if self.record:
                write_text(self.record, _HISTORY.dump_json(self.history).decode())
            for logger in trainer.loggers if self.loggers is None else self.loggers:
                logger.log_metrics({key: figure.value for key, figure in snapshot.metrics.items()}, step=snapshot.step)

    @staticmethod
    def _files(trainer: Trainer, pattern: str) -> set[tuple[Path, int]]:
        """The checkpoint files, each with the time at which it was written."""
        folders = {
            Path(folder) for saver in trainer.checkpoint_callbacks if (folder := getattr(saver, "dirpath", None))
        }
        paths = (path for folder in folders for path in folder.glob(pattern) if not is_foreign(path))
        return {(path, path.stat().st_mtime_ns) for path in paths}


def _saves(saver: Callback) -> bool:
    return bool(getattr(saver, "save_top_k", 1) or getattr(saver, "save_last", False))


def _read(path: Path) -> tuple[int, dict[str, torch.Tensor]]:
    checkpoint = read_checkpoint(path)
    return checkpoint["global_step"], checkpoint["state_dict"]
