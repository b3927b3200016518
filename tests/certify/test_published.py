"""Each named method gives its published bound, here computed neuron by neuron with whole matrices."""

import pytest
import torch
from torch import nn

from robustlit.certify import make_engine
from robustlit.certify.lirpa_bridge import installed
from robustlit.threat import Threat

ENGINES = ["native", pytest.param("auto_lirpa", marks=pytest.mark.skipif(not installed(), reason="no auto_LiRPA"))]
SHAPE = (1, 3, 3)


def deep(kind):
    """Its last ReLUs add up others, so intervals call them stable, though the relaxed network goes below 0 there."""
    if kind == "dense":
        blocks = [nn.Sequential(nn.Flatten(), nn.Linear(9, 6)), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)]
    else:
        blocks = [nn.Conv2d(1, 2, 2, padding=1), nn.Conv2d(2, 3, 2), nn.Conv2d(3, 2, 2)]
        blocks += [nn.Sequential(nn.Flatten(), nn.Linear(8, 3))]
    network = nn.Sequential(*(layer for block in blocks for layer in (block, nn.ReLU())))[:-1].eval()
    for parameter in network.parameters():
        nn.init.normal_(parameter)
    network[4].weight.data.abs_()
    network[4].bias.data.fill_(0.01)
    return network


def matrices(network):
    """The weights and bias of each affine block."""
    found, zero = [], torch.zeros(1, *SHAPE)
    for block in network[::2]:
        bias = block(zero)
        weight = torch.autograd.functional.jacobian(block, zero).view(bias.numel(), -1)
        found.append((weight.double(), bias.detach().flatten().double()))
        zero = torch.zeros_like(bias)
    return found


def published(layers, image, threat, method):
    """Lower bounds of the last layer's outputs: Gowal et al., Zhang et al. (2018, 2020), and Wong and Kolter."""

    def least(depth, sign, backward):
        rows, constant = (sign * part for part in layers[depth])
        if depth and not backward:
            low, high = (end.relu() for end in ends[depth - 1])
            return constant + rows.clamp(min=0) @ low + rows.clamp(max=0) @ high
        for (weight, bias), (low, high) in zip(layers[:depth][::-1], ends[:depth][::-1], strict=True):
            chord = (high.relu() - low.relu()) / (high - low).clamp_min(1e-300)
            below = chord if method == "dual" else (high > -low).double()
            constant = constant + rows.clamp(max=0) @ (low.relu() - chord * low)
            rows = rows.clamp(min=0) * below + rows.clamp(max=0) * chord
            rows, constant = rows @ weight, constant + rows @ bias
        return constant + rows @ image - threat.eps * rows.norm(p=1 if threat.norm == "linf" else 2, dim=1)

    ends, hidden = [], method in ("dual", "crown")
    for depth in range(len(layers) - 1):
        ends.append((least(depth, 1, hidden), -least(depth, -1, hidden)))
    return least(len(layers) - 1, 1, method != "ibp")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", ["dense", "convolutional"])
@pytest.mark.parametrize("threat", [Threat(eps=0.15, clip=False), Threat(norm="l2", eps=0.4, clip=False)], ids=repr)
def test_named_methods_give_the_published_bounds(engine, kind, threat):
    network, images, reference = deep(kind), torch.rand(12, *SHAPE), torch.zeros(12, dtype=torch.long)
    *hidden, (weight, bias) = matrices(network)
    layers, bounder = [*hidden, (weight[0] - weight, bias[0] - bias)], make_engine(network, SHAPE, engine=engine)
    for method in ("ibp", "crown_ibp", "dual", "crown"):
        expected = torch.stack([published(layers, image.flatten().double(), threat, method) for image in images])
        in_training = bounder.margin_bounds(images, reference, threat, method=method)
        with torch.no_grad():
            certifying = bounder.margin_bounds(images, reference, threat, method=method)
        for found in (in_training, certifying):
            torch.testing.assert_close(found.double(), expected, atol=1e-3, rtol=1e-4)
