"""The statistics alone, on votes drawn from known shares."""

import numpy as np
import pytest
from scipy.stats import binom, binomtest, norm

from robustlit.certify.certificate import ABSTAIN
from robustlit.certify.smoothing.fixed import FixedTest
from robustlit.certify.smoothing.sequential import SequentialTest
from robustlit.certify.smoothing.tally import proved_radius, winner

both_tests = pytest.mark.parametrize("kind", [FixedTest, SequentialTest])


class Votes:
    def __init__(self, shares, count):
        self.shares, self.used, self.random = [*shares, 0], np.zeros(count, dtype=int), np.random.default_rng(0)

    def __call__(self, rows, count):
        self.used[rows] += count
        return self.random.multinomial(count, self.shares, size=len(rows))


def certify(test, shares, count, *, eps, radii=(), targets=()):
    votes, wanted = Votes(shares, count), np.zeros((count, len(shares)), dtype=bool)
    wanted[:, list(targets)] = True
    return test.certify(votes, wanted, eps=eps, radii=np.array([eps, *radii])), votes.used


@pytest.mark.parametrize(("n", "radius"), [(100, 1.500), (1_000, 2.463), (10_000, 3.199), (100_000, 3.811)])
def test_unanimous_votes_give_cohens_largest_radius(n, radius):
    decision, used = certify(FixedTest(n, 0.001), [0, 1], 1, eps=1)
    assert decision.radius[0] == pytest.approx(radius, abs=5e-4) and used[0] == n + 100
    assert decision.radius[0] < norm.ppf(0.001 ** (1 / n))


def test_the_bound_and_the_prediction_agree_with_scipys_binomial_test():
    low = binomtest(900, 1000, alternative="greater").proportion_ci(0.999).low
    assert proved_radius(np.array(900), 1000, 0.001) == pytest.approx(norm.ppf(low))
    for first in range(20, 50):
        expected = 1 if binomtest(first, first + 20).pvalue <= 0.01 else ABSTAIN
        assert winner(np.array([[20, first, 11, 0]]), 0.01) == expected


@pytest.mark.parametrize("share", [0.5, 0.84, 0.99])
def test_the_exact_chance_of_ever_overstating_the_radius_is_below_alpha(share):
    """Follows every path of votes through the looks, with the whole of alpha and no giving up."""
    alive = np.ones(1)
    for look in SequentialTest(2_000, 0.01).looks():
        alive = np.convolve(alive, binom.pmf(np.arange(look.new + 1), look.new, share))
        alive[proved_radius(np.arange(look.draws + 1), look.draws, 0.01 * look.share) > norm.ppf(share)] = 0
    assert 0.002 < 1 - alive.sum() <= 0.01


@both_tests
@pytest.mark.parametrize(
    "shares", [[0.5001, 0.4999], [0.51, 0.49], [0.8, 0.2], [0.7, 0.1, 0.1, 0.1], [0.34, 0.33, 0.33]]
)
def test_everything_said_about_an_image_fails_with_probability_at_most_alpha(kind, shares):
    # Each claim is false by a hair: the worst case for a test that is free to stop.
    true_radius, alpha, count = max(norm.ppf(shares[0]), 0), 0.1, 3_000
    beaten_within = (norm.ppf(shares[0]) - norm.ppf(shares[1])) / 2
    radii = true_radius + np.array([1e-6, 0.05, 0.3])
    decision, _ = certify(kind(1_000, alpha), shares, count, eps=beaten_within, radii=radii, targets=range(len(shares)))
    wrong = (decision.prediction > 0) | (decision.radius > true_radius) | decision.ruled_out.any(axis=1)
    assert 0 < wrong.sum() <= binom.ppf(0.999, count, alpha)


@both_tests
@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.25] * 4])
def test_a_tie_is_called_with_probability_at_most_alpha(kind, shares):
    prediction = kind(1_000, 0.1).predict(Votes(shares, 4_000), 4_000)
    assert 0 < (prediction != ABSTAIN).sum() <= binom.ppf(0.999, 4_000, 0.1)


@both_tests
@pytest.mark.parametrize("shares", [[0.47, 0.53], [0.3, 0.36, 0.2, 0.14]])
def test_giving_up_on_the_radius_leaves_the_prediction_whole(kind, shares):
    decision, _ = certify(kind(100_000, 0.001), shares, 200, eps=2)
    assert (decision.prediction == 1).all() and (decision.radius < 2).all()


@pytest.mark.parametrize(("share", "proved"), [(1, True), (0.97, True), (0.7, False)])
def test_clear_and_hopeless_images_stop_early(share, proved):
    decision, used = certify(SequentialTest(100_000, 0.001), [share, 1 - share], 200, eps=1)
    assert ((decision.radius >= 1) == proved).all() and used.mean() < 300


def test_a_clear_prediction_stops_early():
    votes = Votes([0.02, 0.98], 100)
    assert (SequentialTest(100_000, 0.001).predict(votes, 100) == 1).all() and votes.used.mean() < 40


def test_stopping_early_proves_nearly_all_that_the_full_count_does():
    decision, _ = certify(SequentialTest(100_000, 0.001), [0.852, 0.148], 500, eps=1)
    assert (decision.radius >= 1).mean() > 0.85


@both_tests
def test_a_far_target_is_ruled_out_where_a_near_one_is_not(kind):
    decision, _ = certify(kind(20_000, 0.001), [0.6, 0.38, 0.02, 0], 50, eps=0.8, targets=[1, 2, 3])
    assert (decision.ruled_out == [False, False, True, True]).all() and (decision.radius < 0.8).all()
