import csv
import re

import pytest
import torch
from torch import nn

from robustlit.certify.certificate import ABSTAIN
from robustlit.certify.smoothing import SmoothedClassifier, write_cohen_log
from robustlit.certify.smoothing.runner import Runner
from robustlit.errors import InputError
from robustlit.threat import Threat

L2 = Threat(norm="l2", eps=0.25)
both_tests = pytest.mark.parametrize("stop_early", [True, False])


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def halves():
    """Class 1 where four pixels average over a half. Smoothing keeps the plane, so the true radius is the distance."""
    return Function(lambda images: (images.flatten(1).mean(dim=1, keepdim=True) - 0.5) * torch.tensor([-1, 1]))


def at_distance(*distances):
    return (0.5 + torch.tensor(distances) / 2).view(-1, 1, 1, 1).expand(-1, 1, 2, 2)


def convnet():
    network = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 4))
    network(torch.randn(64, 2, 4, 4) * 3)
    return network.eval()


@both_tests
def test_radii_on_a_linear_model_are_sound_and_nearly_exact(stop_early):
    distances = torch.tensor([-0.6, -0.1, 0, 0.04, 0.23, 0.28, 0.55])
    smoothed = SmoothedClassifier(halves(), sigma=0.25, n=20_000, stop_early=stop_early)
    found = smoothed.certify(at_distance(*distances), L2, radii=[0.5])
    assert found.prediction.tolist() == [0, 0, ABSTAIN, 1, 1, 1, 1]
    assert (found.radius <= distances.abs()).all() and found.radius.dtype == torch.float64
    assert torch.equal(found.certified, distances.abs() > 0.25)
    assert torch.equal(found.radius >= 0.5, distances.abs() > 0.5)
    assert found.ruled_out[[0, 1, 6]].tolist() == [[False, True], [False, False], [True, False]]
    assert found.proved_by[:2] == ["smoothing", ""]
    assert (smoothed.draws < 7 * 10_000) == stop_early


def test_l_infinity_is_certified_through_the_enclosing_l2_ball():
    found = SmoothedClassifier(halves(), sigma=0.25).certify(at_distance(0.18, 0.24), Threat(norm="linf", eps=0.1))
    assert found.certified.tolist() == [False, True] and 0.1 <= found.radius[1] <= 0.12


def test_at_radius_zero_every_prediction_is_certified():
    found = SmoothedClassifier(halves(), sigma=0.25, n=1_000).certify(at_distance(0, 0.1), L2.at(0))
    assert found.certified.tolist() == [False, True]


def test_noise_is_fresh_unclipped_and_in_pixel_units():
    seen = []
    spy = Function(lambda images: seen.append(images.clone()) or images.flatten(1))
    smoothed = SmoothedClassifier(spy, sigma=0.5, n=100, stop_early=False, batch_size=50)
    images = torch.ones(2, 1, 4, 4)
    for call in (
        lambda: smoothed.certify(images, L2),
        lambda: smoothed.predict(images),
        *[lambda: smoothed(images)] * 2,
    ):
        call()
    noise = torch.cat([batch for batch in seen if len(batch) == 50]).flatten(1) - 1
    assert len(noise.unique(dim=0)) == len(noise) == smoothed.draws == 1_000
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.5), abs=0.015)


@both_tests
def test_results_ignore_batch_size_and_companions(stop_early):
    network, images, indices = convnet(), torch.randn(9, 2, 4, 4), torch.arange(9) * 7
    targets = torch.rand(9, 4) < 0.3

    def run(rows, batch_size):
        smoothed = SmoothedClassifier(network, sigma=0.5, n=1_500, stop_early=stop_early, batch_size=batch_size)
        found = smoothed.certify(images[rows], L2, indices=indices[rows], seed=3, targets=targets[rows])
        return [*found[:4], smoothed.predict(images[rows], indices=indices[rows], seed=3)]

    together, rows = run(torch.arange(9), None), torch.tensor([8, 2, 5])
    assert together[1].any() and not together[1].all()
    assert all(torch.equal(whole[rows], part) for whole, part in zip(together, run(rows, 77), strict=True))


def test_a_scenario_changes_no_other_figure_and_untargeted_equals_certified():
    smoothed = SmoothedClassifier(Function(lambda images: images.flatten(1)), sigma=0.25, n=3_000)
    images = torch.rand(60, 1, 2, 4) ** 4
    plain, game = (smoothed.certify(images, L2.at(0.1), targets=asked) for asked in (None, torch.ones(60, 8).bool()))
    assert all(torch.equal(one, other) for one, other in zip(plain[:3], game[:3], strict=True))
    assert torch.equal(game.ruled_out.sum(dim=1) == 7, game.certified)
    assert game.ruled_out.sum() > plain.ruled_out.sum()
    # A class really is beaten where its pixel trails the largest by more than the ball can make up.
    gaps = (images.flatten(1).amax(dim=1, keepdim=True) - images.flatten(1)) / 2**0.5
    assert (gaps[game.ruled_out] > 0.1).all()


@both_tests
@pytest.mark.parametrize("logits", [[torch.nan, 0], [1, torch.nan], [torch.inf, torch.inf], [-torch.inf, -torch.inf]])
def test_logits_that_are_not_numbers_vote_for_no_class(stop_early, logits):
    broken = Function(lambda images: torch.tensor(logits).expand(len(images), 2))
    smoothed = SmoothedClassifier(broken, sigma=0.25, n=500, stop_early=stop_early)
    found = smoothed.certify(at_distance(0), L2, targets=torch.ones(1, 2).bool())
    assert found.prediction == smoothed(at_distance(0)) == ABSTAIN
    assert not found.certified.any() and not found.ruled_out.any()


