"""How Lightning runs the work, and which checkpoints a run keeps."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from robustlit.plugins import Named
from robustlit.schema import Schema, Share

Batches = NonNegativeInt | Share
Precision = Literal["32-true", "bf16-mixed", "16-mixed", "32", "bf16", "16", 32, 16]


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str | dict) else given


class TrainerSettings(Schema):
    """Arguments of Lightning's ``Trainer``. Those that are left out keep Lightning's defaults."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    """Also used by evaluation, as are the next three."""
    devices: PositiveInt | Literal["auto", -1] | list[NonNegativeInt] | None = None
    """Devices on each node: one by default, or as many as torchrun or SLURM started."""
    num_nodes: PositiveInt | None = None
    """One by default, or as many as torchrun or SLURM started."""
    strategy: str = "auto"
    """`ddp` is chosen for more than one device."""
    max_epochs: PositiveInt | None = None
    """By default the method chooses, from the size of the training set."""
    max_steps: PositiveInt | Literal[-1] | None = None
    """Ends the run, and sets the length of its schedules, in optimiser steps."""
    min_epochs: PositiveInt | None = None
    min_steps: PositiveInt | None = None
    max_time: Annotated[str, Field(pattern=r"^\d+:\d+:\d+:\d+$")] | None = None
    """`DD:HH:MM:SS`."""
    precision: Precision | None = None
    """Of training only: certificates and attacks never run under autocast."""
    accumulate_grad_batches: PositiveInt | None = None
    gradient_clip_val: PositiveFloat | None = None
    gradient_clip_algorithm: Literal["norm", "value"] | None = None
    check_val_every_n_epoch: PositiveInt | None = None
    val_check_interval: Batches | None = None
    limit_train_batches: Batches | None = None
    limit_val_batches: Batches | None = None
    num_sanity_val_steps: NonNegativeInt = 0
    log_every_n_steps: PositiveInt | None = None
    fast_dev_run: bool | PositiveInt | None = None
    sync_batchnorm: bool | None = None
    deterministic: bool | Literal["warn"] | None = None
    benchmark: bool | None = None
    detect_anomaly: bool | None = None
    profiler: Literal["simple", "advanced", "pytorch"] | None = None
    enable_progress_bar: bool | None = None
    """By default, only on a terminal."""
    enable_model_summary: bool = False
    callbacks: Annotated[tuple[Named, ...], BeforeValidator(_listed)] = ()
    """Your own or Lightning's, each as `file.py:Name`, `module:Name` or a group of that `name` and its arguments."""
    logger: Named | None = None
    """A further logger, given likewise. It gets the training and validation figures, and none of the test images."""


class CheckpointSettings(Schema):
    count: NonNegativeInt = 4
    """Evenly spaced checkpoints to keep and evaluate, beside `best.ckpt` and `last.ckpt`."""
    sample: PositiveInt | None = None
    """Test images on which each is evaluated. By default, few enough that training stays the larger cost."""
