"""What is bounded is what runs. The faults here change nothing on any probe, so no comparison of values finds them."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.dlpack import from_dlpack, to_dlpack

from robustlit.certify import CASCADE, UnsupportedNetwork, Verifier, make_engine
from robustlit.certify.lirpa_bridge import installed
from robustlit.models.exported import network_of
from robustlit.threat import Threat

SHAPE, FAR = (2, 3, 3), 99
needs_lirpa = pytest.mark.skipif(not installed(), reason="auto_LiRPA is not installed")


class Layer(nn.Module):
    """Calls ``function(self, h)``, and gives ``h`` unless that returns a tensor."""

    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.log, self.count, self.cache = function, 0, [], itertools.count(), None
        self.register_buffer("memory", torch.ones(1))

    def forward(self, h):
        result = self.function(self, h)
        return result if isinstance(result, torch.Tensor) else h


def around(layer):
    body = nn.Sequential(nn.Conv2d(2, 4, 2), layer if isinstance(layer, nn.Module) else Layer(layer), nn.Flatten())
    return nn.Sequential(*body, nn.Linear(body(torch.rand(2, *SHAPE)).shape[1], 3)).eval()


def cap(array):
    np.minimum(array, FAR, out=array)


class Capped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clamp(max=FAR)

    @staticmethod
    def symbolic(graph, h):
        return graph.op("Identity", h)


def elsewhere(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def swallowing(_, h):
    try:
        return -h if h.max() > FAR else h
    except ValueError:
        return h


def counting(layer, h):
    layer.calls += 1
    return -h if layer.calls > 10_000 else h


def remembering(layer, h):
    shifted = h + layer.memory
    layer.memory = layer.memory + (h.detach() - FAR).relu().sum()
    return shifted


def borrowing(layer, h):
    layer.memory.numpy()[0] = 2
    doubled = h * layer.memory
    layer.memory.numpy()[0] = 1
    return doubled


REFUSED = {
    "data": (lambda _, h: [h.data.clamp_(max=FAR)], "clamp"),
    "new data": (lambda _, h: setattr(h, "data", h.data.clamp(max=FAR)), "clamp"),
    "view": (lambda _, h: [h.detach().view(-1).clamp_(max=FAR)], "another view"),
    "slice": (lambda _, h: h.data.__setitem__((slice(None), 0), h.data[:, 0].clamp(max=FAR)), "another view"),
    "out": (lambda _, h: [torch.clamp(h.data, max=FAR, out=h.data)], "clamp"),
    "copy": (lambda _, h: [h.data.copy_(h.clamp(max=FAR))], "clamp"),
    "set": (lambda _, h: [torch.empty(0).set_(h.data).clamp_(max=FAR)], "clamp"),
    "storage": (lambda _, h: [torch.empty(0).set_(h.untyped_storage()).clamp_(max=FAR)], "untyped_storage"),
    "numpy": (lambda _, h: cap(h.detach().numpy()), "numpy"),
    "dlpack": (lambda _, h: [from_dlpack(to_dlpack(h.data)).clamp_(max=FAR)], "outside PyTorch"),
    "address": (lambda _, h: cap(np.ctypeslib.as_array((ctypes.c_float * 4).from_address(h.data_ptr()))), "data_ptr"),
    "function": (lambda _, h: Capped.apply(h), "clamp"),
    "thread": (lambda _, h: h - elsewhere(lambda: (h.detach() - FAR).relu()), "out of sight"),
    "list": (lambda _, h: h + torch.tensor([(h.detach().max() - FAR).relu()]), "out of PyTorch"),
    "shape": (lambda _, h: h * (1 + len(h[h > FAR])), "shape"),
    "swallowed": (swallowing, "depends on the image"),
    "counter": (counting, "state between calls, in '1.calls'"),
    "log": (lambda layer, h: layer.log.append(0) or (-h if len(layer.log) > 10_000 else h), "'1.log'"),
    "iterator": (lambda layer, h: -h if next(layer.count) > 10_000 else h, "'1.count'"),
    "buffer": (lambda layer, h: -h if layer.memory.add_(1) > 10_000 else h, "state between calls"),
    "new buffer": (lambda layer, h: setattr(layer, "memory", layer.memory + 1) or h * (layer.memory < 1e4), "state"),
    "memory": (remembering, "state between calls"),
    "constant": (borrowing, "changes a constant"),
    "alone": (lambda _, h: h.relu() if len(h) == 1 else h, "size of the batch"),
    "mixing": (lambda _, h: h - 1e-9 * h.mean(dim=0), "mixes the images"),
    "place": (lambda _, h: h + 1e-9 * torch.arange(len(h)).view(-1, 1, 1, 1), "differently"),
    "gradients": (lambda _, h: h.relu() if h.requires_grad else h, "gradients"),
    "inference": (lambda _, h: h.relu() if torch.is_inference_mode_enabled() else h, "inference mode"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_capture_refuses_no_engine_takes(name):
    function, cause = REFUSED[name]
    for options in ({}, {"engine": "auto_lirpa", "training": True}):
        with pytest.raises(UnsupportedNetwork, match=cause):
            make_engine(around(function), SHAPE, **options)


def test_the_batch_that_is_certified_must_run_the_same_graph():
    verifier = Verifier(around(lambda _, h: h.clamp(min=0) if len(h) > 20 else h), SHAPE)
    with pytest.raises(UnsupportedNetwork, match="size of the batch"):
        verifier.certify(torch.rand(21, *SHAPE), Threat(eps=0.01))


def tallying(layer, h):
    layer.calls += 1
    layer.log.append(h.abs().mean())
    layer.cache = torch.full((4, 1, 1), 2.0) if layer.cache is None else layer.cache
    layer.cache.data = layer.cache.data.clamp(max=1.5)
    return h.relu() * layer.cache * layer.memory.clamp_(max=0.5).item()


def reusing(_, h):
    factor, total = torch.ones(1), torch.zeros_like(h)
    total += h * factor
    return total.add_(h.relu() * factor.mul_(-2))


def without_cudnn(_, h):
    with torch.backends.cudnn.flags(enabled=False):
        return h.relu()


MATRIX = torch.tensor([[0.5, -1.0], [2.0, 0.3]])
FOLLOWED = {
    "index": lambda _, h: h[:, [3, 0, 0]].relu(),
    "addcmul": lambda _, h: torch.addcmul(h, h.relu(), MATRIX, value=-2),
    "matrix on each side": lambda _, h: (MATRIX.expand(len(h), 2, 2).bmm(h[:, 0]).relu()).bmm(
        MATRIX.expand(len(h), 2, 2)
    ),
    "data": lambda _, h: [h.data.relu_()],
    "new data": lambda _, h: setattr(h, "data", h.data.relu()),
    "halves": lambda _, h: torch.cat([h[:, :2].data.relu_(), h[:, 2:]], dim=1),
    "chunk": lambda _, h: h.chunk(2, dim=1)[1].relu(),
    "tally": tallying,
    "reuse": reusing,
    "cudnn": without_cudnn,
    "tracing": lambda _, h: h if torch.jit.is_tracing() else h.relu(),
    "fixed noise": lambda _, h: (h + torch.randn(2, generator=torch.Generator().manual_seed(0))).relu(),
    "rows": lambda _, h: F.linear(h.permute(0, 2, 3, 1), torch.eye(4)[:3] - 0.3, torch.ones(3)).relu(),
    "numbers": lambda _, h: torch.stack([h.sum(dim=(1, 2, 3)).relu(), 2 * h[:, 0, 0, 0]], dim=1),
    "constants": lambda _, h: torch.cat([h, torch.ones_like(h)], dim=1) - h.mean(dim=(1, 2, 3), keepdim=True).relu(),
}


def assert_bounds_are_of(network, engine):
    """With a radius of 0 they are the network's margins, and with another they lie below those of sampled points."""
    images, reference = torch.rand(2, *SHAPE), torch.tensor([0, 0])
    for eps, methods in ((0, ["ibp"]), (0.1, CASCADE[:-1])):
        logits = network((images + eps * torch.randn(50, *images.shape).sign()).flatten(0, 1)).view(50, 2, -1)
        least = (logits[..., :1] - logits).amin(dim=0)
        for method in methods:
            gap = least - engine.margin_bounds(images, reference, Threat(eps=eps, clip=False), method=method)
            assert gap.min() > -1e-5 and (eps or gap.max() < 1e-5), method


