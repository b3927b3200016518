import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from robustlit.attacks import mistakes
from robustlit.data.imageset import Batch


def problem_of(network, count, shape=(1, 4, 4), spread=1.0):
    """Random images, labelled by the network's own answers."""
    images = 0.5 + spread * (torch.rand(count, *shape) - 0.5)
    with torch.no_grad():
        logits = network(images)
    batch = Batch(images, logits.argmax(dim=1), torch.arange(count))
    return SimpleNamespace(network=network, batch=batch, wins=mistakes(batch.labels, logits.shape[1]))


@pytest.fixture
def linear():
    """A linear model, whose worst case is known exactly, with classes balanced around mid-grey."""

    def make(classes=5, count=40, scale=1.0, **options):
        layer = nn.Linear(16, classes)
        with torch.no_grad():
            layer.weight.normal_().mul_(scale)
            layer.bias.copy_(-0.5 * layer.weight.sum(dim=1))
        problem = problem_of(nn.Sequential(nn.Flatten(), layer).eval(), count, **options)
        problem.weight, problem.bias = layer.weight.detach().double(), layer.bias.detach().double()
        return problem

    return make


@pytest.fixture
def mlp():
    network = nn.Sequential(
        nn.Flatten(), nn.Linear(16, 32), nn.BatchNorm1d(32, momentum=1), nn.ReLU(), nn.Linear(32, 6)
    )
    network(torch.rand(200, 1, 4, 4))
    return problem_of(network.eval(), 24)


@pytest.fixture
def worst_margin():
    def worst(problem, threat):
        """(N,) the least lead of the label over any other class of a linear model; L2 without clipping only."""
        images, labels = problem.batch.images.flatten(1).double(), problem.batch.labels
        slopes = problem.weight[labels, None] - problem.weight
        leads = (slopes * images[:, None]).sum(dim=2) + problem.bias[labels, None] - problem.bias
        if threat.norm == "l2":
            leads -= threat.eps * slopes.norm(dim=2)
        else:
            lower, upper = (corner[:, None] - images[:, None] for corner in threat.box(images))
            leads += torch.minimum(slopes * lower, slopes * upper).sum(dim=2)
        return leads.masked_fill(~problem.wins, torch.inf).amin(dim=1)

    return worst


@pytest.fixture
def behind():
    """A network behind a function of its input, or with a function of its output."""

    class Behind(nn.Module):
        def __init__(self, network, before=lambda images: images, after=lambda logits: logits):
            super().__init__()
            self.network, self.before, self.after = network, before, after

        def forward(self, images):
            return self.after(self.network(self.before(images)))

    return Behind


@pytest.fixture(autouse=True)
def _cut_graphs():
    """Many of these networks have no gradients on purpose."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the network has no gradients")
        yield
