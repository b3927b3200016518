"""Which of auto_LiRPA's rules may stand behind a certificate. On two pixels, a grid gives the true least margin."""

import pytest
import torch
from torch import nn

from robustlit.certify import CASCADE, UnsupportedNetwork, Verifier, make_engine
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
    "power": lambda x: x**2,
    "gelu": nn.GELU("tanh"),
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
    "cube": lambda x: x**3,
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


ENDS = [(-941, 941), (-3, 700), (-2e4, 0.5), (600, 9e3), (-4e3, -501), (0, 60), (3462, 3462.001), (1e-7, 2e-7), (-1, 2)]


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "silu", "atan", "sin", "cos", "exp"])
def test_lines_hold_on_wide_narrow_and_distant_intervals(name):
    """The margins are ``±(f(z) - k z)``, so any line that crosses the curve shows. Training uses the same lines."""
    function, reference = TRUSTED[name], torch.zeros(1, dtype=torch.long)
    network = Around(lambda z: torch.cat([function(z[:, :1]), z[:, 1:]], dim=1)).eval()
    network.last = nn.Linear(2, 15, bias=False).eval()
    engine, image = make_engine(network, (1, 1, 2), training=True), torch.zeros(1, 1, 1, 2)
    for low, high in [ends for ends in ENDS if name != "exp" or ends[1] < 80]:
        z = torch.cat([torch.linspace(low, high, 200_001), torch.linspace(-9, 9, 2001).clamp(low, high)]).double()
        rise = (function(z).max() - function(z).min()) / (high - low)
        rows = torch.tensor([[-sign, sign * k * rise] for sign in (1, -1) for k in (-1, 0, 0.5, 1, 2, 4, 30)])
        network.first.weight.data = torch.tensor([[high - low, 0.0]] * 2)
        network.first.bias.data = torch.full((2,), (high + low) / 2)
        network.last.weight.data = torch.cat([torch.zeros(1, 2), rows]).float()
        terms = -rows.double()[:, :, None] * torch.stack([function(z), z])
        least, rounding = terms.sum(dim=1).amin(dim=1), 1e-5 * terms.abs().amax(dim=(1, 2))
        rounding += 1e-30 + 1e-6 * abs(low) * (high - low < 1)  # float32 cannot hold the ends
        for method in ("ibp", "crown_ibp", "crown"):
            lower = engine.propagate(image, Threat(eps=0.5, clip=False)).margins(reference, method=method)[0, 1:]
            assert (lower <= least + rounding).all(), (low, high, method)
            assert all(part.isfinite().all() for part in torch.autograd.grad(lower.sum(), network.first.parameters()))


def test_a_vast_interval_does_not_swallow_the_bias():
    """exp(z) - 3 changes sign in every ball, though beside e^z for the largest z, the 3 is lost in rounding."""
    network, images = Around(torch.exp).eval(), torch.rand(200, 1, 1, 2) * 0.4 + 0.3
    network.first.load_state_dict({"weight": torch.tensor([[60.0, 0], [41, 0]]), "bias": torch.tensor([-17.0, -12])})
    network.last.load_state_dict({"weight": torch.tensor([[0.7, 0.3], [0, 0]]), "bias": torch.tensor([-3.0, 0])})
    assert not Verifier(network, (1, 1, 2), method="ibp").certify(images, Threat(eps=0.45)).certified.any()


@pytest.mark.parametrize("activation", [nn.Tanh, nn.LeakyReLU])
@torch.no_grad()
def test_alpha_crown_runs_on_convolutions_with_other_activations(pictures, least_margins, activation):
    layers = [nn.Conv2d(2, 2, (4, 3), (3, 2)), activation(), nn.Conv2d(2, 2, 2), activation(), nn.Flatten()]
    network, reference, threat = nn.Sequential(*layers, nn.Linear(4, 3)).eval(), torch.tensor([0]), Threat(eps=0.3)
    engine = make_engine(network, (2, 8, 8))
    plain, tuned = (engine.margin_bounds(pictures[:1], reference, threat, method=name) for name in CASCADE[-2:])
    with torch.enable_grad():
        assert (plain <= tuned + 1e-5).all() and (
            tuned <= least_margins(network, pictures[:1], reference, threat)
        ).all()


@pytest.mark.parametrize("name", ["sin", "cos"])
@pytest.mark.parametrize("width", [1e16, 1e18, 1e22])
def test_a_wave_keeps_its_height_on_a_vast_interval(name, width):
    network = Around(TRUSTED[name]).eval()
    network.first.weight.data, network.first.bias.data = 2 * width * torch.eye(2), torch.zeros(2)
    network.last.weight.data, network.last.bias.data = torch.tensor([[1.0, 0], [0, 0]]), torch.zeros(2)
    engine, images = make_engine(network, (1, 1, 2)), torch.zeros(2, 1, 1, 2)
    for method in CASCADE:
        lower = engine.margin_bounds(images, torch.arange(2), Threat(eps=0.5, clip=False), method=method)
        assert (lower.amin(dim=1) <= -1).all(), method


@pytest.mark.parametrize("name", ["abs", "leaky", "square", "product", "silu", "halved"])
@torch.no_grad()
def test_an_overflow_in_one_image_leaves_the_bounds_of_the_others(name):
    """Only the second image's ball reaches 1e39."""
    network = Around(lambda z: TRUSTED[name](torch.cat([1e37 * z[:, :1].relu(), z[:, 1:]], dim=1))).eval()
    network.first.load_state_dict({"weight": torch.tensor([[400.0, 0], [0, 20]]), "bias": torch.tensor([-400.0, -10])})
    network.last.load_state_dict({"weight": torch.tensor([[0.0, 0], [1, 1]]), "bias": torch.tensor([1.0, 0])})
    images, threat = torch.tensor([[0.1, 0.5], [1, 0.5]]).view(2, 1, 1, 2), Threat(eps=0.25, clip=False)
    engine, reference = make_engine(network, (1, 1, 2)), torch.zeros(2, dtype=torch.long)
    alone, together = (engine.margin_bounds(images[:n], reference[:n], threat, method="crown_ibp") for n in (1, 2))
    torch.testing.assert_close(together[:1], alone)
    assert network(images + 0.25).argmax(dim=1)[0] == 1 and not (together[:, 1] > 0).any()


@pytest.mark.parametrize("method", CASCADE[:3])
def test_max_pooling_hides_no_overflow(method):
    """One channel overflows float32 beside a black image, and the other changes the class."""
    layers = [nn.Conv2d(inputs, outputs, 1, bias=False) for inputs, outputs in ((1, 2), (2, 2), (2, 1))]
    network = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1, 2)).eval()
    for layer, weight in zip(layers, ([[1e30], [20]], [[1e30, 0], [0, 1]], [[0.0, 1]]), strict=True):
        layer.weight.data = torch.tensor(weight)[:, :, None, None]
    network[-1].load_state_dict({"weight": torch.tensor([[0.0], [1]]), "bias": torch.tensor([1.0, 0])})
    images, verifier = torch.zeros(1, 1, 2, 2), Verifier(network, (1, 2, 2), method=method, engine="auto_lirpa")
    assert not verifier.certify(images, Threat(eps=0.25)).certified.any()
    assert network.double()(torch.cat([images, images + 0.1]).double()).argmax(dim=1).tolist() == [0, 1]