def test_spoiled_draws_count_against_the_radius_and_a_masked_class_spoils_nothing():
    masked = torch.tensor([-torch.inf, 1])
    network = Function(lambda images: torch.where(halves()(images)[:, 1:] > 0, masked, torch.nan))
    found = SmoothedClassifier(network, sigma=0.25).certify(at_distance(0.2, 0.4), L2)
    assert found.prediction.tolist() == [1, 1] and found.certified.tolist() == [False, True]


@both_tests
@pytest.mark.parametrize("radius", [0.001, 0.25, 0.7])
@pytest.mark.parametrize("targets", [None, torch.tensor([[True, False]])])
def test_a_radius_out_of_reach_is_refused_with_exactly_the_n_that_it_needs(stop_early, radius, targets):
    def run(n):
        smoothed = SmoothedClassifier(halves(), sigma=0.25, n=n, stop_early=stop_early)
        return smoothed.certify(at_distance(9), L2.at(0), radii=[radius], targets=targets)

    with pytest.raises(InputError, match=r"needs certify\.n=\d+") as refusal:
        run(5)
    needed = int(re.findall(r"needs certify\.n=(\d+)", str(refusal.value))[0])
    assert run(needed).radius >= radius
    with pytest.raises(InputError, match=f"needs certify.n={needed} "):
        run(needed - 1)


def test_a_hopeless_threat_and_bad_options_are_refused():
    with pytest.raises(InputError, match=r"L2 radius 2\.8 over 784 .*trillion"):
        SmoothedClassifier(halves(), sigma=0.1).check(Threat(eps=0.1), (1, 28, 28))
    with pytest.raises(InputError, match="sigma"):
        SmoothedClassifier(halves(), sigma=0)
    with pytest.raises(InputError, match="floats"):
        SmoothedClassifier(halves(), sigma=1)(torch.zeros(1, 1, 2, 2, dtype=torch.uint8))


def test_the_network_runs_in_eval_mode_and_is_left_as_it_was():
    network, images = convnet(), torch.randn(5, 2, 4, 4)
    expected = SmoothedClassifier(network, sigma=0.5, n=300).certify(images, L2)
    before = {name: tensor.clone() for name, tensor in network.train().state_dict().items()}
    with torch.inference_mode(), torch.autocast("cpu"):
        found = SmoothedClassifier(network, sigma=0.5, n=300).certify(images, L2)
    assert torch.equal(found.radius, expected.radius) and network[1].training
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_new_weights_take_effect():
    network, images = convnet(), torch.rand(2, 2, 4, 4)
    smoothed = SmoothedClassifier(network, sigma=0.5, n=300)
    for favourite in (1, 3):
        network[-1].bias.data.copy_(100 * torch.eye(4)[favourite])
        assert smoothed(images).tolist() == [favourite] * 2


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "half"])
def test_the_deployed_module_runs_in_the_precision_that_was_certified_and_recorded(precision):
    network, seen = convnet(), []
    network[-1].register_forward_hook(lambda module, inputs, logits: seen.append(str(logits.dtype)))
    smoothed, images = SmoothedClassifier(network, sigma=0.5, n=100, precision=precision), torch.rand(1, 2, 4, 4)
    smoothed.certify(images, L2)
    certified_in = seen[-1]
    smoothed(images)
    assert certified_in == seen[-1] == f"torch.{smoothed.precision}" and precision in ("half", smoothed.precision)


class Awkward(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.conv, self.norm = quirk, nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2)
        self.norm.running_var.fill_(4)
        if quirk == "hook":
            self.norm.register_forward_hook(lambda module, inputs, output: -output)

    def forward(self, images):
        convolved = self.conv(images)
        out = self.norm(convolved)
        if self.quirk == "branch" and out.sum() > 1e9:
            out = -out
        out = self.conv(out) if self.quirk == "shared" else out + convolved if self.quirk == "skip" else out
        return out.view(images.size(0), -1) if self.quirk == "view" else out.flatten(1)


@pytest.mark.parametrize("quirk", ["none", "view", "branch", "shared", "skip", "hook"])
def test_speeding_a_network_up_keeps_its_logits(quirk):
    network, images = Awkward(quirk).eval(), torch.rand(7, 2, 4, 4)
    with torch.no_grad():
        runner = Runner(network, images, "float32")
        torch.testing.assert_close(runner(images), network(images))
    folded = not any(isinstance(module, nn.BatchNorm2d) for module in runner.network.modules())
    assert folded == (quirk in ("none", "view"))


def test_cohens_log_rounds_radii_down(tmp_path):
    rows = {"indices": torch.tensor([0, 20, 40]), "labels": torch.tensor([3, 7, 1])}
    prediction, radius = torch.tensor([3, ABSTAIN, 2]), torch.tensor([0.24999, 0, 1.2], dtype=torch.float64)
    write_cohen_log(tmp_path / "log", **rows, prediction=prediction, radius=radius, seconds=torch.tensor([15.5, 2, 61]))
    assert list(csv.reader((tmp_path / "log").read_text().splitlines(), delimiter="\t")) == [
        ["idx", "label", "predict", "radius", "correct", "time"],
        ["0", "3", "3", "0.249", "1", "0:00:15.500000"],
        ["20", "7", "-1", "0.0", "0", "0:00:02.000000"],
        ["40", "1", "2", "1.2", "0", "0:01:01.000000"],
    ]
    write_cohen_log(tmp_path / "log", **rows, prediction=prediction)
    assert (tmp_path / "log").read_text().startswith("idx\tlabel\tpredict\tcorrect\ttime\n")