@pytest.mark.parametrize("engine", ["native", pytest.param("auto_lirpa", marks=needs_lirpa)])
@pytest.mark.parametrize("name", FOLLOWED)
@torch.no_grad()
def test_what_can_be_followed_is_bounded_as_it_runs(name, engine):
    network = around(FOLLOWED[name])
    assert_bounds_are_of(network, make_engine(network, SHAPE, engine=engine))


@needs_lirpa
@pytest.mark.parametrize("layer", [partial(nn.GLU, 1), partial(nn.ConvTranspose2d, 4, 2, 2, stride=2)])
@torch.no_grad()
def test_gates_and_transposed_convolutions_are_bounded_by_auto_lirpa(layer):
    network = around(layer())
    assert_bounds_are_of(network, make_engine(network, SHAPE))


@needs_lirpa
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("form", ["script", "export"])
@torch.no_grad()
def test_programs_are_captured_too(form):
    network = around(nn.Tanh())
    if form == "script":
        program = torch.jit.script(network)
    else:
        program = network_of(torch.export.export(network, (torch.rand(3, *SHAPE),))).eval()
    verifier = Verifier(program, SHAPE)
    assert_bounds_are_of(network, verifier.engine)
    assert verifier.certify(torch.rand(4, *SHAPE), Threat(eps=1e-5)).certified.all()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: Layer(lambda _, x: x + (x - 0.5).relu() - 0.6), (1, 7, 7)),  # 49 * (1 / 49) is below 1
        (lambda: nn.Conv2d(3, 4, (4, 1), (1, 2), (2, 1), (1, 2)), (3, 2, 1)),  # it sees only padding
    ],
)
def test_odd_shapes_are_certified(layer, shape):
    body, images = nn.Sequential(layer(), nn.ReLU(), nn.Flatten()), torch.rand(2, *shape)
    network = nn.Sequential(body, nn.Linear(body(images).shape[1], 3))
    assert Verifier(network, shape, method="crown").certify(images, Threat(eps=1e-5)).certified.all()
    for method in CASCADE[:-1]:
        bounds = make_engine(network, shape, engine="native", training=True).propagate(images, Threat(eps=0.1))
        bounds.margins(torch.tensor([0, 1]), method=method).sum().backward()


