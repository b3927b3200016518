"""``robustlit.evaluate`` against closed forms and a published table."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from torch import nn

import robustlit
from robustlit.data import from_arrays
from robustlit.errors import InputError

EPS = 0.08
THREAT = {"eps": EPS}
CELLS = ("correct_certified", "correct_uncertified", "incorrect_certified", "incorrect_uncertified")


def count(report, key):
    return round(report.metrics[key].value * report.metrics[key].n)


def cells(report, table="clean/confusion"):
    return [count(report, f"{table}/{cell}") for cell in CELLS]


def table_of(correct, certified):
    return [int((right & proved).sum()) for right in (correct, ~correct) for proved in (certified, ~certified)]


def test_with_no_threat_only_accuracy_is_measured(linear):
    report = linear.evaluate()
    right = int((linear.predict() == linear.labels).sum())
    assert count(report, "clean/accuracy") == right
    assert report.metrics["clean/accuracy"].interval == pytest.approx(binomtest(right, 101).proportion_ci(), abs=0.01)
    assert not [key for key in report.metrics if "certified" in key or "attacked" in key]


def test_the_bracket_closes_on_a_linear_model(linear):
    report = linear.evaluate(threat=THREAT)
    expected = table_of(linear.predict() == linear.labels, linear.holds(EPS))
    assert min(expected) > 0
    assert cells(report) == expected
    assert count(report, "clean/certified_accuracy") == count(report, "clean/attacked_accuracy") == expected[0]


def test_an_attack_past_the_guarantee_moves_certified_images_to_incorrect(linear):
    report = linear.evaluate(threat=THREAT, attack={"eps": 2 * EPS, "suite": "strong", "queries": 10})
    survived = (linear.predict() == linear.labels) & linear.holds(2 * EPS)
    assert cells(report, "clean/confusion_attacked") == table_of(survived, linear.holds(EPS)) != cells(report)


def test_the_curve_is_exact_at_every_radius(linear):
    radii = [0, 0.02, EPS, 0.12, 0.3]
    curve = linear.evaluate(threat=THREAT, certify={"radii": radii}, attack="none").sets["clean"].curve
    correct = linear.predict() == linear.labels
    assert [point.radius for point in curve] == radii
    assert [round(point.certified_accuracy.value * 101) for point in curve] == [
        int((correct & linear.holds(radius)).sum()) for radius in radii
    ]


def test_at_radius_zero_nothing_is_lost(linear):
    report = linear.evaluate(threat={"eps": 0})
    assert len({count(report, f"clean/{end}accuracy") for end in ("", "certified_", "attacked_")}) == 1


def test_a_shift_gets_every_measure_and_its_change_from_clean(linear):
    darker = linear.images * 0.5
    report = linear.evaluate(threat=THREAT, shifts={"dark": (darker, linear.labels)})
    clean, dark = cells(report), table_of(linear.predict(darker) == linear.labels, linear.holds(EPS, darker))
    assert cells(report, "dark/confusion") == dark
    assert report.metrics["dark/drop"].value == pytest.approx((sum(clean[:2]) - sum(dark[:2])) / 101)
    assert report.metrics["dark/incorrect_certified_growth"].value == pytest.approx((dark[2] - clean[2]) / 101)
    worst = report.sets["dark"].confused_pairs[0]
    assert (
        worst.count == ((linear.labels == int(worst.label)) & (linear.predict(darker) == int(worst.prediction))).sum()
    )


def test_the_untargeted_game_and_its_spelled_out_form_equal_the_ordinary_figures(linear):
    threats = [{"sources": [own], "targets": [other for other in range(4) if other != own]} for own in range(4)]
    report = linear.evaluate(threat=THREAT, scenario=[{"name": "any", "threats": threats}])
    for game in ("any", "untargeted"):
        for end in ("certified", "attacked"):
            assert count(report, f"clean/group/{game}/{end}") == count(report, f"clean/{end}_accuracy")


def test_smoothing_a_linear_model_certifies_no_more_than_its_true_radius(linear, tmp_path):
    threat = {"norm": "l2", "eps": 0.3, "clip": False}
    report = linear.evaluate(threat=threat, certify={"sigma": 0.25, "n": 2000}, attack="none", out=tmp_path)
    assert report.certifier.method == "smoothing"
    weight, logits, own = linear.network[1].weight, linear.network(linear.images), linear.predict()
    gaps = logits.amax(dim=1, keepdim=True) - logits
    distance = (gaps / (weight[own, None] - weight).norm(dim=2)).nan_to_num(torch.inf).amin(dim=1)
    correct = own == linear.labels
    assert (correct & (distance > 0.6)).sum() <= count(report, "clean/certified_accuracy")
    assert count(report, "clean/certified_accuracy") <= (correct & (distance >= 0.3)).sum()
    assert (tmp_path / "results" / "clean.tsv").read_text().startswith("idx\tlabel\tpredict\tradius\tcorrect\ttime")


@pytest.mark.parametrize("options", [{}, {"certify": {"sigma": 0.25, "n": 500}, "threat": {"norm": "l2", "eps": 0.2}}])
def test_the_batch_size_changes_nothing(linear, options):
    options = {"threat": THREAT, "limit": 30, "attack": {"steps": 5}} | options
    assert linear.evaluate(**options, evaluation={"batch_size": 7}).metrics == linear.evaluate(**options).metrics


def test_per_image_results_add_up_to_the_figures(linear, tmp_path):
    linear.evaluate(threat=THREAT, out=tmp_path)
    with (tmp_path / "results" / "clean.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["prediction"]) for row in rows] == linear.predict().tolist()
    assert [row["certified"] == "True" for row in rows] == linear.holds(EPS).tolist()


def test_the_network_and_the_random_state_are_left_as_they_were(linear):
    network = nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(), linear.network).train()
    before, state = {name: value.clone() for name, value in network.state_dict().items()}, torch.get_rng_state()
    with torch.inference_mode():
        report = robustlit.evaluate(network, (linear.images, linear.labels), threat=THREAT)
    assert count(report, "clean/attacked_accuracy") < count(report, "clean/accuracy")
    assert all(module.training for module in network.modules())
    assert all(torch.equal(value, before[name]) for name, value in network.state_dict().items())
    assert all(weight.grad is None for weight in network.parameters())
    assert torch.equal(state, torch.get_rng_state())


def test_near_chance_accuracy_is_called_out(linear):
    assert not linear.evaluate().warnings
    linear.labels = torch.randint(4, (101,))
    assert "guessing" in linear.evaluate().warnings[0]


def test_a_claim_that_nothing_would_judge_is_refused(linear):
    with pytest.raises(InputError, match="cannot judge"):
        linear.evaluate(claims=[{"metric": "certified_accuracy", "value": 0.5}])


def test_the_published_table_of_wong_and_kolter(wong_kolter, real_data):
    with np.load(real_data / "mnist.npz") as mnist:
        first = mnist["x_test"][:1000], mnist["y_test"][:1000]
    report = robustlit.evaluate(wong_kolter, first, threat={"eps": 0.1, "clip": False}, certify="dual", attack="none")
    assert cells(report) == [933, 49, 2, 16]


def test_a_softmax_is_not_taken_twice(linear):
    plain = linear.evaluate()
    linear.network.append(nn.Softmax(dim=1))
    report = linear.evaluate(threat=THREAT, certify="none", attack="fgsm")
    key = "clean/calibration_error"
    assert report.metrics[key].value == pytest.approx(plain.metrics[key].value, abs=1e-6)
    assert "softmax" in report.warnings[0]


def test_a_users_game_cannot_take_the_name_of_an_ordinary_one(linear):
    with pytest.raises(InputError, match="built-in game"):
        linear.evaluate(threat=THREAT, scenario=[{"name": "targeted", "threats": [{"sources": [0], "targets": [1]}]}])


def test_a_target_is_drawn_among_the_classes_that_compete(linear):
    pair = linear.labels < 2
    masked = replace(from_arrays(linear.images[pair], linear.labels[pair], classes=list("0123")), competing=(0, 1))
    report = robustlit.evaluate(linear.network, masked, threat=THREAT, scenario="targeted")
    for end in ("certified", "attacked"):
        assert count(report, f"clean/group/targeted/{end}") == count(report, f"clean/{end}_accuracy") < pair.sum()
