import numpy as np
import pytest
from scipy.stats import binom

from robustlit.errors import InputError
from robustlit.measures import Estimate
from robustlit.reporting import Scope, check_claims, failed_claims, judge_claims
from robustlit.settings.claims import Claim
from robustlit.settings.evaluation import EvaluationSettings
from robustlit.threat import Threat


def status(report, metric, value, **claim):
    return judge_claims(report, [Claim(metric=metric, value=value, **claim)])[0].status


# Of 1,000 images, 800 have the interval 77.4 to 82.4, and 900 have 88.0 to 91.8.
@pytest.mark.parametrize("metric", ["certified_accuracy", "attacked_accuracy", "clean/robust_accuracy"])
@pytest.mark.parametrize(
    ("value", "expected"),
    [(0.77, "proved"), (0.78, "unrefuted"), (0.8, "unrefuted"), (0.915, "unmet"), (0.92, "refuted")],
)
def test_only_a_proof_confirms_and_only_an_attack_refutes(small, metric, value, expected):
    assert status(small(), metric, value) == expected


def test_a_claim_is_met_by_the_end_of_the_bracket_that_it_names(small):
    found = [status(small(), f"{end}_accuracy", 0.87) for end in ("certified", "attacked", "robust")]
    assert found == ["unmet", "unrefuted", "unrefuted"]
    uncertified = small({"accuracy": 0.95, "attacked_accuracy": 0.9})
    assert [status(uncertified, "certified_accuracy", value) for value in (0.5, 0.91)] == ["untested", "unmet"]


@pytest.mark.parametrize("metric", ["accuracy", "attacked_accuracy"])
@pytest.mark.parametrize("n", [1, 5, 20, 100])
def test_at_any_size_the_gate_opens_on_the_figure_and_the_strict_one_on_its_interval(small, figure, metric, n):
    for k in range(n + 1):
        report = small({"accuracy": figure(k / n, n), "attacked_accuracy": figure(k / n, n)})
        claims = [Claim(metric=metric, value=0.8, must_survive=strict) for strict in (False, True)]
        passed = [not failed_claims([verdict]) for verdict in judge_claims(report, claims)]
        assert passed == [5 * k >= 4 * n, binom.sf(k - 1, n, 0.8) <= 0.025]


def test_a_claim_at_the_true_value_is_rarely_proved_or_refuted(small, figure):
    n, truth = 40, 0.7
    verdicts = np.array([status(small({"accuracy": figure(k / n, n)}), "accuracy", truth) for k in range(n + 1)])
    chances = binom.pmf(np.arange(n + 1), n, truth)
    assert 0 < chances[verdicts == "proved"].sum() <= 0.025
    assert 0 < chances[verdicts == "refuted"].sum() <= 0.025


@pytest.mark.parametrize(
    ("threat", "value", "expected"),
    [
        ({"eps": 0.05}, 0.7, "proved"),
        ({"eps": 0.05}, 0.93, "untested"),
        ({"eps": 0.05}, 0.99, "refuted"),
        ({"eps": 0.3}, 0.1, "untested"),
        ({"eps": 0.3}, 0.93, "refuted"),
        ({"eps": 0.1, "clip": False}, 0.7, "untested"),
        ({"eps": 0.1, "clip": False}, 0.93, "refuted"),
        ({"eps": 0.1, "norm": "l2"}, 0.7, "proved"),
        ({"eps": 0.5, "norm": "l2"}, 0.7, "untested"),
        ({"eps": 0.5, "norm": "l2"}, 0.93, "untested"),
    ],
)
def test_proofs_carry_to_smaller_balls_and_attacks_to_larger(small, threat, value, expected):
    assert status(small(), "robust_accuracy", value, threat=threat) == expected


def test_an_l2_proof_says_nothing_about_l_infinity(small):
    assert status(small(threat={"norm": "l2", "eps": 0.1}), "robust_accuracy", 0.1, threat={"eps": 0.1}) == "untested"


def test_an_attack_past_the_claimed_radius_does_not_refute(small):
    report = small({"certified_accuracy": 0.8, "attacked_accuracy": 0.1}, attack={"suite": "pgd", "eps": 0.3})
    assert status(report, "certified_accuracy", 0.7) == "proved"
    assert status(report, "robust_accuracy", 0.85) == "untested"
    assert status(report, "attacked_accuracy", 0.5, threat={"eps": 0.3}) == "refuted"


def test_the_curve_proves_other_radii(small):
    report = small(curve=[(0.05, 0.92), (0.2, 0.5)])
    assert status(report, "certified_accuracy", 0.89, threat={"eps": 0.05}) == "proved"
    assert status(report, "certified_accuracy", 0.4, threat={"eps": 0.15}) == "proved"
    assert status(report, "certified_accuracy", 0.6, threat={"eps": 0.15}) == "untested"


def test_smoothing_allows_for_its_failure_probability(small):
    report = small(certifier={"method": "smoothing", "precision": "float32", "sigma": 0.25, "n": 100, "alpha": 0.05})
    assert [status(report, "certified_accuracy", value) for value in (0.72, 0.77)] == ["proved", "unrefuted"]


