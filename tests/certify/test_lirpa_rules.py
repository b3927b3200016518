"""Which of auto_LiRPA's rules may stand behind a certificate. On two pixels, a grid gives the true least margin."""

import pytest
import torch
from torch import nn

from robustlit.certify import CASCADE, UnsupportedNetwork, make_engine
from robustlit.certify.lirpa_bridge import installed
from robustlit.threat import Threat

pytestmark = pytest.mark.skipif(not installed(), reason="auto_LiRPA is not installed")

TRUSTED = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": nn.functional.silu,
    "leaky": nn.functional.leaky_relu,
    "abs": torch.abs,
    "square": lambda x: x * x,
    "product": lambda x: x * x.sum(dim=1, keepdim=True),
    "exp": torch.exp,
    "sin": torch.sin,
    "cos": torch.cos,
    "atan": torch.atan,
    "halved": lambda x: x.relu() / 2,
}
REFUSED = {
    "softsign": lambda x: x / (1 + x.abs()),
    "root": lambda x: (x.relu() + 0.1).sqrt(),
    "reciprocal": lambda x: 1 / (x.relu() + 0.1),
    "log": lambda x: (x.relu() + 0.1).log(),
    "power": lambda x: x**2,
    "steep_leak": lambda x: nn.functional.leaky_relu(x, 3.0),
    "whole_part": lambda x: x.long().float(),
    "batch_mean": lambda x: x - x.mean(dim=0, keepdim=True),
}


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.last = function, nn.Linear(2, 2), nn.Linear(2, 2)
        self.first.weight.data *= 6

    def forward(self, images):
        return self.last(self.function(self.first(images.flatten(1))))


@pytest.mark.parametrize("name", TRUSTED)
@torch.no_grad()
def test_trusted_rules_hold_on_every_point(name):
    network, images, reference = Around(TRUSTED[name]).eval(), torch.rand(6, 1, 1, 2), torch.arange(6) % 2
    engine, grid = make_engine(network, (1, 1, 2), engine="auto_lirpa"), torch.linspace(-1, 1, 61)
    for eps in (0.03, 0.5):
        logits = network((images.view(6, 1, 2) + eps * torch.cartesian_prod(grid, grid)).view(-1, 2)).view(6, -1, 2)
        least = (logits.take_along_dim(reference.view(6, 1, 1), dim=2) - logits).amin(dim=1)
        for method in CASCADE[:-1]:
            lower = engine.margin_bounds(images, reference, Threat(eps=eps, clip=False), method=method)
            assert (lower <= least + 1e-4 * logits.abs().max()).all(), method


@pytest.mark.parametrize("name", REFUSED)
def test_other_rules_are_refused(name):
    with pytest.raises(UnsupportedNetwork, match="auto_LiRPA"):
        make_engine(Around(REFUSED[name]), (1, 1, 2))
