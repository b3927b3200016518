"""Saving a run's checkpoints so that a kill at any moment loses at most an epoch."""

import math
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from robustlit.files import replacing

BEST, LAST, KEPT = "best.ckpt", "last.ckpt", "epoch-*.ckpt"


class AtomicCheckpointIO(TorchCheckpointIO):
    """A checkpoint is whole or absent, also on a full disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        torch.save(checkpoint, content := BytesIO())  # writing to the file itself, torch hides why it failed
        with replacing(Path(path)) as draft:
            draft.write_bytes(content.getbuffer())


class RunCheckpoints(Checkpoint):
    """After each epoch: the best by ``val/score``, ``count`` evenly spaced ones, and the last, to resume from.

    Without validation, the best is the latest. A run that was told to stop stays stopped when it is resumed.
    """

    def __init__(self, dirpath: Path, *, count: int) -> None:
        self.dirpath, self.count = dirpath, count
        self.best_score: float | None = None
        self.kept = 0
        self.stopped: float | None = None
        """The share of the run that was done, if it has been told to stop."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= self.stopped is not None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        score = float(trainer.callback_metrics.get("val/score", math.nan))
        if not trainer.sanity_checking and score >= (-math.inf if self.best_score is None else self.best_score):
            self.best_score = score
            trainer.save_checkpoint(self.dirpath / BEST, weights_only=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.best_score is None:
            trainer.save_checkpoint(self.dirpath / BEST, weights_only=True)
        steps = max(trainer.estimated_stepping_batches, 1)
        self.stopped = trainer.global_step / steps if trainer.should_stop else None
        if (due := int(self.count * trainer.global_step // steps)) > self.kept:
            self.kept = due
            trainer.save_checkpoint(self.dirpath / f"epoch-{trainer.current_epoch + 1:03}.ckpt", weights_only=True)
        # Last of all, as a run that resumes from it takes the others for written.
        trainer.save_checkpoint(self.dirpath / LAST, weights_only=False)

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score, "kept": self.kept, "stopped": self.stopped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score, self.kept = state_dict["best_score"], state_dict["kept"]
        self.stopped = state_dict.get("stopped")


def read_checkpoint(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=True)


def stopped_at(folder: Path) -> float | None:
    """From the file, since the callback itself may have run in another process."""
    return read_checkpoint(folder / LAST)["callbacks"][RunCheckpoints.__qualname__].get("stopped")
