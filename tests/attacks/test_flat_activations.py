"""A monotone activation before a linear layer has an exact worst case: each unit at one end of its range."""

import warnings
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from robustlit.attacks import Victim, attack, mistakes, reach
from robustlit.data.imageset import Batch
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Threat

THREAT, WITHOUT_SQUARE = Threat(eps=0.05), AttackSettings(queries=0)


class Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return (z > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return 0 * gradient


def relu_pair(z):
    return 1 - (1 - z.relu()).relu()


def by_assignment(z):
    high = z > 0
    z[high], z[~high] = 1, 0
    return z


def scripted(z):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(nn.Hardtanh(0, 1), z)


ANYWHERE = {
    "relu pair": relu_pair,
    "relu difference": lambda z: z.relu() - (z - 1).relu(),
    "relu in place": lambda z: 1 - F.relu(1 - torch.relu_(z), inplace=True),
    "clamp": lambda z: z.clamp_(0, 1) * torch.ones(1).to(z),
    "relu6": nn.ReLU6(inplace=True),
    "minimum": lambda z: torch.min(torch.max(z, torch.zeros(1)), torch.ones(1)),
    "sigmoid": lambda z: (20 * z).sigmoid_(),
    "hardsigmoid": nn.Hardsigmoid(),
    "sign": torch.sign,
    "round": lambda z: (z / 100 + 0.5).round(),
    "integers": lambda z: (z / 100 + 1).long().float(),
    "threshold": nn.Threshold(0, -50),
    "where": lambda z: torch.where(z > 0, 1.0, 0.0),
    "clamp by where": lambda z: torch.where(z > 1, 1, torch.where(z < 0, 0, z)),
    "clamp by masks": lambda z: z * ((z > 0) & (z < 1)).float() + (z >= 1),
    "bytes": lambda z: (z / 100 + 1).byte().float(),
    "comparison": lambda z: (z >= 0).to(z.dtype),
    "assignment": by_assignment,
    "own backward": Step.apply,
    "checkpointed": lambda z: checkpoint(relu_pair, z, use_reentrant=False),
    "scripted": scripted(torch.zeros(2, 1, 4, 4)),
}
AT_THE_INPUT = {
    "numpy": lambda z: torch.from_numpy(np.clip(z.numpy(), 0, 1)),
    "table": lambda z: (torch.arange(201) > 100).float()[(z + 100).long()],
}


class Saturating(nn.Module):
    def __init__(self, activation, *, pooled=False, units=16, classes=4):
        super().__init__()
        self.activation, self.pool, self.last = activation, 1 + pooled, nn.Linear(units, classes, bias=False)
        self.register_buffer("mean", self.features(torch.rand(100, 1, 4 * self.pool, units * self.pool // 4)).mean(0))

    def features(self, images):
        return self.activation(100 * ((F.avg_pool2d(images, 2) if self.pool > 1 else images) - 0.5)).flatten(1)

    def forward(self, images):
        return self.last(self.features(images) - self.mean)


@torch.no_grad()
def problem_for(network, count=30):
    """Images, and the (N, K) classes that some point of the ball puts above the label."""
    images = 0.5 + 0.9 * (torch.rand(count, 1, 4, 4) - 0.5).repeat_interleave(network.pool, 2).repeat_interleave(
        network.pool, 3
    )
    labels = network(images).argmax(dim=1)
    slopes = network.last.weight[labels, None] - network.last.weight
    low, high = ((network.features(corner) - network.mean)[:, None] for corner in THREAT.box(images))
    return Batch(images, labels, torch.arange(count)), torch.minimum(slopes * low, slopes * high).sum(dim=2) < 0


@pytest.mark.parametrize(("name", "pooled"), [*product(ANYWHERE, (False, True)), *product(AT_THE_INPUT, [False])])
@pytest.mark.filterwarnings("error:on this network")
def test_the_default_suite_reaches_the_exact_answer(name, pooled):
    network = Saturating((ANYWHERE | AT_THE_INPUT)[name], pooled=pooled).eval()
    batch, beatable = problem_for(network)
    outcome = attack(Victim(network), batch, mistakes(batch.labels, 4), THREAT, WITHOUT_SQUARE, seed=0)
    assert 0 < beatable.any(dim=1).sum() < 30
    assert torch.equal(outcome.won, beatable.any(dim=1))


def binary_worlds(network, images, threat):
    """(N, K): the classes of all the patterns of eight thresholded pixels that lie within the ball."""
    flips = torch.tensor(list(product((False, True), repeat=8)))
    pixels = images.flatten(1)[:, None]
    points = torch.where(flips, torch.where(pixels > 0.5, 0.4999, 0.5001), pixels)
    moves = points - pixels
    inside = (moves.abs().amax(dim=2) if threat.norm == "linf" else moves.norm(dim=2)) <= threat.eps
    answers = network(points.view(-1, 1, 4, 2)).argmax(dim=1).view(len(images), -1)
    return (F.one_hot(answers, 5).bool() & inside[..., None]).any(dim=1)


@pytest.mark.parametrize("threat", [Threat(eps=0.15), Threat(norm="l2", eps=0.2)], ids=str)
def test_groups_and_pairs_come_near_brute_force(threat):
    network, images = Saturating(ANYWHERE["where"], units=8, classes=5).eval(), torch.rand(60, 1, 4, 2)
    batch = Batch(images, network(images).argmax(dim=1), torch.arange(60))
    possible = binary_worlds(network, images, threat) & (wrong := mistakes(batch.labels, 5))
    for goal in (wrong, wrong & (torch.arange(5) < 2)):
        won = attack(Victim(network), batch, goal, threat, WITHOUT_SQUARE, seed=0).won
        assert won.sum() >= 0.95 * (possible & goal).any(dim=1).sum() > 10
    assert reach(Victim(network), batch, wrong, threat, WITHOUT_SQUARE, seed=0).pairs.sum() >= 0.95 * possible.sum()


@pytest.mark.parametrize("threat", [THREAT, Threat(norm="l2", eps=0.08)], ids=str)
@pytest.mark.parametrize("pooled", [False, True])
def test_an_image_does_not_depend_on_its_batch(threat, pooled):
    network = Saturating(ANYWHERE["where"], pooled=pooled).eval()
    batch, _ = problem_for(network, 16)

    def run(part):
        return attack(Victim(network), part, mistakes(part.labels, 4), threat, WITHOUT_SQUARE, seed=0)

    whole, parts = run(batch), [run(batch.rows(rows)) for rows in (slice(1), slice(1, None))]
    assert whole.won.any()
    assert parts[0].by + parts[1].by == whole.by
    torch.testing.assert_close(torch.cat([part.examples for part in parts]), whole.examples)