def test_group_claims_use_the_group_bracket_and_not_accuracy(small):
    report = small({"accuracy": 0.5, "clean/group/exam/certified": 0.8, "clean/group/exam/attacked": 0.9})
    found = [status(report, "group/exam/attacked", value) for value in (0.7, 0.85, 0.95)]
    assert found == ["proved", "unrefuted", "refuted"]


def test_errors_are_claimed_from_above(small):
    report = small({"corruptions/mean_error": 0.2, "corruptions/mce": Estimate(value=0.8, n=1000)})
    assert [status(report, "mean_error", value) for value in (0.1, 0.2, 0.3)] == ["refuted", "unrefuted", "proved"]
    assert status(report, "mean_error", 0.19) == "unmet"
    assert [status(report, "mce", value) for value in (0.7, 1.2)] == ["refuted", "unrefuted"]


def test_drops_and_errors_take_their_intervals_from_the_accuracies(small):
    # 950 of 1,000 has the interval 93.5 to 96.3, so the drop to 800 lies between 11.0 and 18.9 points.
    fog = {"kind": "corruption", "origin": {}, "fingerprint": "f", "size": 1000}
    metrics = {"accuracy": 0.95, "corruptions/fog/1/accuracy": 0.8}
    metrics |= {
        "corruptions/fog/1/drop": Estimate(value=0.15, n=1000),
        "corruptions/fog/error": Estimate(value=0.2, n=1000),
    }
    report = small(metrics, sets={"corruptions/fog/1": fog})
    expected = ["refuted", "unmet", "unrefuted", "proved"]
    assert [status(report, "corruptions/fog/1/drop", value) for value in (0.1, 0.12, 0.18, 0.19)] == expected
    assert [status(report, "corruptions/fog/error", value) for value in (0.17, 0.18, 0.22, 0.23)] == expected


def test_what_cannot_be_judged_is_untested(small):
    assert status(small(), "accuracy", 0.1, data="mnist") == "untested"
    assert status(small(), "sketch/accuracy", 0.1) == "untested"
    assert status(small({"accuracy": 0.95}, threat=None, attack=None), "certified_accuracy", 0.1) == "untested"
    assert (
        status(small({"accuracy": 0.95, "certified_accuracy": 0.5}, attack=None), "robust_accuracy", 0.9) == "untested"
    )


def test_a_pinned_claim_is_not_proved_by_shrinking_the_threat(small):
    claim = Claim(metric="certified_accuracy", value=0.7).pinned(data="digits", threat=Threat(eps=0.3))
    assert judge_claims(small(), [claim])[0].status == "untested"


def test_the_gate_stops_the_refuted_and_the_unproved_that_had_to_be_proved(small):
    claims = [Claim(metric="robust_accuracy", value=v, must_prove=must) for v in (0.7, 0.85, 0.99) for must in (0, 1)]
    failed = failed_claims(judge_claims(small(), claims))
    assert [(v.claim["value"], v.claim["must_prove"]) for v in failed] == [(0.85, True), (0.99, False), (0.99, True)]


SCOPE = Scope(
    data=["digits"], threat=Threat(eps=0.1), certified_radii=[0.1], attack_eps=0.1, scenarios=["exam"], corruptions=True
)


@pytest.mark.parametrize(
    ("claim", "cause"),
    [
        ({"metric": "accuracy", "data": "mnist"}, "about mnist"),
        ({"metric": "claen/accuracy"}, "did you mean 'clean'"),
        ({"metric": "mce"}, "corruptions.baseline"),
        ({"metric": "group/exams/certified"}, "did you mean 'exam'"),
        ({"metric": "robust_accuracy", "threat": {"norm": "l2", "eps": 2}}, "nothing is certified or attacked"),
        ({"metric": "robust_accuracy", "threat": {"eps": 0.3}, "must_prove": True}, "must be proved"),
        ({"metric": "certified_accuracy", "threat": {"eps": 0.3}}, "claim the attacked figure"),
        ({"metric": "confusion/incorrect_certified", "threat": {"eps": 0.05}}, "needs a certifier"),
    ],
)
def test_hopeless_claims_are_refused_before_any_work(claim, cause):
    fine = [Claim(metric=metric, value=0.5) for metric in ("accuracy", "mean_error", "group/exam/certified")]
    check_claims(fine, SCOPE)
    with pytest.raises(InputError, match=cause):
        check_claims([*fine, Claim(value=0.5, **claim)], SCOPE)


@pytest.mark.parametrize(
    ("claim", "cause"),
    [({"metric": "acuracy", "value": 0.9}, "did you mean 'accuracy'"), ({"metric": "mce", "value": 76.7}, "0.767")],
)
def test_slips_in_a_claim_are_named(claim, cause):
    with pytest.raises(InputError, match=cause):
        EvaluationSettings.parse({"claims": [claim]})
