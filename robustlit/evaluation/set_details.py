"""What a report says of each set beside its figures: origin, curve, weak classes and risky pairs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from robustlit.evaluation.figures import Flags, in_sample, players, reachable, share
from robustlit.evaluation.plan import Plan
from robustlit.evaluation.report import ConfusedPair, CurvePoint, GroupDetails, PairRisk, SetDetails
from robustlit.evaluation.results import Predictions, SetResults, Verdicts
from robustlit.evaluation.sets import EvaluationSets, NamedSet, short_hash
from robustlit.scenario import Game

MOST_CONFUSED_PAIRS = 10


def set_details(named: NamedSet, whole: SetResults, plan: Plan) -> SetDetails:
    """``whole`` holds the set's stand-ins, which always count for the risks of each pair."""
    results, images = in_sample(named, whole), named.images
    answers = results.predictions
    return SetDetails(
        kind=named.kind,
        origin={key: value for key, value in images.origin.items() if key not in ("held_out", "generated")},
        generated=bool(named.maker or images.origin.get("generated")),
        fingerprint=named.fingerprint,
        digest=named.digest,
        size=named.size,
        curve=_curve(results.verdicts, plan),
        class_accuracy={
            images.classes[label]: share(answers.correct[answers.label == label]) for label in np.unique(answers.label)
        },
        **_tallies(named, results, whole.verdicts, plan),
    )


def pooled_details(suite: EvaluationSets, results: Sequence[SetResults], plan: Plan) -> SetDetails:
    """Sums over corrupted sets. There is no curve, since its intervals would count each image once for every set."""
    first, measured = suite.corrupted[0], [found.verdicts for found in results if found.verdicts is not None]
    verdicts = Verdicts.join(measured) if measured else None
    return SetDetails(
        kind="corruption",
        origin={"name": suite.family},
        generated=bool(first.maker),
        fingerprint=short_hash(*(named.fingerprint for named in suite.corrupted)),
        digest=short_hash(*(named.digest for named in suite.corrupted)),
        size=first.size,
        **_tallies(
            first, SetResults(Predictions.join([found.predictions for found in results]), verdicts), verdicts, plan
        ),
    )


def _tallies(named: NamedSet, results: SetResults, whole: Verdicts | None, plan: Plan) -> dict[str, Any]:
    verdicts, pairs = results.verdicts, _confused_pairs(results, named.images.classes, plan)
    if verdicts is None or whole is None:
        return {"confused_pairs": pairs}
    return {
        "confused_pairs": pairs,
        "proved_by": Counter(verdicts.proved_by[verdicts.certified].tolist()),
        "broken_by": Counter(verdicts.broken_by[verdicts.correct & ~verdicts.survived].tolist()),
        "groups": {game.name: _group_details(game, named, whole, plan) for game in plan.named_games},
    }


def _curve(verdicts: Verdicts | None, plan: Plan) -> list[CurvePoint]:
    threat, radii, curve = plan.certified_threat, plan.settings.certify.radii, []
    if verdicts is None or threat is None or not radii:
        return []
    for radius in sorted({*radii, threat.eps}):
        # A radius of 0 is recorded for no proof too, where the prediction alone is what holds.
        proved = verdicts.certified if radius == threat.eps else verdicts.radius >= radius
        curve.append(CurvePoint(radius=radius, certified_accuracy=share(verdicts.correct & proved)))
    return curve


def _confused_pairs(results: SetResults, classes: Sequence[str], plan: Plan) -> list[ConfusedPair]:
    def pairs(found: Predictions, rows: Flags) -> Counter[tuple[int, int]]:
        return Counter(zip(found.label[rows].tolist(), found.prediction[rows].tolist(), strict=True))

    answers, verdicts, certified = results.predictions, results.verdicts, None
    mistakes = pairs(answers, ~answers.correct & (answers.prediction >= 0))
    if plan.certified_threat and verdicts is not None and len(verdicts) == len(answers):
        certified = pairs(verdicts, verdicts.certified)
    return [
        ConfusedPair(
            label=classes[label],
            prediction=classes[prediction],
            count=count,
            certified=None if certified is None else certified[label, prediction],
        )
        for (label, prediction), count in mistakes.most_common(MOST_CONFUSED_PAIRS)
    ]


def _group_details(game: Game, named: NamedSet, verdicts: Verdicts, plan: Plan) -> GroupDetails:
    classes, ends, risks = named.images.classes, reachable(verdicts, plan), []
    for source in np.intersect1d(game.sources.nonzero(), verdicts.label):
        rows = verdicts.label == source
        counts = {end: pairs[rows].sum(axis=0).tolist() for end, pairs in ends.items()}
        for target in np.flatnonzero(game.pairs[source]).tolist():
            found = {end: column[target] for end, column in counts.items()}
            pair = {"source": classes[source], "target": classes[target], "n": int(rows.sum())}
            risks.append(PairRisk(**pair, reached=found.get("attacked"), open=found.get("certified")))
    sources = int(game.sources.numpy()[players(game, named, verdicts, plan).label].sum())
    return GroupDetails(
        need=game.need,
        reuse=game.reuse,
        must_include=[classes[target] for target in game.must_include],
        trials=plan.settings.evaluation.trials if game.need else sources,
        risks=risks,
    )
