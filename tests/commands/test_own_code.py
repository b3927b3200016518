"""A user's network and data set, named as file.py:Name."""

import shutil
from pathlib import Path

import pytest
import torch

import robustlit
from robustlit.cli import main
from robustlit.config import Request
from robustlit.data import load_test_set, load_training_sets, pin_splits
from robustlit.errors import InputError
from robustlit.settings.model import ModelSettings

CODE = """
from pathlib import Path
from typing import Literal

import torch
from torch import nn

Path(__file__).with_name("imported").touch()


class Wide(nn.Sequential):
    def __init__(self, num_classes: int, width: int = 4, slope=0.0):
        super().__init__(nn.Flatten(), nn.Linear(16, width), nn.LeakyReLU(slope), nn.Linear(width, num_classes))


def fixed():
    return Wide(2, 6)


class Bars(torch.utils.data.TensorDataset):
    def __init__(self, split: str, noise: float = 0.5, centred: bool = False):
        labels = torch.arange(40 if split == "train" else 12) % 2
        images = labels.view(-1, 1, 1, 1) * (1 - noise) + noise * torch.rand(len(labels), 1, 4, 4)
        images = images.mul(255).round() / 255
        super().__init__((images - 0.5) / 0.25 if centred else images, labels)


def three(split: Literal["train", "val", "test"], size: int = 0):
    count = {"train": 8, "val": 6, "test": 4}[split]
    return torch.rand(count, 1, 4, 4), torch.arange(count) % 2


def flagged(root, train, **more):
    return Bars("train" if train else "test", **more)


def whole():
    return Bars("train")


def broken(split):
    return {}["nothing"]
"""
QUICK = ["threat.eps=0.01", "certify.method=none", "attack.suite=none"]


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "mine.py").write_text(CODE)
    (folder / "mine.yaml").write_text(
        f"model: {{name: {folder}/mine.py:Wide, width: 6, slope: 0.5}}\n"
        f"data: {{name: {folder}/mine.py:Bars, noise: 0.9, batch_size: 8}}\n"
        "method: standard\ntrainer: {max_epochs: 1, accelerator: cpu}\ncheckpoints: {count: 0}\n"
        "claims: [{metric: clean/accuracy, value: 0.01}]\n"
    )
    assert main(["train", str(folder / "mine.yaml"), *QUICK, f"out={folder / 'run'}"]) in (0, 3)
    return folder


def data(own, name, *more):
    return Request.read(None, [f"data.name={own}/mine.py:{name}", *more]).config().data


def test_code_that_is_named_again_gets_its_saved_settings_from_any_folder(own, run):
    shutil.copy(own / "mine.py", "moved.py")
    again = ["model.name=moved.py:Wide", "data.name=moved.py:Bars", *QUICK]
    run("evaluate", own / "run/checkpoints/best.ckpt", *again, "out=again")
    first, second = (robustlit.Report.read(folder) for folder in (own / "run", Path("again")))
    assert (own / "run/results/clean.csv").read_text() == Path("again/results/clean.csv").read_text()
    assert first.sets["clean"].digest == second.sets["clean"].digest
    assert [claim.status for claim in second.claims] == [claim.status for claim in first.claims] != ["untested"]

    run("evaluate", own / "run/checkpoints/best.ckpt", *again, "data.noise=0.1", "out=other")
    other = robustlit.Report.read(Path("other"))
    assert other.sets["clean"].origin["name"] == "moved.py:Bars(noise=0.1)"
    assert [claim.status for claim in other.claims] == ["untested"]


def test_a_networks_saved_settings_yield_to_the_users_and_are_never_dropped_unseen(own):
    def load(**settings):
        return robustlit.load_model(own / "run/checkpoints/best.ckpt", ModelSettings(**settings))

    assert load(factory=f"{own}/mine.py:Wide").network[2].negative_slope == 0.5
    assert load(name=f"{own}/mine.py:Wide", slope="25e-2").network[2].negative_slope == 0.25
    assert "model.slope" in load(name=f"{own}/mine.py:fixed").notes[1]


