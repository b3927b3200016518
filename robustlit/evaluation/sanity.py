"""Checks on the results as a whole, for figures that would mislead."""

from collections.abc import Mapping

import numpy as np
from scipy.special import bdtrc

from robustlit.attacks import MOST_JUDGEMENTS
from robustlit.errors import SoundnessError
from robustlit.evaluation.baselines import IMAGENET_CLASSES
from robustlit.evaluation.plan import Plan
from robustlit.evaluation.pooling import NamedBaseline
from robustlit.evaluation.results import Predictions, SetResults
from robustlit.evaluation.sets import EvaluationSets
from robustlit.metrics import ALEXNET

FALSE_ALARM = 1e-4


def near_chance(clean: Predictions, classes: int) -> list[str]:
    accuracy, chance = clean.correct.mean(), 1 / classes
    if accuracy > chance + min(chance / 2, 0.1) + 2 * np.sqrt(chance * (1 - chance) / len(clean)):
        return []
    return [
        f"Clean accuracy is {accuracy:.1%}, near the {chance:.1%} of guessing. If the model is trained, check its "
        "class order, and that it takes pixels in [0, 1]: model.mean and model.std add a normalisation."
    ]


def softmax(ends_in_one: bool, plan: Plan) -> list[str]:
    weakened = ends_in_one and plan.attacked_threat
    return ["The network ends in a softmax, which weakens attacks and bounds; remove it."] if weakened else []


def foreign_baseline(suite: EvaluationSets, baseline: NamedBaseline | None) -> list[str]:
    if baseline is None or baseline.errors is not ALEXNET or suite.covered >= IMAGENET_CLASSES:
        return []
    return [
        f"These images cover {suite.covered} of ImageNet's 1,000 classes, while the AlexNet errors behind mCE are for "
        "all, so it is not a leaderboard figure. corruptions.baseline can name a model to measure on these images."
    ]


def contradictions(results: Mapping[str, SetResults], plan: Plan) -> list[str]:
    """Smoothing's certificates and its judge may each be wrong with probability alpha. More than that is a fault."""
    measured = [found.verdicts for found in results.values() if found.verdicts is not None]
    count = sum(int(measures.contradicted.sum()) for measures in measured)
    if not count:
        return []
    exposed = count + sum(int((measures.certified | measures.ruled_out.any(axis=1)).sum()) for measures in measured)
    alpha = plan.settings.certify.alpha
    rate = min(alpha * (1 + MOST_JUDGEMENTS * len(plan.attacks) * (len(plan.games) + 2)), 1)
    if bdtrc(count - 1, exposed, rate) < FALSE_ALARM:
        raise SoundnessError(
            f"attacks broke {count} of {exposed} smoothing certificates, more than alpha={alpha} allows"
        )
    return [
        f"Attacks broke {count} of {exposed} smoothing certificates, as alpha={alpha} allows; those were withdrawn."
    ]
