"""From one set's per-image results to its figures."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from robustlit.evaluation.plan import UNTARGETED, Plan
from robustlit.evaluation.report import ConfusedPair, CurvePoint, Figure, GroupDetails, PairRisk, SetDetails
from robustlit.evaluation.results import Predictions, SetResults, Verdicts
from robustlit.evaluation.sets import NamedSet
from robustlit.metrics import Aurra, Estimate, GroupRobustness, RmsCalibrationError, confusion_cells, proportion
from robustlit.scenario import Game

Flags = NDArray[np.bool_]
MOST_CONFUSED_PAIRS = 10
FEWEST_FOR_CALIBRATION = 100


def figure(estimate: Estimate) -> Figure:
    return Figure(**estimate._asdict())


def share(flags: Flags) -> Figure:
    return figure(proportion(int(flags.sum()), len(flags)))


def outcomes(results: SetResults, plan: Plan) -> dict[str, Flags]:
    """Under each key that is a share of images, which images count."""
    answers, measures = results.predictions, results.verdicts
    flags = {"accuracy": answers.correct}
    if plan.sigma or (answers.prediction < 0).any():
        flags["abstained"] = answers.prediction < 0
    if measures is None:
        return flags
    if len(measures) < len(answers):
        flags["sample_accuracy"] = measures.correct
    ends, tables = {}, {}
    if plan.certified_threat:
        ends["certified"], tables["confusion"] = measures.correct & measures.certified, measures.correct
    if plan.attacked_threat:
        ends["attacked"] = measures.survived
    if plan.certified_threat and plan.attacked_threat:
        tables["confusion_attacked"] = measures.survived
    for end, held in ends.items():
        flags[f"{end}_accuracy"] = held
        if plan.games:
            flags[f"group/{UNTARGETED}/{end}"] = held
    for table, correct in tables.items():
        cells = confusion_cells(torch.from_numpy(correct), torch.from_numpy(measures.certified))
        flags |= {f"{table}/{cell}": members.numpy() for cell, members in cells.items()}
    for game in plan.named_games:
        flags[f"group/{game.name}/target_accuracy"] = answers.correct[game.targets.numpy()[answers.label]]
    return {key: members for key, members in flags.items() if len(members)}


def set_figures(named: NamedSet, results: SetResults, clean: SetResults, plan: Plan) -> dict[str, Figure]:
    figures = {key: share(flags) for key, flags in outcomes(results, plan).items()}
    if results.verdicts is not None:
        for game in plan.among(named.images.competing).games:
            if game.name != UNTARGETED:
                figures |= _game_figures(game, results.verdicts, plan)
    if named.kind != "corruption":
        figures |= _calibration(results.predictions)
    if named.kind != "clean":
        figures |= _changes(named, results, clean, plan)
    return figures


def counterpart(named: NamedSet, own: Predictions, clean: Predictions) -> NDArray[np.bool_]:
    """The clean rows to compare with: for a generated set, the very same images."""
    return np.isin(clean.index, own.index) if named.maker else np.ones(len(clean), dtype=bool)


def _changes(named: NamedSet, results: SetResults, clean: SetResults, plan: Plan) -> dict[str, Figure]:
    answers, measures = results.predictions, results.verdicts
    before = clean.predictions.correct[counterpart(named, answers, clean.predictions)]
    figures = {"drop": Figure(value=before.mean() - answers.correct.mean(), n=len(answers))}
    if plan.certified_threat and measures is not None and clean.verdicts is not None:
        same = clean.verdicts[counterpart(named, measures, clean.verdicts)]
        growth = (measures.certified & ~measures.correct).mean() - (same.certified & ~same.correct).mean()
        figures["incorrect_certified_growth"] = Figure(value=growth, n=len(measures))
    return figures


def _game_figures(game: Game, measures: Verdicts, plan: Plan) -> dict[str, Figure]:
    settings, figures = plan.settings, {}
    for end, reachable in _reachable(measures, plan).items():
        metric = GroupRobustness(game, trials=settings.evaluation.trials, seed=settings.seed, sync_on_compute=False)
        metric.update(*map(torch.from_numpy, (reachable, measures.label, measures.index)))
        if (estimate := metric.estimate()).n:
            figures[f"group/{game.name}/{end}"] = figure(estimate)
    return figures


def _reachable(measures: Verdicts, plan: Plan) -> dict[str, Flags]:
    certified = {"certified": ~measures.ruled_out} if plan.certified_threat else {}
    return certified | ({"attacked": measures.reached} if plan.attacked_threat else {})


def _calibration(answers: Predictions) -> dict[str, Figure]:
    if len(answers) < FEWEST_FOR_CALIBRATION or np.isnan(answers.confidence).any():
        return {}
    figures = {}
    for key, kind in (("calibration_error", RmsCalibrationError), ("aurra", Aurra)):
        metric = kind(sync_on_compute=False)
        metric.update(torch.from_numpy(answers.confidence), torch.from_numpy(answers.correct))
        figures[key] = Figure(value=float(metric.compute()), n=len(answers))
    return figures


def set_details(named: NamedSet, results: SetResults, plan: Plan) -> SetDetails:
    answers, measures, images = results.predictions, results.verdicts, named.images
    labels = np.unique(answers.label)
    details = SetDetails(
        kind=named.kind,
        origin={key: value for key, value in images.origin.items() if key not in ("held_out", "generated")},
        generated=bool(named.maker or images.origin.get("generated")),
        fingerprint=named.fingerprint,
        digest=named.digest,
        size=named.size,
        class_accuracy={images.classes[label]: share(answers.correct[answers.label == label]) for label in labels},
        confused_pairs=confused_pairs(answers, measures, images.classes, plan),
    )
    if measures is None:
        return details
    return details.model_copy(update=measured_details(measures, images.classes, plan))


def measured_details(measures: Verdicts, classes: Sequence[str], plan: Plan) -> dict[str, object]:
    """The fields of ``SetDetails`` that come from proofs and attacks."""
    threat, radii = plan.certified_threat, plan.settings.certify.radii
    curve = []
    for radius in sorted({*radii, threat.eps}) if threat and radii else ():
        # A radius of 0 is recorded for no proof too, where the prediction alone is what holds.
        proved = measures.certified if threat and radius == threat.eps else measures.radius >= radius
        curve.append(CurvePoint(radius=radius, certified_accuracy=share(measures.correct & proved)))
    return {
        "proved_by": dict(Counter(measures.proved_by[measures.certified].tolist())),
        "broken_by": dict(Counter(measures.broken_by[measures.correct & ~measures.survived].tolist())),
        "curve": curve,
        "groups": {game.name: _group_details(game, measures, classes, plan) for game in plan.named_games},
    }


def confused_pairs(
    answers: Predictions, measures: Verdicts | None, classes: Sequence[str], plan: Plan
) -> list[ConfusedPair]:
    def pairs(found: Predictions, rows: Flags) -> Counter[tuple[int, int]]:
        return Counter(zip(found.label[rows].tolist(), found.prediction[rows].tolist(), strict=True))

    mistakes = pairs(answers, ~answers.correct & (answers.prediction >= 0))
    whole = plan.certified_threat and measures is not None and len(measures) == len(answers)
    certified = pairs(measures, measures.certified) if whole and measures is not None else None
    return [
        ConfusedPair(
            label=classes[label],
            prediction=classes[prediction],
            count=count,
            certified=None if certified is None else certified[label, prediction],
        )
        for (label, prediction), count in mistakes.most_common(MOST_CONFUSED_PAIRS)
    ]


def _group_details(game: Game, measures: Verdicts, classes: Sequence[str], plan: Plan) -> GroupDetails:
    ends, risks = _reachable(measures, plan), []
    for source in np.intersect1d(game.sources.nonzero(), measures.label):
        rows = measures.label == source
        counts = {end: pairs[rows].sum(axis=0).tolist() for end, pairs in ends.items()}
        for target in np.flatnonzero(game.pairs[source]).tolist():
            found = {end: column[target] for end, column in counts.items()}
            pair = {"source": classes[source], "target": classes[target], "n": int(rows.sum())}
            risks.append(PairRisk(**pair, reached=found.get("attacked"), open=found.get("certified")))
    trials = plan.settings.evaluation.trials if game.need else int(game.sources.numpy()[measures.label].sum())
    return GroupDetails(
        need=game.need,
        reuse=game.reuse,
        must_include=[classes[target] for target in game.must_include],
        trials=trials,
        risks=risks,
    )
