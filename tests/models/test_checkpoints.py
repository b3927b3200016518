import hashlib
import pathlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from robustlit.errors import InputError
from robustlit.models import Card, build_network, read_card, reading
from robustlit.settings.model import ModelSettings
from robustlit.threat import Threat


def trained(**settings):
    """A network and its checkpoint."""
    model = ModelSettings(**settings)
    network = build_network(model, shape=(1, 8, 8), classes=3, mean=[0.3], std=[0.2])
    network(torch.rand(8, 1, 8, 8))
    card = Card(model=model, shape=(1, 8, 8), classes=("a", "b", "c"), threat=Threat(eps=0.1))
    state = {f"network.{key}": value for key, value in network.state_dict().items()}
    return network.eval(), {"state_dict": state, "global_step": 7, "robustlit": card.model_dump(mode="json")}


@pytest.mark.parametrize("name", [None, "resnet20"])
def test_a_built_in_network_needs_nothing_else(name, save, load, images):
    network, checkpoint = trained(name=name)
    path = save(checkpoint)
    random_state = torch.get_rng_state()
    loaded = load(path)
    assert torch.equal(loaded.network(images), network(images))
    assert (loaded.step, loaded.card.classes, loaded.card.threat.eps, loaded.notes) == (7, ("a", "b", "c"), 0.1, ())
    assert loaded.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert read_card(path) == loaded.card
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("normalisation", [{}, {"mean": 0.5, "std": 0.1}])
def test_any_factory_that_fits_will_do(normalisation, nets, save, load, refusal, images):
    network, checkpoint = trained(factory=f"{nets}:Net", **normalisation)
    path = save(checkpoint)
    for repeated in ({}, normalisation):
        assert torch.equal(load(path, factory=f"{nets}:same_net", **repeated).network(images), network(images))
    assert "has shape (3, 144), where the network needs (5, 144)" in refusal(path, factory=f"{nets}:wide")
    assert "another normalisation" in refusal(path, factory=f"{nets}:Net", mean=0.4)


def test_a_checkpoint_of_format_1_stays_readable(load):
    """Written by a real training run. Never regenerate it: add another for a new format."""
    path = pathlib.Path(__file__).with_name("format1.ckpt")
    saved = {key.removeprefix("network."): v for key, v in torch.load(path, weights_only=True)["state_dict"].items()}
    images = torch.rand(4, 1, 4, 4)
    x = (images - 0.5) / 0.25
    for layer in "02":
        x = F.conv2d(x, saved[f"{layer}.weight"], saved[f"{layer}.bias"], stride=2, padding=1).relu()
    x = F.linear(x.flatten(1), saved["5.weight"], saved["5.bias"]).relu()
    loaded = load(path)
    torch.testing.assert_close(loaded.network(images), F.linear(x, saved["7.weight"], saved["7.bias"]))
    assert (loaded.card.method, loaded.card.threat, loaded.step) == ("standard", Threat(eps=0.1), 2)
    assert (loaded.card.classes, loaded.card.shape) == (("dark", "light"), (1, 4, 4))


def test_a_checkpoint_can_neither_import_code_nor_grant_trust(tmp_path, save, refusal, monkeypatch):
    marker = tmp_path / "imported"
    (tmp_path / "named.py").write_text(f"open({str(marker)!r}, 'w').close()")
    monkeypatch.setenv("PRIVATE", "value")
    _, checkpoint = trained()
    checkpoint["robustlit"]["model"].update(factory=f"{tmp_path / 'named.py'}:make", trust=True)
    checkpoint["robustlit"]["config"] = {"out": "${oc.env:PRIVATE}"}
    path = save(checkpoint)
    assert "add model.factory" in refusal(path)
    assert read_card(path).config == {"out": "${oc.env:PRIVATE}"}
    assert not marker.exists()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_runs_only_with_the_users_word(zipped, tmp_path, save, load, refusal):
    marker = tmp_path / "ran"
    path = save({**trained()[1], "extra": Touch(marker)}, _use_new_zipfile_serialization=zipped)
    assert "model.trust=true" in refusal(path)
    assert read_card(path) == Card()
    assert not marker.exists()
    assert load(path, trust=True).step == 7
    assert marker.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2, "new": 1}, "format 2, and this robustlit reads up to 1"),
        ({"format": "1"}, "no format version"),
        ({"classes": ["a", "b"]}, "where the network needs (2, 100)"),
        ({"model": {"name": "os.system"}}, "no built-in network"),
        ({"model": {"name": "mlp"}}, "do not fit"),
        ({"shape": [1, 2800, 2800]}, "do not fit"),
        ({"config": {"x": torch.ones(1)}}, "other than text and numbers"),
        ({"config": {"x": [[[[0] * 100] * 100] * 100] * 100}}, "limit"),
    ],
)
def test_a_card_that_cannot_be_right_is_refused(change, message, save, refusal):
    _, checkpoint = trained()
    checkpoint["robustlit"].update(change)
    assert message in refusal(save(checkpoint))


def test_a_card_that_holds_itself_is_refused(save):
    _, checkpoint = trained()
    loop = checkpoint["robustlit"]["config"]
    loop["again"] = loop
    with pytest.raises(InputError, match="nested deeper"):
        read_card(save(checkpoint))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_are_named(value, save, refusal):
    _, checkpoint = trained()
    checkpoint["state_dict"]["network.2.bias"][1] = value
    assert "NaN or infinite weights, first in '2.bias'" in refusal(save(checkpoint))


def test_a_checkpoint_without_its_normalisation_is_refused(save, refusal):
    _, checkpoint = trained()
    for key in ("mean", "std"):
        del checkpoint["state_dict"][f"network.normalize.{key}"]
        assert "do not fit" in refusal(save(checkpoint))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("kept", [0, 0.0001, 0.01, 0.5, 0.999])
def test_a_cut_off_file_is_refused(kept, zipped, save, refusal):
    path = save(trained()[1], _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert ("cut off" if kept else "empty") in refusal(path)


def test_one_flipped_bit_is_noticed(save, refusal):
    network, checkpoint = trained()
    path = save(checkpoint)
    data = bytearray(path.read_bytes())
    data[data.index(network[-1].weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    assert "damaged" in refusal(path)


def test_other_things_are_called_by_their_name(tmp_path, save, refusal, monkeypatch):
    (tmp_path / "page.pth").write_text("<!DOCTYPE html><title>404</title>")
    (tmp_path / "lfs.pth").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "not a PyTorch or safetensors file" in refusal(tmp_path / "page.pth")
    assert "Git LFS pointer" in refusal(tmp_path / "lfs.pth")
    assert "there is no model file" in refusal(tmp_path / "absent.ckpt")
    assert "no state dict" in refusal(save([1, 2]), name="mlp", classes=["a", "b"])
    monkeypatch.setattr(reading, "MAX_MODEL_BYTES", 100)
    assert "limit" in refusal(save(nn.Linear(9, 9).state_dict()))
