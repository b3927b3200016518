"""A draw is seen even where it all but never changes the logits, and smoothing counts only independent votes."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from robustlit.certify import SmoothedClassifier, UnsupportedNetwork, Verifier
from robustlit.certify.smoothing.runner import Runner
from robustlit.errors import InputError
from robustlit.modes import seeded_globally
from robustlit.randomness import global_states, randomness_of
from robustlit.threat import Threat

CPU, GENERATOR = torch.device("cpu"), np.random.default_rng(0)
THREAT = Threat(norm="l2", eps=0.1)


class Plane(nn.Module):
    """Class 0 where four pixels average over a half, plus ``noise(images)``."""

    def __init__(self, noise):
        super().__init__()
        self.noise = noise

    def forward(self, images):
        lead = 2 * (images.flatten(1).mean(dim=1) - 0.5) + self.noise(images)
        return torch.stack([lead, -lead], dim=1)


def at_distance(*distances):
    return (0.5 + torch.tensor(distances) / 2).view(-1, 1, 1, 1).expand(-1, 1, 2, 2)


def forked():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(())


DRAWS = {
    "torch": partial(torch.rand, ()),
    "torch private": partial(torch.rand, (), generator=torch.Generator()),
    "torch forked": forked,
    "Python": random.random,
    "Python private": partial(random.Random(0).random),
    "Python on the spot": lambda: random.Random().random(),
    "system": random.SystemRandom().random,
    "NumPy": np.random.rand,
    "NumPy legacy": np.random.RandomState(0).rand,
    "NumPy global": lambda: GENERATOR.random(),
    "system seeds NumPy": lambda: np.random.default_rng().random(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_rare_draw_that_a_batch_shares_is_refused(name):
    network, cause = Plane(lambda _: 9.0 * (DRAWS[name]() < 1e-9)), f"random numbers from .*{name.split()[0]}"
    before = global_states(CPU), GENERATOR.bit_generator.state
    with pytest.raises(UnsupportedNetwork, match=cause):
        Verifier(network, (1, 2, 2))
    assert (global_states(CPU), GENERATOR.bit_generator.state) == before
    with pytest.raises(InputError, match=cause):
        SmoothedClassifier(network, sigma=0.25).certify(at_distance(0.2), THREAT)


def test_a_seed_that_is_fixed_in_the_network_makes_a_constant():
    fixed = Plane(lambda _: random.Random(1).random() + np.random.default_rng(1).random())
    assert randomness_of(fixed, at_distance(0)) is None


@pytest.mark.parametrize(
    "noise",
    [
        lambda images: torch.randn(len(images))[0],
        lambda images: torch.randn(len(images)) + torch.randn(()),
        lambda images: torch.randn(len(images)) + random.random(),
    ],
)
def test_a_shared_draw_is_found_among_those_for_each_image(noise):
    with pytest.raises(InputError, match="share"):
        SmoothedClassifier(Plane(noise), sigma=0.25).certify(at_distance(0.2), THREAT)


@pytest.mark.parametrize(
    ("noise", "packed"),
    [
        (lambda images: 0.25 * torch.randn(len(images)), True),
        (lambda images: 0.25 * torch.from_numpy(np.random.randn(len(images))), False),
        (lambda images: 0.25 * torch.stack([torch.randn(()) for _ in images]), False),
    ],
)
def test_draws_for_each_image_give_the_right_radius_again_and_again(noise, packed):
    """The two noises add up to a deviation of 0.25 * sqrt(2), which shrinks the radius by that root."""
    images, states = at_distance(0.1, 0.4), global_states(CPU)
    smoothed = SmoothedClassifier(Plane(noise), sigma=0.25, n=2_000, stop_early=False)
    radius = smoothed.certify(images, THREAT).radius
    assert (torch.tensor([0.1, 0.4]) / 2**0.5 - radius).tolist() == pytest.approx([0.03, 0.03], abs=0.03)
    assert global_states(CPU) == states and Runner(smoothed.network, images, "float32").shares_draws != packed
    with seeded_globally(1, CPU):
        assert torch.equal(smoothed.certify(images, THREAT).radius, radius)


OWN, OWN_TORCH = random.Random(0), torch.Generator()


@pytest.mark.parametrize(
    ("coin", "beside"),
    [
        (lambda: random.choice([-99, 99]), lambda _: 0),
        (lambda: OWN.choice([-99, 99]), lambda _: 0),
        (lambda: 1e4 * GENERATOR.normal(), lambda _: 0),
        (lambda: 1e4 * torch.randn((), generator=OWN_TORCH), lambda _: 0),
        (lambda: 1e4 * torch.randn(()), lambda images: torch.randn(len(images))),
    ],
)
def test_a_draw_on_only_some_images_gets_a_call_for_each_vote(coin, beside):
    """Far from the probes, a coin that is tossed once a call decides the class, so nothing can be certified."""
    network = Plane(lambda images: beside(images) + (coin() if images.max() > 9 else 0))
    smoothed = SmoothedClassifier(network, sigma=0.25, n=300, stop_early=False)
    assert not smoothed.certify(at_distance(*[20] * 20), THREAT).certified.any()


def test_state_and_batch_statistics_are_refused():
    calls, tally = [], torch.zeros(())
    for noise, cause in [
        (lambda _: calls.append(0) or 9.0 * (len(calls) > 1_000), "'calls'"),
        (lambda _: 9.0 * (tally.add_(1) > 1_000), "call to call"),
        (lambda images: images.mean(), "rest of its batch"),
        (lambda images: 0 * images.max().item() + 9.0 * (tally.add_(1) > 1_000), "call to call"),
        (lambda images: torch.randn(len(images)) + 9.0 * (tally.add_(1) > 1_000), "call to call"),
        (lambda images: torch.randn(len(images)) + images.mean(), "rest of its batch"),
        (lambda images: torch.from_numpy(GENERATOR.normal(size=len(images))) + images.mean(), "rest of its batch"),
    ]:
        with pytest.raises(InputError, match=cause):
            SmoothedClassifier(Plane(noise), sigma=0.25).certify(at_distance(0.2), THREAT)


def test_a_buffer_that_is_filled_with_new_noise_is_no_state():
    buffer = torch.zeros(0)
    smoothed = SmoothedClassifier(Plane(lambda x: buffer.resize_(len(x)).normal_().mul_(0.01)), sigma=0.25, n=300)
    assert smoothed.certify(at_distance(1.0), THREAT).certified.all()


class Capped(nn.Module):
    def forward(self, features):
        features.data = features.data.clamp(max=50)
        return features


def test_speeding_a_network_up_drops_no_write():
    network = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), Capped(), nn.Flatten()).eval()
    images = 1e3 * torch.randn(4, 1, 2, 2)
    with torch.no_grad():
        torch.testing.assert_close(Runner(network, images, "float32")(images), network(images))
