"""What one count of votes proves. Radii are in units of sigma, and ``level`` is the chance of being wrong.

Votes are (N, K + 1): the last column counts the spoiled draws, whose logits were not numbers. They are a rival to
every class, and can win nothing themselves.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc, betaincinv, ndtri

from robustlit.certify.certificate import ABSTAIN

Array = NDArray
Draw = Callable[[Array, int], Array]
"""From some images' rows and a count to the votes of that many new draws for each."""

# Covers the rounding of the quantile functions, and turns Cohen's open ball into a closed one.
SHAVE = 1e-9


class Decision(NamedTuple):
    prediction: Array
    """(N,) a class or ``ABSTAIN``."""
    radius: Array
    """(N,) in sigmas; 0 where none is proved."""
    ruled_out: Array
    """(N, K) bool: the targets that another class provably beats in the whole ball."""
    votes: Array
    """(N, K + 1)."""


def lower_bound(votes: Array, draws: Array | int, level: float) -> Array:
    """The one-sided Clopper-Pearson bound on a share of votes."""
    return np.where(votes > 0, betaincinv(votes, draws - votes + 1, level), 0)


def upper_bound(votes: Array, draws: Array | int, level: float) -> Array:
    return 1 - lower_bound(draws - votes, draws, level)


def proved_radius(votes: Array, draws: int, level: float) -> Array:
    """Cohen's radius for a class with these votes; negative where its majority is not proved."""
    return ndtri(lower_bound(votes, draws, level)) - SHAVE


def radius_against(votes: Array, rival_votes: Array, draws: int, level: float) -> Array:
    """The radius within which one class beats another (Cohen's Theorem 1), with each of two bounds at ``level``."""
    with np.errstate(invalid="ignore"):
        return (proved_radius(votes, draws, level) + proved_radius(draws - rival_votes, draws, level)) / 2


def leads(first: Array, second: Array, level: float) -> Array:
    """Cohen's PREDICT: the two-sided binomial test of the two largest counts.

    It needs no correction for their having been picked as the largest (Hung and Fithian, 2019).
    """
    return (first > second) & (2 * betainc(first, second + 1, 0.5) <= level)


def top_two(votes: Array) -> tuple[Array, Array]:
    second, first = np.partition(votes, -2, axis=1)[:, -2:].T
    return first, second


def winner(votes: Array, level: float) -> Array:
    """The class that wins significantly, or ``ABSTAIN``."""
    leader = votes.argmax(axis=1)
    return np.where(leads(*top_two(votes), level) & (leader < votes.shape[1] - 1), leader, ABSTAIN)


def pair_level(level: float, votes: Array) -> float:
    """The level of each bound, so that a lower and an upper one hold for every class at once."""
    return level / (2 * (votes.shape[1] - 1))
