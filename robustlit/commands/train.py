"""``robustlit train``."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, Logger
from torch import nn

from robustlit.callbacks import AtomicCheckpointIO, EvaluateCheckpoints, RunCheckpoints
from robustlit.callbacks.checkpoints import BEST, KEPT, LAST
from robustlit.commands.devices import checked_by_lightning, fabric_for, launched, placement, quieten_lightning
from robustlit.commands.finish import (
    build_report,
    finished_report,
    publish,
    refuse_idle_claims,
    refuse_untested,
)
from robustlit.commands.folder import run_folder
from robustlit.commands.identity import Run
from robustlit.commands.layout import BASELINE, CHECKPOINTS, HISTORY, LOGS
from robustlit.commands.signals import take_back_sigterm
from robustlit.config import Config
from robustlit.data import ImageSet, Preprocessing, TrainingSets, load_test_set, load_training_sets, pin_splits
from robustlit.data.datamodule import ImageDataModule
from robustlit.errors import InputError
from robustlit.evaluation.baselines import Unmeasured
from robustlit.evaluation.evaluator import Evaluator
from robustlit.evaluation.options import with_noise_of
from robustlit.evaluation.report import Report
from robustlit.evaluation.sets import EvaluationSets
from robustlit.files import Manifest
from robustlit.models import Card, LoadedModel, build_network, load_model
from robustlit.modules import RobustModule, build_module
from robustlit.reporting.tracking import Tracker
from robustlit.seeding import derive_seed
from robustlit.settings.methods import Standard
from robustlit.settings.optimizer import OptimizerSettings

_log = logging.getLogger(__name__)
_STATISTICS_SAMPLE = 2000


def train(config: Config, *, name: str, reuse: bool = False) -> Report:
    """Train, or go on training, and evaluate the checkpoint that did best on the validation images.

    With ``reuse``, a run that has finished returns the report that it wrote.
    """
    quieten_lightning()
    config = _pinned(config.with_threat_imported())
    sets = load_training_sets(config.data, seed=config.seed)
    module = _module(config, sets.train)
    final, curves = _evaluators(config, sets.train)
    refuse_idle_claims(final)
    final.check(module.network)
    data = ImageDataModule(sets, config.data, seed=config.seed, filling=module.filling)
    _trainer(config, len(sets.train), callbacks=[], loggers=[])  # refused before there is a folder
    # The processes meet before they have one, unless the Trainer is to start them for the fit alone.
    alone = {"devices": 1} if config.trainer.strategy.startswith(("ddp_spawn", "ddp_fork", "ddp_notebook")) else {}
    fabric = fabric_for(config.trainer.model_copy(update={"strategy": "auto", **alone}))

    run = Run.of_training(config, sets, module.network, final)
    with (
        launched(fabric) as processes,
        run_folder(config.out, run, name=name, overwrite=config.overwrite, processes=processes) as out,
    ):
        if reuse and (report := finished_report(out, config.claims)):
            return report
        settings, member = run.identity.config, _Member(Manifest(out))
        with Tracker(config.wandb, out, settings, job="train", resume=(out / CHECKPOINTS / LAST).is_file()) as tracker:
            if config.corruptions.baseline == "standard" and final.suite.corrupted:
                baseline = _train_baseline(config, sets, out / BASELINE, member)
                final.baseline = curves.baseline = Unmeasured("standard training", baseline.network)
            watcher = EvaluateCheckpoints(curves, pattern=KEPT, record=out / HISTORY)
            callbacks = [member, watcher] if config.checkpoints.count else [member]
            best = _fit(module, data, config, sets, out, callbacks=callbacks, logger=tracker.logger or None)
            findings = final(best.network, processes=processes, out=out)
            report = build_report(
                findings,
                best,
                config,
                stated=False,
                config=settings,
                history=watcher.history,
                engine=module.engine_name,
            )
            processes.from_leader(lambda: publish(report, out))
            tracker.log_report(report)
            for file in (LAST, BEST):
                tracker.log_checkpoint(out / CHECKPOINTS / file, best=file == BEST)
    refuse_untested(report, config.claims)
    return report


class _Member(Callback):
    """Keeps the Trainer part of the run: what it writes is on the run's list, and signals stay the command's."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.manifest.join()
        for logger in trainer.loggers:
            if isinstance(logger, CSVLogger) and trainer.is_global_zero:
                self.manifest.add(Path(logger.log_dir, name) for name in ("metrics.csv", "hparams.yaml"))

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        take_back_sigterm()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        take_back_sigterm()


def _pinned(config: Config) -> Config:
    """The config as its checkpoints state it, so that they mean the same from any folder and under any seed."""
    assert config.method
    data = pin_splits(config.data, seed=config.seed)
    if data.path:
        data = data.model_copy(update={"path": str(Path(data.path).expanduser().resolve())})
    claims = tuple(claim.pinned(data=data.title, threat=config.threat) for claim in config.claims)
    pinned = config.model_copy(update={"data": data, "claims": claims})
    return with_noise_of(Card(sigma=config.method.noise(config.threat)), pinned)


