import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from robustlit.errors import InputError
from robustlit.metrics import (
    ALEXNET_FLIPS,
    Aurra,
    FlipProbability,
    RmsCalibrationError,
    TopFiveDistance,
)
from robustlit.metrics.stability import flip_shares, top_five_distances

FRAMES = torch.tensor([[0, 1, 1, 1, 1], [2, 2, 3, 2, 2]])


def test_noise_is_compared_with_the_first_frame_and_the_rest_with_neighbours():
    assert flip_shares("shot_noise", FRAMES).tolist() == [1, 0.25]
    assert flip_shares("rotate", FRAMES).tolist() == [0.25, 0.5]
    assert flip_shares("rotate", FRAMES, difficulty=2).tolist() == [1 / 3, 2 / 3]


@pytest.mark.parametrize("baseline", [ALEXNET_FLIPS, None, {"rotate": 0.1, "shot_noise": 0.0}])
def test_mfr_needs_a_whole_baseline_and_leaves_validation_perturbations_out(baseline):
    metric = FlipProbability(["shot_noise", "rotate", "shear"], baseline)
    for name in metric.perturbations:
        for row in FRAMES:
            metric.update(name, row[None])
    found = metric.compute()
    assert found["flip_probability"] == 0.5 and found["shear/flip_probability"] == 0.375
    expected = pytest.approx((0.625 / 0.30062 + 0.375 / 0.13104) / 2) if baseline is ALEXNET_FLIPS else -1
    assert float(found.get("mfr", -1)) == expected


@pytest.mark.parametrize("classes", [3, 12])
def test_top_five_distance_follows_its_definition_with_ties(classes):
    logits = torch.randint(4, (6, 5, classes)).float()

    def distance(earlier, later):
        before, after = (sorted(range(classes), key=lambda c: (-frame[c], c)) for frame in (earlier, later))
        return sum(abs(i - min(after.index(c) + 1, 6)) for i, c in enumerate(before[:5], 1))

    expected = [np.mean([distance(*video[f : f + 2]) for f in range(4)]) for video in logits.tolist()]
    assert top_five_distances("tilt", logits).tolist() == pytest.approx(expected)
    assert float(TopFiveDistance(["tilt"])("tilt", logits)["top5_distance"]) == pytest.approx(np.mean(expected))


@pytest.mark.parametrize(("n", "cuts"), [(350, [100, 200]), (40, [])])
def test_calibration_follows_its_definition_and_keeps_the_last_bin(n, cuts):
    confidence = torch.rand(n, dtype=torch.float64)
    correct = torch.rand(n) < confidence**2
    gaps = (confidence - correct.double())[confidence.argsort()].numpy()
    rms = np.sqrt(sum(len(part) / n * part.mean() ** 2 for part in np.split(gaps, cuts)))
    ranked = correct[confidence.argsort(descending=True)].numpy()
    assert float(RmsCalibrationError()(confidence, correct)) == pytest.approx(rms)
    assert float(Aurra()(confidence, correct)) == pytest.approx(np.mean([ranked[: k + 1].mean() for k in range(n)]))


def test_saturated_confidences_do_not_depend_on_order():
    confidence, correct = torch.ones(400), torch.arange(400) < 300
    assert float(RmsCalibrationError()(confidence, correct)) == pytest.approx(0.25)
    assert float(Aurra()(confidence, correct)) == pytest.approx(0.75)


def test_logits_in_place_of_confidence_are_refused():
    with pytest.raises(InputError, match="softmax"):
        Aurra().update(torch.tensor([3.0]), torch.tensor([True]))


def test_processes_merge_their_sequences_into_one_interval():
    frames = torch.randint(2, (1500, 2))
    first, second = FlipProbability(["tilt"]), FlipProbability(["tilt"])
    for row in frames[:1400]:
        first.update("tilt", row[None])
    second.update("tilt", frames[1400:])
    first.merge_state(second)
    flips = int((frames[:, 0] != frames[:, 1]).sum())
    value, n, interval = first.estimates()["tilt/flip_probability"]
    assert (value, n) == (pytest.approx(flips / 1500), 1500)
    assert interval == pytest.approx(tuple(binomtest(flips, 1500).proportion_ci()))
