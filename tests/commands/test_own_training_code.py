"""A user's method, callbacks and logger, from the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import robustlit
from robustlit.config import Request
from robustlit.data.datamodule import ImageDataModule
from robustlit.errors import InputError
from robustlit.modules import CrownIbpModule, RobustModule
from robustlit.modules.restoring import SETUP_KEY
from robustlit.plugins import import_function
from robustlit.reporting import read_report
from robustlit.settings.model import ModelSettings
from tests.modules.conftest import Toy

QUICK = ("trainer.max_epochs=2", "checkpoints.count=0", "attack.suite=none")
STOPPING = "{name: 'lightning.pytorch.callbacks:EarlyStopping', mode: max, patience: 1, min_delta: 1, monitor: %s}"
CODE = """
import json
from pathlib import Path

from lightning import Callback
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn.functional import cross_entropy

from robustlit import Threat
from robustlit.metrics import Share
from robustlit.modules import RobustModule
from robustlit.settings.methods import Method

class Net(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4, num_classes))

class Shift(Threat):
    pass

class Right(Share):
    def update(self, correct):
        self.count(correct)

class Weighted(Method):
    weight: float = 1

class Mine(RobustModule[Weighted]):
    def loss(self, images, labels):
        return self.method.weight * cross_entropy(self.network(images), labels)

class Lossless(RobustModule):
    pass

class Lines(Logger):
    name = version = "lines"

    def __init__(self, save_dir, stem: str = "lines"):
        self.file = Path(save_dir, stem)

    def log_hyperparams(self, params): ...

    def log_metrics(self, metrics, step=None):
        with self.file.open("a") as file:
            print(json.dumps(metrics), file=file)

class Halt(Callback):
    def __init__(self, step: int):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == self.step

class Hoarder(Callback):
    def state_dict(self):
        return {"place": Path()}