class Adapting(nn.Module):
    """Batch norm's output is dropped, and the mean that it wrote matters only far from the probes."""

    def forward(self, images):
        pixels, mean = images.flatten(1), torch.zeros(2)
        nn.functional.batch_norm(torch.cat([pixels, pixels]), mean, torch.ones(2), training=True, momentum=1.0)
        return pixels - 99 * (mean - 1.2).relu()


def test_batch_norms_write_to_its_running_statistics_is_seen():
    with pytest.raises(UnsupportedNetwork, match="running statistics"):
        Verifier(Adapting(), (1, 1, 2))


@pytest.mark.parametrize("engine", ["native", pytest.param("auto_lirpa", marks=needs_lirpa)])
@pytest.mark.parametrize(
    "layer", [nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"), nn.CircularPad2d((2, 0, 0, 1))]
)
def test_circular_padding_is_bounded_exactly_in_a_linear_network(layer, engine):
    network, image = around(layer), torch.rand(1, *SHAPE, requires_grad=True)
    margin = network(image)[0, 0] - network(image)[0, 1]
    least = margin - 0.1 * torch.autograd.grad(margin, image)[0].abs().sum()
    bounds = Verifier(network, SHAPE, engine=engine).engine.margin_bounds(
        image.detach(), torch.tensor([0]), Threat(eps=0.1, clip=False), method="crown"
    )
    assert bounds[0, 1].item() == pytest.approx(least.item(), abs=1e-4)
