"""``robustlit train``."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from robustlit.callbacks import EvaluateCheckpoints
from robustlit.callbacks.checkpoints import BEST, KEPT, LAST, stopped_at
from robustlit.commands.devices import fabric_for, launched, quieten_lightning
from robustlit.commands.finish import (
    build_report,
    finished_report,
    publish,
    refuse_idle_claims,
    refuse_untested,
)
from robustlit.commands.fitting import check_sendable, checked_callbacks, epochs_of, fit, run_loggers
from robustlit.commands.folder import run_folder
from robustlit.commands.identity import Run
from robustlit.commands.layout import BASELINE, CHECKPOINTS, HISTORY
from robustlit.config import Config
from robustlit.data import ImageSet, Preprocessing, load_test_set, pin_splits
from robustlit.data.datamodule import ImageDataModule
from robustlit.errors import InputError
from robustlit.evaluation.baselines import Unmeasured
from robustlit.evaluation.evaluator import Evaluator
from robustlit.evaluation.options import with_noise_of
from robustlit.evaluation.report import Report
from robustlit.files import Manifest
from robustlit.models import Card, LoadedModel, build_network
from robustlit.models.normalising import refuse_normalising_twice
from robustlit.modules import RobustModule, build_module
from robustlit.modules.registry import checked_method
from robustlit.reporting.tracking import Tracker
from robustlit.seeding import derive_seed
from robustlit.settings.methods import Method, OwnMethod, RampedMethod, Standard
from robustlit.settings.optimizer import OptimizerSettings

_log = logging.getLogger(__name__)
_STATISTICS_SAMPLE = 2000


def train(config: Config, *, name: str, reuse: bool = False) -> Report:
    """Train, or go on training, and evaluate the checkpoint that did best on the validation images.

    With ``reuse``, a run that has finished returns the report that it wrote.
    """
    quieten_lightning()
    callbacks = checked_callbacks(config)
    config = _pinned(config.with_threat_imported())
    data = ImageDataModule(config.data, seed=config.seed)
    module = _module(config, data.sets.train)
    final, curves = _evaluators(config, module.method, data.sets.train)
    refuse_idle_claims(final)
    final.check(module.network)
    check_sendable(config.trainer, module, data, callbacks, curves if config.checkpoints.count else None)
    # The processes meet before they have one, unless the Trainer is to start them for the fit alone.
    alone = {"devices": 1} if config.trainer.strategy.startswith(("ddp_spawn", "ddp_fork", "ddp_notebook")) else {}
    fabric = fabric_for(config.trainer.model_copy(update={"strategy": "auto", **alone}))

    run = Run.of_training(config, data.sets, module.network, final)
    with (
        launched(fabric) as processes,
        run_folder(config.out, run, name=name, overwrite=config.overwrite, processes=processes) as out,
    ):
        if reuse and (report := finished_report(out, config.claims)):
            return report
        settings = run.identity.config
        with Tracker(config.wandb, out, settings, job="train", resume=(out / CHECKPOINTS / LAST).is_file()) as tracker:
            if config.corruptions.baseline == "standard" and final.suite.corrupted:
                baseline = _train_baseline(config, data, out)
                final.baseline = curves.baseline = Unmeasured("standard training", baseline.network)
            loggers = run_loggers(out, tracker.logger or None)
            watcher = EvaluateCheckpoints(curves, pattern=KEPT, record=out / HISTORY, loggers=loggers)
            callbacks = [watcher, *callbacks] if config.checkpoints.count else callbacks
            best = fit(module, data, config, out, manifest=Manifest(out), loggers=loggers, callbacks=callbacks)
            best = replace(best, notes=(*best.notes, *_notes_on_stopping(module.method, out)))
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


def _pinned(config: Config) -> Config:
    """The config as its checkpoints state it, so that they mean the same from any folder and under any seed."""
    assert config.method
    stated, method = config.method, checked_method(config.method)
    method.check(config.threat)
    if isinstance(stated, OwnMethod):  # with its defaults, as for a built-in one
        stated = OwnMethod(name=stated.name, **method.model_dump(mode="json", exclude={"name"}))
    data = pin_splits(config.data, seed=config.seed)
    if data.path:
        data = data.model_copy(update={"path": str(Path(data.path).expanduser().resolve())})
    claims = tuple(claim.pinned(data=data.title, threat=config.threat) for claim in config.claims)
    pinned = config.model_copy(update={"data": data, "claims": claims, "method": stated})
    return with_noise_of(Card(sigma=method.noise(config.threat)), pinned)


def _module(config: Config, train: ImageSet) -> RobustModule:
    assert config.method
    defended = config.scenario if checked_method(config.method).needs_scenario else ()
    if len(defended) > 1:
        _log.info("%s defends the first scenario, %s", config.method.name, defended[0].name)
    if config.model.classes or config.model.shape or config.model.resize:
        raise InputError(
            "model.classes, model.shape and model.resize describe a trained model; training takes data.size"
        )
    # Where and how the run was started is no part of the model.
    stated = config.model_dump(
        mode="json", exclude={"out": True, "overwrite": True, "wandb": True, "trainer": {"logger"}}
    )
    card = Card(scenarios=config.scenario, classes=train.classes, shape=train.shape, model=config.model, config=stated)
    return build_module(
        _network(config, train),
        config.method,
        threat=config.threat,
        game=defended[0].resolve(train.classes) if defended else None,
        optimizer=config.optimizer,
        bounds=config.bounds,
        card=card,
        seed=config.seed,
    )


def _network(config: Config, train: ImageSet) -> torch.nn.Module:
    pixels = max(min(_STATISTICS_SAMPLE, 2**25 // torch.Size(train.shape).numel()), 2)
    std, mean = torch.std_mean(train.sample(pixels, seed=config.seed).batch(slice(None)).images, dim=(0, 2, 3))
    torch.manual_seed(derive_seed(config.seed, "weights"))
    network = build_network(config.model, shape=train.shape, classes=len(train.classes), mean=mean, std=std)
    if config.model.normalisation:
        refuse_normalising_twice(network, train.shape)
    return network


def _evaluators(config: Config, method: Method, train: ImageSet) -> tuple[Evaluator, Evaluator]:
    """One for the selected checkpoint, and one for the curves that costs about a third of the training's passes."""
    clean = load_test_set(config.data, classes=train.classes, preprocessing=Preprocessing(train.shape))
    final = Evaluator(clean, config, source=config.data, reused=True)
    attacked, classified = (1500, 5) if config.sigma else (200, 1)
    per_image = sum(attacked if named.measured and not named.corruption else classified for named in final.suite.sets)
    affordable = epochs_of(config, method, len(train)) * len(train) // (per_image * (config.checkpoints.count + 1))
    sample = config.checkpoints.sample or min(max(affordable, 30), 1000)
    return final, Evaluator(clean, config.for_curves(sample), source=config.data, cap=sample)


def _train_baseline(config: Config, data: ImageDataModule, out: Path) -> LoadedModel:
    """The same network, trained the standard way on the same images, unaugmented."""
    unset = dict.fromkeys(("max_epochs", "min_epochs", "min_steps", "logger")) | {"callbacks": ()}
    changes = {
        "method": Standard(),
        "optimizer": OptimizerSettings(),
        "data": config.data.model_copy(update={"augment": ()}),
        "trainer": config.trainer.model_copy(update=unset),
        "checkpoints": config.checkpoints.model_copy(update={"count": 0}),
        "claims": (),
    }
    plain, home = config.model_copy(update=changes), out / BASELINE
    data = ImageDataModule(plain.data, seed=plain.seed, sets=data.sets)
    return fit(_module(plain, data.sets.train), data, plain, home, manifest=Manifest(out), loggers=run_loggers(home))


def _notes_on_stopping(method: Method, out: Path) -> list[str]:
    if (done := stopped_at(out / CHECKPOINTS)) is None or done >= 1:
        return []
    short = isinstance(method, RampedMethod) and done < method.warmup + method.ramp
    return [f"Training was stopped after {done:.0%} of its steps{', before the radius was full' if short else ''}."]