"""


@pytest.fixture(autouse=True)
def _code(tmp_path):
    (tmp_path / "own.py").write_text(CODE)


def last(out):
    return torch.load(Path(out, "checkpoints/last.ckpt"), weights_only=True)


def test_a_users_method_trains_with_its_settings_and_is_evaluated_without_its_code(bars, run):
    train = ("train", bars.recipe, *QUICK)
    assert run(*train, "method=standard", "out=plain").status == 0
    assert run(*train, "method=own.py:Mine", "out=mine").status == 0
    torch.testing.assert_close(last("mine")["state_dict"], last("plain")["state_dict"], rtol=0, atol=0)
    assert run(*train, "method.name=own.py:Mine", "method.weight=0", "out=idle").status == 0
    assert (
        read_report("idle").metrics["clean/accuracy"].value < 0.5 < read_report("mine").metrics["clean/accuracy"].value
    )

    assert run(*train, "method=own.py:Mine", "method.weight=1", "out=mine").status == 0
    Path("own.py").write_text(CODE.replace("self.method.weight *", "2 *"))
    assert "the code of method changed" in run(*train, "method=own.py:Mine", "out=mine").error
    Path("own.py").write_text("raise SystemExit('imported')")
    assert run("evaluate", "mine/checkpoints/best.ckpt", "attack.suite=none", "out=test").status == 0
    assert read_report("test").metrics == read_report("mine").metrics
    assert read_report("test").model.method == "own.py:Mine"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("method=own.py:Mine method.wieght=2", "did you mean 'weight'"),
        ("method=own.py:Mine method.weight=heavy", "weight cannot be 'heavy'"),
        ("method=own.py:Weighted", "not a subclass"),
        ("method=own.py:Lossless", "defines no loss"),
        ("trainer.callbacks=own.py:Halt", "step is required"),
        ("trainer.callbacks=own.py:Weighted", "not a Callback"),
        ("trainer.callbacks=EarlyStopping", "module:Name"),
        ("trainer.logger.name=own.py:Lines trainer.logger.stm=x", "did you mean 'stem'"),
        ("trainer.logger=own.py:Hoarder", "not a Logger"),
        ("method=own.py:Mine trainer.strategy=ddp_spawn", "use ddp"),
        ("model.name=own.py:Net trainer.strategy=ddp_spawn", "send Net to"),
        ("threat.name=own.py:Shift threat.eps=0.1 method=standard trainer.strategy=ddp_spawn", "send Shift to"),
        ("metrics=own.py:Right checkpoints.count=1 trainer.strategy=ddp_spawn", "send Right to"),
        ("trainer.callbacks=own.py:Hoarder trainer.strategy=ddp_spawn", "send Hoarder to"),
        ("trainer.logger=own.py:Lines trainer.strategy=ddp_spawn", "send Lines to"),
        ("optimizer.momentum=9", "optimizer.momentum"),
    ],
)
def test_mistakes_are_refused_before_there_is_a_folder(bars, run, settings, message):
    done = run("train", bars.recipe, *settings.split(), "out=run")
    assert (done.status, message in done.error, Path("run").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("callback", "message"), [("own.py:Hoarder", "Hoarder holds a pathlib"), (STOPPING % "clean/accuracy", "val/score")]
)
def test_callbacks_can_neither_save_objects_nor_watch_test_figures(bars, run, callback, message):
    done = run("train", bars.recipe, f"trainer.callbacks={callback}", "out=run")
    assert (done.status, message in done.error) == (2, True)


@pytest.mark.parametrize(
    ("callback", "steps", "note"),
    [
        (STOPPING % "val/score", 22, "after 50% of its steps, before the radius was full"),
        ("{name: 'own.py:Halt', step: 37}", 37, "after 84% of its steps."),
    ],
)
def test_a_run_that_is_stopped_early_says_so_and_stays_stopped(bars, run, callback, steps, note):
    reports = []
    for _ in range(2):
        assert run("train", bars.recipe, "attack.suite=none", f"trainer.callbacks=[{callback}]", "out=run").status == 0
        assert last("run")["global_step"] == steps
        reports.append(read_report("run"))
    assert any(note in warning for warning in reports[0].warnings)
    for part in ("metrics", "history", "model", "warnings"):
        assert getattr(reports[0], part) == getattr(reports[1], part)


def test_a_users_logger_joins_ours_without_the_test_figures(bars, trained, run):
    monitor = "trainer.callbacks={name: 'lightning.pytorch.callbacks:LearningRateMonitor', logging_interval: epoch}"
    assert run("train", bars.recipe, monitor, "trainer.logger=own.py:Lines", "out=run").status == 0
    rows = [json.loads(line) for line in Path("run/lines").read_text().splitlines()]
    assert {key.partition("/")[0] for row in rows for key in row} <= {"epoch", "lr-Adam", "train", "val"}
    assert next(row["lr-Adam"] for row in rows if "lr-Adam" in row) == pytest.approx(0.002)
    assert sum("val/score" in row for row in rows) == 4
    assert "clean/accuracy" in Path("run/logs/version_0/metrics.csv").read_text()
    torch.testing.assert_close(last("run")["state_dict"], last(trained)["state_dict"], rtol=0, atol=0)
    assert "logger" not in last("run")["robustlit"]["config"]["trainer"]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("released", [False, True])
def test_a_checkpoint_and_its_data_settings_are_enough_for_a_users_trainer(bars, trained, tmp_path, released):
    content = torch.load(trained / "checkpoints/best.ckpt")
    torch.save({key: content[key] for key in content if not (released and key == SETUP_KEY)}, tmp_path / "best.ckpt")
    module, config = RobustModule.load_from_checkpoint(tmp_path / "best.ckpt"), Request.read(str(bars.recipe)).config()
    assert type(module) is CrownIbpModule
    assert (module.method, module.threat, module.bounds) == (config.method, config.threat, config.bounds)

    data, accuracy = ImageDataModule(config.data), read_report(trained).metrics["clean/accuracy"].value
    assert Toy.trainer().test(module, data, verbose=False)[0]["test/accuracy"] == pytest.approx(accuracy)
    predictions = torch.cat(Toy.trainer().predict(module, data)).argmax(dim=1)
    assert (predictions.numpy() == bars.arrays["y_test"]).mean() == pytest.approx(accuracy)
    best = last(trained)["callbacks"]["RunCheckpoints"]["best_score"]
    assert Toy.trainer().validate(module, data, verbose=False)[0]["val/score"] == pytest.approx(best)


def test_a_users_network_comes_back_behind_the_normalisation_that_it_was_trained_with(bars, run):
    colour = {key: np.stack([value] * 3, axis=1) if key[0] == "x" else value for key, value in bars.arrays.items()}
    np.savez("colour.npz", **colour)
    Path("net.py").write_text("from torch.nn import *\ndef make(): return Sequential(Flatten(), Linear(192, 4))")
    own = ("data.path=colour.npz", "model.factory=net.py:make", "model.mean=0.2", "model.std=0.5")
    assert run("train", bars.recipe, *QUICK, *own, "out=run").status == 0
    network, images = import_function("net.py:make")(), torch.rand(5, 3, 8, 8)
    module = RobustModule.load_from_checkpoint("run/checkpoints/best.ckpt", network=network)
    expected = robustlit.load_model("run/checkpoints/best.ckpt", ModelSettings(factory="net.py:make")).network(images)
    torch.testing.assert_close([module(images), network((images - 0.2) / 0.5)], [expected] * 2)


def test_a_checkpoint_of_the_release_comes_back_with_its_settings(tmp_path):
    shutil.copytree(Path(__file__).with_name("release_0_1"), tmp_path, dirs_exist_ok=True)
    path = tmp_path / "run/checkpoints/best.ckpt"
    network = robustlit.load_model(path, ModelSettings(factory=f"{tmp_path}/net.py:make")).network
    module = RobustModule.load_from_checkpoint(path, network=network)
    assert (module.method.name, module.optimizer_settings.lr) == ("standard", 0.1)


def test_ddp_spawn_can_be_sent_the_evaluation_of_checkpoints(bars, run, monkeypatch):
    def reached(*_, **__):
        raise InputError("all was sendable")

    monkeypatch.setattr("robustlit.commands.train.fabric_for", reached)
    assert "all was sendable" in run("train", bars.recipe, "checkpoints.count=1", "trainer.strategy=ddp_spawn").error
