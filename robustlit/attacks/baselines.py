"""Single searches and the baselines of Lin et al. (NDSS 2024) on one batch. Each is also a stage of an evaluation.

They take a classifier, a batch, its (N, K) targets, a threat, a ``seed`` and the settings of that stage. An iterate
that lands on any of an image's targets wins, whichever one the search was aiming at.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from robustlit.analysis import Goal
from robustlit.attacks import stages
from robustlit.attacks.api import Outcome, carry_out, outcome_of
from robustlit.data.imageset import Batch
from robustlit.models.classifier import Classifier
from robustlit.plugins import checked_arguments
from robustlit.threat import Threat


def _alone(
    make: Callable[..., stages.Attack],
    victim: Classifier,
    batch: Batch,
    targets: Tensor,
    threat: Threat,
    *,
    seed: int,
    stop_at_win: bool = True,
    **settings: Any,
) -> Outcome:
    """Without ``stop_at_win`` an image that has won still gets a search for each other target, as in the paper."""
    stage = make(**checked_arguments(make, settings, key=make.__name__))
    return outcome_of(batch, carry_out(stage, victim, batch, Goal(targets, not stop_at_win), threat, seed=seed))


one_search = partial(_alone, stages.one_search)
every_target = partial(_alone, stages.every_target)
random_target = partial(_alone, stages.random_target)