def _module(config: Config, train: ImageSet) -> RobustModule:
    assert config.method
    if config.method.needs_scenario and len(config.scenario) > 1:
        _log.info("%s defends the first scenario, %s", config.method.name, config.scenario[0].name)
    if config.model.classes or config.model.shape or config.model.resize:
        raise InputError(
            "model.classes, model.shape and model.resize describe a trained model; training takes data.size"
        )
    # Where and how the run was started is no part of the model.
    stated = config.model_dump(mode="json", exclude={"out", "overwrite", "wandb"})
    card = Card(scenarios=config.scenario, classes=train.classes, shape=train.shape, model=config.model, config=stated)
    return build_module(
        _network(config, train),
        config.method,
        threat=config.threat,
        game=config.scenario[0].resolve(train.classes) if config.method.needs_scenario and config.scenario else None,
        optimizer=config.optimizer,
        bounds=config.bounds,
        card=card,
        seed=config.seed,
    )


def _network(config: Config, train: ImageSet) -> nn.Module:
    pixels = max(min(_STATISTICS_SAMPLE, 2**25 // torch.Size(train.shape).numel()), 2)
    std, mean = torch.std_mean(train.sample(pixels, seed=config.seed).batch(slice(None)).images, dim=(0, 2, 3))
    torch.manual_seed(derive_seed(config.seed, "weights"))
    return build_network(config.model, shape=train.shape, classes=len(train.classes), mean=mean, std=std)


def _evaluators(config: Config, train: ImageSet) -> tuple[Evaluator, Evaluator]:
    """One for the selected checkpoint, and a cheap one for the curves."""
    clean = load_test_set(config.data, classes=train.classes, preprocessing=Preprocessing(train.shape))
    final = Evaluator(clean, config, source=config.data, reused=True)
    sample = config.checkpoints.sample or _affordable_sample(config, len(train), final.suite)
    return final, Evaluator(clean, config.for_curves(sample), source=config.data, cap=sample)


def _affordable_sample(config: Config, images: int, suite: EvaluationSets) -> int:
    """A sample on which all the checkpoints cost about a third of the training, counted in forward passes."""
    attacked, classified = (1500, 5) if config.sigma else (200, 1)
    per_image = sum(attacked if named.measured and not named.corruption else classified for named in suite.sets)
    affordable = _epochs(config, images, 1) * images // (per_image * (config.checkpoints.count + 1))
    return min(max(affordable, 30), 1000)


def _train_baseline(config: Config, sets: TrainingSets, out: Path, member: Callback) -> LoadedModel:
    """The same network, trained the standard way on the same images, unaugmented."""
    changes = {
        "method": Standard(),
        "optimizer": OptimizerSettings(),
        "data": config.data.model_copy(update={"augment": ()}),
        "trainer": config.trainer.model_copy(update={"max_epochs": None, "min_epochs": None, "min_steps": None}),
        "checkpoints": config.checkpoints.model_copy(update={"count": 0}),
        "claims": (),
    }
    plain = config.model_copy(update=changes)
    data = ImageDataModule(sets, plain.data, seed=plain.seed)
    return _fit(_module(plain, sets.train), data, plain, sets, out, callbacks=[member])


def _fit(
    module: RobustModule,
    data: ImageDataModule,
    config: Config,
    sets: TrainingSets,
    out: Path,
    *,
    callbacks: Sequence[Callback],
    logger: Logger | None = None,
) -> LoadedModel:
    folder = out / CHECKPOINTS
    saver = RunCheckpoints(folder, count=config.checkpoints.count)
    loggers = [CSVLogger(out, name=LOGS), *([logger] if logger else [])]
    last = folder / LAST if (folder / LAST).is_file() else None
    if not last:
        _refuse_starting_over(folder)
    # Under SLURM, Lightning resumes from any hpc_ckpt that it finds in its root, whichever run left it there.
    with TemporaryDirectory() as root:
        trainer = _trainer(config, len(sets.train), callbacks=[*callbacks, saver], loggers=loggers, root=root)
        if trainer.is_global_zero:
            _log.info("%s %s in %s", "Resuming" if last else "Training", module.method.name, out)
        trainer.fit(module, datamodule=data, ckpt_path=last, weights_only=True)
    return load_model(folder / BEST, config.model)


def _refuse_starting_over(folder: Path) -> None:
    """Only a kill in the first epoch leaves a best checkpoint and no last one. Otherwise that was deleted."""
    if (best := folder / BEST).is_file() and torch.load(best, map_location="cpu", weights_only=True)["epoch"]:
        raise InputError(
            f"{folder / LAST} is gone, and training from the start would write over {BEST}; "
            f"`robustlit evaluate {folder.parent}` measures that, or choose another out"
        )


def _trainer(
    config: Config, images: int, *, callbacks: list[Callback], loggers: list[Logger], root: str | None = None
) -> Trainer:
    options: dict[str, Any] = {"enable_progress_bar": sys.stdout.isatty(), "enable_checkpointing": bool(callbacks)}
    with checked_by_lightning():
        options |= config.trainer.model_dump(exclude_none=True) | placement(config.trainer)
        options["plugins"].append(AtomicCheckpointIO())
        trainer = Trainer(**options, callbacks=callbacks, logger=loggers, default_root_dir=root)
    if config.trainer.max_epochs is None and config.trainer.max_steps in (None, -1):
        trainer.fit_loop.max_epochs = _epochs(config, images, trainer.num_devices * trainer.num_nodes)
    return trainer


def _epochs(config: Config, images: int, processes: int) -> int:
    assert config.method
    batch_size = config.data.batch_size * processes
    if (steps := config.trainer.max_steps or -1) > 0:
        return steps * batch_size // images + 1
    return config.trainer.max_epochs or config.method.default_epochs(images, batch_size)
