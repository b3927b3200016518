import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from robustlit.attacks import Victim, attack, first_layer, mistakes
from robustlit.attacks.aids import Aids
from robustlit.attacks.first_layer import QuickFirstLayer
from robustlit.data.imageset import Batch
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Threat


@pytest.mark.parametrize(
    ("options", "applies"),
    [
        ({"kernel_size": 4, "stride": 2, "padding": 1}, True),
        ({"kernel_size": (3, 2), "stride": (3, 1), "dilation": (1, 2), "padding": (0, 2), "bias": False}, True),
        ({"kernel_size": 3, "padding": 1, "padding_mode": "reflect"}, True),
        ({"kernel_size": 3, "padding": "same"}, False),
        ({"kernel_size": 3, "groups": 3}, False),
    ],
)
def test_values_and_gradients_are_those_of_torch(options, applies, monkeypatch):
    monkeypatch.setattr(first_layer, "_VALUES_AT_ONCE", 2000)
    layer, images = nn.Conv2d(3, 6, **options), torch.rand(5, 3, 11, 9, requires_grad=True)
    with QuickFirstLayer() as mode:
        actual = layer(images)
    expected = layer(images)
    assert mode.used == applies
    assert torch.equal(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.relu_().square().sum(), images) for out in (actual, expected)))


def test_a_network_that_recomputes_its_activations_is_attacked_alike(behind):
    network, images = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Flatten()), torch.rand(12, 1, 3, 3)
    recomputing = behind(nn.Identity(), lambda points: checkpoint(network, points, use_reentrant=False))
    recomputing.inner = network
    assert Aids(network, images).quick_first_layer
    assert not Aids(recomputing, images).quick_first_layer
    batch = Batch(images, network(images).argmax(dim=1), torch.arange(12))
    quick, plain = (
        attack(Victim(victim), batch, mistakes(batch.labels, 4), Threat(eps=0.1), AttackSettings(), seed=0).won
        for victim in (network, recomputing)
    )
    assert quick.any()
    assert torch.equal(quick, plain)
