"""The processes and devices that ``trainer.*`` asks for."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning

from robustlit.errors import InputError
from robustlit.settings.trainer import TrainerSettings


def placement(trainer: TrainerSettings) -> dict[str, Any]:
    """Arguments for a Trainer or a Fabric. Left unsaid, they follow torchrun or SLURM, and else mean one device."""
    total, nodes = 1, 1
    if "TORCHELASTIC_RUN_ID" in os.environ:
        total = int(os.environ["WORLD_SIZE"])
        nodes = total // int(os.environ["LOCAL_WORLD_SIZE"])
    elif "SLURM_STEP_NUM_TASKS" in os.environ:
        total, nodes = int(os.environ["SLURM_STEP_NUM_TASKS"]), int(os.environ["SLURM_STEP_NUM_NODES"])
    return {
        "accelerator": trainer.accelerator,
        "strategy": trainer.strategy,
        "devices": trainer.devices or total // nodes,
        "num_nodes": trainer.num_nodes or nodes,
    }


@contextmanager
def checked_by_lightning() -> Iterator[None]:
    """Lightning alone knows which devices and strategies this machine has."""
    try:
        yield
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"trainer: {error}") from error


def quieten_lightning() -> None:
    """Its tips and notices are about choices that the commands make on purpose."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
    warnings.filterwarnings("ignore", message="Total length of `list` across ranks is zero")  # data.validation=0
    if not (ours := logging.getLogger("robustlit")).handlers:
        ours.addHandler(logging.StreamHandler())
        ours.setLevel(logging.INFO)
