import argparse
import copy
import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf
from torch import nn

from robustlit.models import Normalize, build_network, load_model
from robustlit.settings.model import ModelSettings


def prefixed(prefix, network):
    return {prefix + key: value for key, value in network.state_dict().items()}


def with_optimizer(net):
    optimizer = torch.optim.ASGD(net.parameters(), lr=0)
    net(torch.rand(2, 1, 8, 8)).sum().backward()
    optimizer.step()
    return {"model_state_dict": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}


LAYOUTS = {
    "bare": lambda net: net.state_dict(),
    "data parallel": lambda net: nn.DataParallel(copy.deepcopy(net)).state_dict(),
    "compiled, in parallel": lambda net: prefixed("module._orig_mod.", net),
    "under 'module'": lambda net: {"module": net.state_dict()},
    "with its optimizer": with_optimizer,
    "in a tuple": lambda net: (net.state_dict(), 3),
    "twice": lambda net: {"best": net.state_dict(), "last": net.state_dict()},
    "with a noise level": lambda net: {"net": net.state_dict(), "sigma": 0.25, "noise_std": 0.25, "loss_mean": 0.1},
    "without batch counts": lambda net: {k: v for k, v in net.state_dict().items() if "num_batches" not in k},
    "from Lightning": lambda net: {
        "state_dict": prefixed("model._orig_mod.", net) | prefixed("probe.", nn.Linear(2, 2)),
        "hyper_parameters": {"lr": 0.1, "normalize": True},
    },
    "from Lightning, at the top": lambda net: {"state_dict": net.state_dict() | {"criterion.weight": torch.ones(3)}},
    "with bookkeeping": lambda net: {
        "net": net.state_dict(),
        "args": argparse.Namespace(out=pathlib.Path("runs")),
        "config": OmegaConf.create({"lr": 0.1, "steps": [1, 2], "out": "${oc.env:HOME}"}),
        "best": np.float64(0.9),
        "curve": np.arange(3),
        "torch": torch.__version__,
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_state_dicts_load_as_people_save_them(layout, net, nets, save, load, images):
    loaded = load(save(LAYOUTS[layout](net)), factory=f"{nets}:same_net")
    assert torch.equal(loaded.network(images), net(images))


def test_safetensors_load_and_are_refused_when_cut_off(net, nets, tmp_path, load, refusal, images):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(prefixed("module.", net), path)
    assert torch.equal(load(path, factory=f"{nets}:Net").network(images), net(images))
    path.write_bytes(path.read_bytes()[:-4])
    assert "cut off" in refusal(path, factory=f"{nets}:Net")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_become_float32(dtype, net, nets, save, load, images):
    path = save(net.to(dtype).state_dict())
    assert torch.equal(load(path, factory=f"{nets}:Net").network(images), net.float()(images))


def test_weights_saved_on_a_gpu_load_without_one(net, nets, save, load, images, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        path = save(net.state_dict())
    assert b"cuda:3" in path.read_bytes()
    assert torch.equal(load(path, factory=f"{nets}:Net").network(images), net(images))


def test_the_user_chooses_between_different_weights(net, nets, save, load, refusal, images):
    average = copy.deepcopy(net)
    average.fc.bias.data += 1
    factory = f"{nets}:Net"
    path = save({"state_dict": net.state_dict(), "ema": prefixed("module.", average)})
    assert "model.key=ema or model.key=state_dict" in refusal(path, factory=factory)
    assert "did you mean 'ema'" in refusal(path, factory=factory, key="emma")
    assert torch.equal(load(path, factory=factory, key="ema").network(images), average(images))
    path = save(net.state_dict() | prefixed("teacher.", average))
    assert "model.key=. or model.key=teacher" in refusal(path, factory=factory)
    assert torch.equal(load(path, factory=factory, key=".").network(images), net(images))
    assert "two different entries" in refusal(save(net.state_dict() | prefixed("module.", average)), factory=factory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {k: v for k, v in state.items() if k != "bn.running_var"}, "'bn.running_var' is missing"),
        (lambda state: state | {"fc2.weight": torch.ones(3, 3)}, "no place for 'fc2.weight'"),
        (lambda state: state | {"fc.weight": state["fc.weight"].to(torch.int8)}, "needs floats"),
        (lambda state: state | {"fc.bias": [0.0] * 3}, "not a dense tensor"),
        (
            lambda state: {f"1.{k}": v for k, v in state.items()} | {"0.weight": torch.ones(1)},
            "no place for '0.weight'",
        ),
        (lambda state: nn.Linear(2, 2).state_dict(), "needs entries such as 'conv.weight'"),
    ],
)
def test_weights_that_fit_only_in_part_are_refused(change, message, net, nets, save, refusal):
    assert message in refusal(save(change(net.state_dict())), factory=f"{nets}:Net")


def test_a_deeper_network_is_not_cut_down_to_fit(save, refusal):
    deeper = build_network(ModelSettings(name="resnet32"), shape=(1, 8, 8), classes=2)
    assert "no place for 'layer1.3." in refusal(save(deeper.state_dict()), name="resnet20", classes=["a", "b"])


MEAN, STD = torch.tensor([0.25]), torch.tensor([0.5])
NORMALISED = {
    "first layer": lambda net: nn.Sequential(Normalize(MEAN, STD), net).state_dict(),
    "buffers": lambda net: {"state_dict": prefixed("model.", net) | {"pixel_mean": MEAN, "pixel_std": STD}},
    "a layer in front": lambda net: prefixed("model.", net) | prefixed("preprocess.", nn.Conv2d(1, 1, 1)),
    "mu and sigma": lambda net: net.state_dict() | {"mu": MEAN, "sigma": STD},
    "beside the weights": lambda net: {"model": net.state_dict(), "mean": np.array([0.25]), "std": np.array([0.5])},
    "hyperparameters": lambda net: {"state_dict": net.state_dict(), "hyper_parameters": {"mean": [0.25], "std": [0.5]}},
}


@pytest.mark.parametrize("layout", NORMALISED)
def test_a_saved_normalisation_is_never_dropped_silently(layout, net, nets, save, load, refusal, images):
    path, factory = save(NORMALISED[layout](net)), f"{nets}:Net"
    assert "a normalisation that the network lacks" in refusal(path, factory=factory)
    assert torch.equal(load(path, factory=factory, mean=0.25, std=0.5).network(images), net((images - 0.25) / 0.5))
    assert torch.equal(load(path, factory=factory, mean=0).network(images), net(images))


def test_the_refusal_gives_the_values_to_type(net, nets, save, refusal):
    path = save(NORMALISED["first layer"](net))
    assert "'model.mean=[0.25]' 'model.std=[0.5]'" in refusal(path, factory=f"{nets}:Net")


def test_a_built_in_network_takes_its_normalisation_from_the_file(save, load, refusal, images):
    network = build_network(ModelSettings(name="mlp"), shape=(1, 8, 8), classes=2, mean=MEAN, std=STD)
    path = save(network.state_dict())
    assert "model.factory" in refusal(path)
    assert torch.equal(load(path, name="mlp", classes=["a", "b"]).network(images), network(images))


def test_settings_describe_a_model_from_elsewhere(net, nets, save, load, refusal):
    path, factory = save(net.state_dict()), f"{nets}:same_net"
    loaded = load(path, factory=factory, classes=["x", "y", "z"], shape=(1, 8, 8), resize=10, interpolation="bicubic")
    assert (loaded.card.classes, loaded.card.shape) == (("x", "y", "z"), (1, 8, 8))
    assert (loaded.resize, loaded.interpolation) == (10, "bicubic")
    assert "3 logits, but there are 2 classes" in refusal(path, factory=factory, classes=["x", "y"])
    assert "cannot take 3x8x8" in refusal(path, factory=factory, shape=(3, 8, 8))


def test_the_published_network_has_its_published_error(real_data):
    path, settings = real_data / "wong-kolter-mnist.pth", ModelSettings(name="small_cnn")
    network = load_model(path, settings, shape=(1, 28, 28), classes=10).network
    with np.load(real_data / "mnist.npz") as mnist, torch.no_grad():
        logits = network(torch.from_numpy(mnist["x_test"]).view(-1, 1, 28, 28) / 255)
        assert (logits.argmax(dim=1).numpy() != mnist["y_test"]).sum() == 180
