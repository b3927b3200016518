"""cuDNN's and cuBLAS's kernels against the CPU's, and against float64."""

from copy import deepcopy

import pytest
import torch

from robustlit.certify import CASCADE, as_deployed, make_engine
from robustlit.models import build_network
from robustlit.settings.model import ModelSettings
from robustlit.threat import Threat

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = "cuda"
REFERENCE = torch.tensor([0, 3, 1])


def bound(network, images, threat, method):
    with as_deployed(network.to(images)):
        engine = make_engine(network, images.shape[1:], engine="native")
        return engine.margin_bounds(images, REFERENCE.to(images.device), threat, method=method).cpu()


@pytest.mark.parametrize("threat", [Threat(eps=0.03), Threat(norm="l2", eps=0.25)], ids=repr)
def test_bounds_are_those_of_the_cpu(any_network, pictures, threat, least_margins):
    reached = least_margins(any_network, pictures, REFERENCE, threat)
    for method in CASCADE[:-1]:
        here, there = (bound(any_network, images, threat, method) for images in (pictures, pictures.to(GPU)))
        torch.testing.assert_close(there, here, atol=1e-4, rtol=1e-4)
    assert (bound(any_network, pictures.to(GPU), threat, "alpha_crown") <= reached + 1e-5).all()


@pytest.mark.parametrize("method", CASCADE[:-1])
def test_training_gradients_are_those_of_the_cpu(any_network, pictures, method):
    seen = []
    for module in any_network.modules():
        module.training = isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d)
    for device in ("cpu", GPU):
        network, images = deepcopy(any_network).to(device, torch.float64), pictures.to(device, torch.float64)
        engine = make_engine(network, images.shape[1:], engine="native", training=True)
        margins = engine.propagate(images, Threat(eps=0.02)).margins(REFERENCE.to(device), method=method)
        seen.append([margins, *torch.autograd.grad(margins.sum(), list(network.parameters()))])
    torch.testing.assert_close(*seen, check_device=False)


@pytest.mark.parametrize("name", ["mlp", "small_cnn", "large_cnn", "cnn7", "resnet20"])
@pytest.mark.parametrize("count", [1, 256])
@pytest.mark.parametrize("tuned", [False, True])
def test_the_allowance_for_rounding_covers_whichever_kernels_run(name, count, tuned, monkeypatch):
    """cuDNN chooses among Winograd, FFT and direct convolutions by size, or with ``benchmark`` by trial."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", tuned)
    shape, reference = (3, 32, 32), torch.zeros(count, dtype=torch.long, device=GPU)
    network = build_network(ModelSettings(name=name), shape=shape, classes=10).to(GPU)
    images = (torch.rand(count, *shape, device=GPU) * 3 - 2).clamp(0, 1)
    with as_deployed(network):
        logits, exact = network(images), deepcopy(network).double()(images.double())
        engine = make_engine(network, shape, engine="native")
        error = engine.rounding_error(images, logits)
        assert ((logits - exact).abs() <= error).all()
        for method in ("ibp", "crown_ibp"):
            bounds = engine.margin_bounds(images, reference, Threat(eps=0), method=method)
            assert (bounds - (exact[:, :1] - exact) <= error[:, :1] + error).all(), method