def test_nothing_is_imported_on_a_checkpoints_word(own, run, bars):
    content = torch.load(own / "run/checkpoints/best.ckpt", weights_only=True)
    Path("named.py").write_text(CODE)
    card = content["robustlit"]
    card["model"]["name"] = card["config"]["model"]["name"] = "named.py:Wide"
    card["config"]["data"]["name"] = card["config"]["data"]["held_out"]["name"] = "named.py:Bars"
    torch.save(content, "model.ckpt")
    network, images = f"model.name={own}/mine.py:Wide", f"data.name={own}/mine.py:three"
    assert "name it again as data.name=" in run("evaluate", "model.ckpt", network).error
    assert "or model.name=file.py:Name" in run("evaluate", "model.ckpt", images).error
    assert run("evaluate", "model.ckpt", network, images, *QUICK).status == 0
    loaded = robustlit.load_model("model.ckpt", ModelSettings(name=f"{own}/mine.py:Wide"))
    assert (
        robustlit.evaluate(loaded, (torch.rand(4, 1, 4, 4), [0, 1, 0, 1]), threat=None).metrics["clean/accuracy"].n == 4
    )
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.widht=3"], "did you mean 'model.width'"),
        (["model.width=wide"], "width cannot be 'wide'"),
        (["data.limt=3"], "did you mean 'data.limit'"),
        (["data.split=train"], "unknown key 'data.split'"),
        (["data.name=mine.py:flagged", "data.batchsize=3"], "did you mean 'data.batch_size'"),
        (["data.name=mine.py:three", "data.size=8"], "data.size is robustlit's own key"),
        (["data.name=mine.py:broken"], "mine.py:broken failed: KeyError"),
        (["data.name=mine.py:fixed"], "cannot read images from a Wide"),
        (["data.centred=true"], "model.mean and model.std"),
        (["shifts.dim.name=mine.py:Bars", "shifts.dim.nois=1"], "did you mean 'shifts.NAME.noise'"),
        (["data.name=digits", "data.noise=1"], "unknown key 'data.noise'"),
    ],
)
def test_a_mistake_is_refused_before_any_work(own, run, overrides, message):
    Path("mine.py").write_text(CODE)
    done = run("train", own / "mine.yaml", *overrides, "out=refused")
    assert (done.status, Path("refused").exists()) == (2, False)
    assert message in done.error


@pytest.mark.parametrize(
    ("name", "sizes"), [("Bars", (36, 4, 12)), ("flagged", (36, 4, 12)), ("three", (8, 6, 4)), ("whole", (28, 4, 8))]
)
def test_the_signature_says_which_splits_there_are(own, name, sizes):
    pinned = pin_splits(data(own, name), seed=0)
    assert (*map(len, load_training_sets(pinned, seed=0)), len(load_test_set(pinned))) == sizes


def test_a_set_that_normalises_is_brought_back_by_the_models_keys(own):
    plain = load_test_set(data(own, "Bars", "model.mean=0.5", "model.std=0.25"))
    centred = load_test_set(data(own, "Bars", "data.centred=true", "model.mean=0.5", "model.std=0.25"))
    assert torch.equal(plain.batch(slice(None)).images, centred.batch(slice(None)).images)
    with pytest.raises(InputError, match=r"data\.normalised"):
        load_test_set(data(own, "three", "model.mean=0.5", "model.std=0.5"))


def test_a_network_that_normalises_by_itself_is_not_given_the_same_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("inside.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self): super().__init__(784, 10)\n"
        "    def forward(self, x): return super().forward(((x - 0.1) / 0.3).flatten(1))\n"
    )
    torch.save(torch.nn.Linear(784, 10).state_dict(), "w.pth")
    keys = ["model.name=inside.py:Net", "model.mean=0.1", "model.std=0.3", "data.name=digits"]
    for command in (["evaluate", "w.pth"], ["train", "digits_standard"]):
        assert main([*command, *keys]) == 2
        assert "normalises already" in capsys.readouterr().err
