"""From one set's per-image results to its figures."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustlit.evaluation.plan import UNTARGETED, Plan
from robustlit.evaluation.results import Predictions, SetResults, Verdicts
from robustlit.evaluation.sets import NamedSet
from robustlit.measures import Estimate
from robustlit.metrics import Aurra, CertifiedConfusion, GroupRobustness, RmsCalibrationError, proportion
from robustlit.scenario import Game

Flags = NDArray[np.bool_]
FEWEST_FOR_CALIBRATION = 100


def share(flags: Flags) -> Estimate:
    return proportion(int(flags.sum()), len(flags))


def in_sample(named: NamedSet, results: SetResults) -> SetResults:
    """Without the stand-ins, which play a scenario's rare sources from outside the sample."""
    if not named.stand_ins:
        return results
    answers, verdicts, kept = results.predictions, results.verdicts, named.sample.indices.numpy()
    return SetResults(answers[np.isin(answers.index, kept)], verdicts and verdicts[np.isin(verdicts.index, kept)])


def players(game: Game, named: NamedSet, verdicts: Verdicts, plan: Plan) -> Verdicts:
    """The images that play a game, of which stand-ins are some only where they bias nothing.

    A team draws one image of each source, however rare. A lone attacker's figure weighs sources by their shares,
    so it takes stand-ins only where the sample holds no source at all.
    """
    if not named.stand_ins:
        return verdicts
    sample = named.sample
    if game.name in (own.name for own in plan.named_games) and (game.need or not game.sources[sample.labels].any()):
        return verdicts
    return verdicts[np.isin(verdicts.index, sample.indices.numpy())]


def outcomes(results: SetResults, plan: Plan) -> dict[str, Flags]:
    """Under each key that is a plain share of images, which images count."""
    answers, verdicts = results.predictions, results.verdicts
    flags = {"accuracy": answers.correct}
    if plan.sigma or (answers.prediction < 0).any():
        flags["abstained"] = answers.prediction < 0
    if verdicts is None:
        return flags
    if len(verdicts) < len(answers):
        flags["sample_accuracy"] = verdicts.correct
    ends = {"certified": verdicts.correct & verdicts.certified} if plan.certified_threat else {}
    ends |= {"attacked": verdicts.survived} if plan.attacked_threat else {}
    for end, held in ends.items():
        flags[f"{end}_accuracy"] = held
        if plan.games:
            flags[f"group/{UNTARGETED}/{end}"] = held
    if plan.is_one_bracket:
        flags |= {"broken": verdicts.broken, "open": plan.unsettled(verdicts)}
    for game in plan.named_games:
        flags[f"group/{game.name}/target_accuracy"] = answers.correct[game.targets.numpy()[answers.label]]
    return {key: members for key, members in flags.items() if len(members)}


def confusions(verdicts: Verdicts | None, plan: Plan) -> dict[str, tuple[Tensor, Tensor]]:
    """For each table of four cells, which images are correct and which are certified."""
    if not (verdicts and plan.certified_threat):
        return {}
    tables = {
        "confusion": verdicts.correct,
        **({"confusion_attacked": verdicts.survived} if plan.attacked_threat else {}),
    }
    return {table: (torch.from_numpy(right), torch.from_numpy(verdicts.certified)) for table, right in tables.items()}


def reachable(verdicts: Verdicts, plan: Plan) -> dict[str, Flags]:
    """For each end of a game's bracket, the (N, K) classes that the attacker has."""
    certified = {"certified": ~verdicts.ruled_out} if plan.certified_threat else {}
    return certified | ({"attacked": verdicts.reached} if plan.attacked_threat else {})


def counterpart(named: NamedSet, own: Predictions, clean: Predictions) -> Flags:
    """The clean rows to compare with: for a generated set, the very same images."""
    return np.isin(clean.index, own.index) if named.maker else np.ones(len(clean), dtype=bool)


def set_figures(named: NamedSet, whole: SetResults, clean: SetResults, plan: Plan) -> dict[str, Estimate]:
    """``whole`` holds the set's stand-ins, and ``clean`` holds none."""
    results = in_sample(named, whole)
    figures = {key: share(flags) for key, flags in outcomes(results, plan).items()}
    for table, columns in confusions(results.verdicts, plan).items():
        confusion = CertifiedConfusion(sync_on_compute=False)
        confusion.update(*columns)
        figures |= {f"{table}/{cell}": estimate for cell, estimate in confusion.estimates().items()}
    for game in plan.among(named.images.competing).games:
        if whole.verdicts is not None and game.name != UNTARGETED:
            figures |= _game_figures(game, players(game, named, whole.verdicts, plan), plan)
    if named.kind != "corruption":
        figures |= _calibration(results.predictions)
    if named.kind != "clean":
        figures |= _changes(named, results, clean, plan)
    return figures


def _changes(named: NamedSet, results: SetResults, clean: SetResults, plan: Plan) -> dict[str, Estimate]:
    answers, verdicts = results.predictions, results.verdicts
    before = clean.predictions.correct[counterpart(named, answers, clean.predictions)]
    figures = {"drop": Estimate(before.mean() - answers.correct.mean(), len(answers))}
    if plan.certified_threat and verdicts is not None and clean.verdicts is not None:
        same = clean.verdicts[counterpart(named, verdicts, clean.verdicts)]
        growth = (verdicts.certified & ~verdicts.correct).mean() - (same.certified & ~same.correct).mean()
        figures["incorrect_certified_growth"] = Estimate(growth, len(verdicts))
    return figures


def _game_figures(game: Game, verdicts: Verdicts, plan: Plan) -> dict[str, Estimate]:
    settings, figures = plan.settings, {}
    for end, classes in reachable(verdicts, plan).items():
        metric = GroupRobustness(game, trials=settings.evaluation.trials, seed=settings.seed, sync_on_compute=False)
        metric.update(*map(torch.from_numpy, (classes, verdicts.label, verdicts.index)))
        if (estimate := metric.estimate()).n:
            figures[f"group/{game.name}/{end}"] = estimate
    return figures


def _calibration(answers: Predictions) -> dict[str, Estimate]:
    if len(answers) < FEWEST_FOR_CALIBRATION or np.isnan(answers.confidence).any():
        return {}
    figures = {}
    for key, kind in (("calibration_error", RmsCalibrationError), ("aurra", Aurra)):
        metric = kind(sync_on_compute=False)
        metric.update(torch.from_numpy(answers.confidence), torch.from_numpy(answers.correct))
        figures[key] = Estimate(float(metric.compute()), len(answers))
    return figures
