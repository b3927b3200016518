"""``robustlit evaluate``."""

from pathlib import Path
from typing import Any

from robustlit.callbacks.checkpoints import BEST
from robustlit.commands.devices import fabric_for, launched, quieten_lightning
from robustlit.commands.finish import (
    build_report,
    finished_report,
    publish,
    refuse_idle_claims,
    refuse_untested,
)
from robustlit.commands.folder import run_folder
from robustlit.commands.identity import Run, changed_setting
from robustlit.commands.layout import CHECKPOINTS
from robustlit.config import Config, Request
from robustlit.data import load_test_set
from robustlit.errors import InputError
from robustlit.evaluation.evaluator import Evaluator
from robustlit.evaluation.given import preprocessing_of
from robustlit.evaluation.options import (
    fit_to_network,
    inherited_data,
    refuse_training_baseline,
    with_noise_of,
    with_record_of,
)
from robustlit.evaluation.processes import Processes
from robustlit.evaluation.report import Report, Snapshot
from robustlit.models import Card, LoadedModel, load_model, read_card
from robustlit.reporting.tracking import Tracker
from robustlit.threat import inherited


def evaluate(model: str, request: Request, *, reuse: bool = False) -> Report:
    """Evaluate a model, or all the checkpoints of a run, whose selected one the report is about.

    With ``reuse``, a run that has finished returns the report that it wrote.
    """
    quieten_lightning()
    source, *others = _checkpoints(model)
    card = read_card(source)
    config = with_noise_of(card, request.config(_inherited(card, request)).with_threat_imported())
    config = config.model_copy(update={"data": with_record_of(card, config.data, request.tree.get("data", {}))})
    if not (config.data.name or config.data.path):
        raise InputError(f"{model} does not say which images it is for; add data.name or data.path")
    refuse_training_baseline(config)
    fabric = fabric_for(config.trainer)

    loaded, evaluator = _prepare(source, config, reused=bool(others))
    refuse_idle_claims(evaluator)
    evaluator.check(loaded.network, None if fabric.strategy.launcher else fabric.device)
    run = Run.of_evaluation(config, loaded, evaluator, others=others)
    settings, name = run.identity.config, f"evaluate-{Path(model).stem}"
    with (
        launched(fabric) as processes,
        run_folder(config.out, run, name=name, overwrite=config.overwrite, processes=processes) as out,
    ):
        if reuse and (report := finished_report(out, config.claims)):
            return report
        with Tracker(config.wandb, out, settings, job="evaluate") as tracker:
            history = _history(others, loaded, config, evaluator, processes, out)
            findings = evaluator(loaded.network, processes=processes, out=out)
            if history:
                history.append(Snapshot(checkpoint=Path(source).name, step=loaded.step or 0, metrics=findings.metrics))
            report = build_report(findings, loaded, config, stated=True, config=settings, history=history)
            processes.from_leader(lambda: publish(report, out))
            for snapshot in report.history:
                tracker.log_snapshot(snapshot)
            tracker.log_report(report)
    refuse_untested(report, config.claims)
    return report


def _checkpoints(model: str) -> list[str]:
    """The model itself, or a run's selected checkpoint followed by its others."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        return [model]
    folder = folder / CHECKPOINTS if (folder / CHECKPOINTS).is_dir() else folder
    files = sorted(folder.glob("*.ckpt"), key=lambda file: (file.name != BEST, file.name))
    if not files:
        raise InputError(f"{model} holds no .ckpt file")
    if files[0].name != BEST and len(files) > 1:
        raise InputError(f"{model} has no {BEST} to say which checkpoint was selected; name one of its files")
    return list(map(str, files))


def _inherited(card: Card, request: Request) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "threat": inherited(card.threat, request.tree.get("threat", {})),
        "data": inherited_data(card, request.tree.get("data", {})),
    }
    return defaults | ({"scenario": card.scenarios} if request.tree.get("threat", card.threat) else {})


def _prepare(source: str, config: Config, *, reused: bool) -> tuple[LoadedModel, Evaluator]:
    images = load_test_set(config.data)
    loaded = load_model(source, config.model, shape=images.shape, classes=len(images.classes))
    fit = preprocessing_of(loaded)
    if fit.shape:
        images = load_test_set(config.data, preprocessing=fit)
    by_position = config.data.match == "position"
    clean = fit_to_network(
        images, loaded.network, classes=loaded.card.classes, preprocessing=fit, by_position=by_position
    )
    return loaded, Evaluator(clean, config, source=config.data, preprocessing=fit, reused=reused)


def _history(
    sources: list[str], selected: LoadedModel, config: Config, evaluator: Evaluator, processes: Processes, out: Path
) -> list[Snapshot]:
    history: dict[int, Snapshot] = {}
    clean = evaluator.suite.clean.images
    for source in sources:
        loaded = load_model(source, config.model, shape=clean.shape, classes=len(clean.classes))
        if not _of_one_run(loaded.card, selected.card):
            raise InputError(f"{source} is from another run than {selected.source}; evaluate them one by one")
        if (step := loaded.step or 0) != selected.step and step not in history:
            metrics = evaluator(loaded.network, processes=processes, out=out, brief=True).metrics
            history[step] = Snapshot(checkpoint=Path(source).name, step=step, metrics=metrics)
    return list(history.values())


def _of_one_run(card: Card, other: Card) -> bool:
    """A run may have been resumed on a copy of its files, or by a later release."""
    facts = [one.model_dump(exclude={"config": True, "model": {"factory", "name"}}) for one in (card, other)]
    return facts[0] == facts[1] and not changed_setting(card.config, other.config)
