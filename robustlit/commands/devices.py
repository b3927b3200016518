"""The processes and devices that ``trainer.*`` asks for."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning

from robustlit.commands.signals import ending_abruptly
from robustlit.errors import InputError
from robustlit.evaluation.processes import Processes
from robustlit.settings.trainer import TrainerSettings


def placement(trainer: TrainerSettings) -> dict[str, Any]:
    """Arguments for a Trainer or a Fabric. Left unsaid, they follow torchrun or srun, and else mean one device."""
    total, nodes = 1, 1
    plugins: list[Any] = []
    if "TORCHELASTIC_RUN_ID" in os.environ:
        total = int(os.environ["WORLD_SIZE"])
        nodes = total // int(os.environ["LOCAL_WORLD_SIZE"])
    elif "SLURM_NTASKS" in os.environ:
        total, nodes = (int(os.environ.get(f"SLURM_STEP_NUM_{what}", 1)) for what in ("TASKS", "NODES"))
        # In any SLURM job Lightning takes the processes for started, though only srun starts them.
        started = total > 1 or ("SLURM_STEP_NUM_TASKS" in os.environ and trainer.devices in (None, 1))
        plugins = [SLURMEnvironment() if started else LightningEnvironment()]
        if (trainer.num_nodes or nodes) != nodes and "NODE_RANK" not in os.environ:
            raise InputError(f"trainer.num_nodes={trainer.num_nodes} needs srun to start the command on each node")
    return {
        "accelerator": trainer.accelerator,
        "strategy": trainer.strategy,
        "devices": trainer.devices or total // nodes,
        "num_nodes": trainer.num_nodes or nodes,
        "plugins": plugins,
    }


def fabric_for(trainer: TrainerSettings) -> Fabric:
    with checked_by_lightning():
        return Fabric(**placement(trainer))


@contextmanager
def launched(fabric: Fabric) -> Iterator[Processes]:
    """Start the other processes, unless a launcher has, and meet them."""
    devices = len(getattr(fabric.strategy, "parallel_devices", None) or [fabric.device])
    asked = devices * getattr(fabric.strategy, "num_nodes", 1)
    with ending_abruptly(getattr(fabric.strategy.launcher, "procs", ())) if asked > 1 else nullcontext():
        with checked_by_lightning():
            fabric.launch()
        job = Processes.of_running_job(fabric.device)
        if job.size != asked:
            raise InputError(f"trainer.devices and num_nodes ask for {asked} processes, but {job.size} were started")
        yield job
        if job.size > 1:  # a group that outlives the interpreter can abort it
            torch.distributed.destroy_process_group()


@contextmanager
def checked_by_lightning() -> Iterator[None]:
    """Lightning alone knows which devices and strategies this machine has."""
    try:
        yield
    except InputError:
        raise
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
