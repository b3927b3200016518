import subprocess
import sys

import pytest
import torch
from torch import nn

from robustlit.errors import InputError
from robustlit.models import NETWORKS, Normalize, build_network, check_network, import_function, weights_digest
from robustlit.models.architectures import ARCHITECTURES
from robustlit.settings.model import ModelSettings


def test_every_listed_network_exists():
    assert list(NETWORKS) == list(ARCHITECTURES)


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_take_any_shape_and_can_be_traced(name):
    network = build_network(ModelSettings(name=name), shape=(2, 9, 14), classes=7).eval()
    images = torch.rand(2, 2, 9, 14)
    assert isinstance(network[0], Normalize)
    assert network(images).shape == (2, 7)
    assert torch.equal(torch.fx.symbolic_trace(network)(images), network(images))


@pytest.mark.parametrize(("depth", "millions"), [(20, 0.27), (32, 0.46), (56, 0.85), (110, 1.7)])
def test_resnets_have_the_depth_and_size_in_table_6_of_he_et_al(depth, millions):
    network = build_network(ModelSettings(name=f"resnet{depth}"), shape=(3, 32, 32), classes=10)
    weighted = [name for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    assert sum("downsample" not in name for name in weighted) == depth
    assert sum(p.numel() for p in network.parameters()) / 1e6 == pytest.approx(millions, rel=0.02)


def test_settings_override_the_statistics_of_the_data():
    data = {"shape": (3, 4, 4), "classes": 2, "mean": [0.1, 0.2, 0.3], "std": [0.5, 0.0, 0.25]}
    white = torch.ones(1, 3, 4, 4)
    assert build_network(ModelSettings(), **data)[0](white)[0, :, 0, 0].tolist() == pytest.approx([1.8, 0.8, 2.8])
    assert build_network(ModelSettings(mean=0.5, std=0.25), **data)[0](white).unique().tolist() == [2]
    with pytest.raises(InputError, match=r"model\.mean has 2 values"):
        build_network(ModelSettings(mean=(0.5, 0.5)), **data)


def test_a_factory_is_left_as_it_is_unless_the_settings_normalise(nets, images):
    data = {"shape": (1, 8, 8), "classes": 6, "mean": [0.3], "std": [0.2]}
    plain = build_network(ModelSettings(factory=f"{nets}:Net"), **data)
    assert type(plain).__name__ == "Net"
    assert plain.fc.out_features == 6
    wrapped = build_network(ModelSettings(factory=f"{nets}:same_net", mean=0.5), **data).eval()
    assert torch.equal(wrapped(images), wrapped.body(images - 0.5))


def test_functions_are_found_in_modules_and_in_files_of_the_same_name(tmp_path):
    assert import_function("torch.nn:Linear") is nn.Linear
    for word in ("one", "two"):
        (tmp_path / word).mkdir()
        (tmp_path / word / f"neighbour_{word}.py").write_text(f"WORD = {word!r}")
        (tmp_path / word / "json.py").write_text(f"from neighbour_{word} import WORD\ndef make(): return WORD")
        assert import_function(f"{tmp_path / word / 'json.py'}:make")() == word


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def maker(): ...", "did you mean 'maker'"),
        ("def make(: ...", "SyntaxError"),
        ("raise SystemExit(2)", "SystemExit"),
        ("make = 3", "not a function"),
        ("def make(): return {}", "returned dict"),
        ("def make(width): ...", "width"),
        ("import torch\nmake = torch.nn.ReLU()", "is a network"),
    ],
)
def test_a_faulty_factory_is_named(tmp_path, code, message):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(InputError, match=message):
        build_network(ModelSettings(factory=f"{tmp_path / 'mine.py'}:make"), shape=(1, 8, 8), classes=2)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"name": "resnet101"}, "did you mean 'resnet110'"),
        ({"mean": [125.3, 123.0, 113.9]}, "divide by 255"),
        ({"std": 0}, "std"),
        ({"classes": ["cat", "cat"]}, "twice"),
        ({"shape": [3, 224, 224], "resize": 200}, "smaller than the crop"),
        ({"shape": [4096, 4096, 4096]}, "limit"),
    ],
)
def test_bad_settings_are_refused(tree, message):
    with pytest.raises(InputError, match=message):
        ModelSettings.parse(tree)


def test_settings_import_no_torch():
    code = "import sys, robustlit.settings.model; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images.flatten(1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x, x), "returns tuple"),
        (lambda x: x.argmax(1), r"\(N, K\) logits"),
        (lambda x: x.squeeze(), "batch of 1"),
        (lambda x: x[:, :1], "one logit"),
        (lambda x: x[:, :3], "3 logits, but there are 4 classes"),
        (lambda x: (x - 2).log(), "NaN"),
        (lambda x: x @ torch.ones(5, 4), "cannot take 1x2x2 images"),
        (lambda x: x.sub_(0.5), "in place"),
        (lambda x: x - x.mean(0), "other images in its batch"),
    ],
)
def test_networks_that_would_give_meaningless_figures_are_refused(function, message):
    with pytest.raises(InputError, match=message):
        check_network(Function(function), (1, 2, 2), 4)


def test_checking_leaves_no_trace(net):
    network = nn.Sequential(net.train(), Function(lambda x: x + torch.randn_like(x)))
    net.conv.eval()
    digest, random_state = weights_digest(network), torch.get_rng_state()
    assert check_network(network, (1, 8, 8)) == 3
    assert (weights_digest(network), net.bn.training, net.conv.training) == (digest, True, False)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_digest_follows_buffers_but_not_memory_layout(net):
    before = weights_digest(net)
    assert weights_digest(net.to(memory_format=torch.channels_last)) == before
    net.bn.running_var[0] += 1e-6
    assert weights_digest(net) != before
