"""The real W&B client, offline or pointed at a port of this machine, judged by the log that it writes."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import WandbLogger

from robustlit.config.schema import Config
from robustlit.files import read_yaml
from robustlit.measures import Estimate, Measure
from robustlit.reporting import tracking
from robustlit.reporting.tracking import Tracker
from robustlit.settings.wandb import WandbSettings
from tests.wandb_log import Recorded

pytestmark = pytest.mark.usefixtures("wandb")


def offline(**settings):
    return WandbSettings(project="tests", mode="offline", **settings)


def fit(tracker):
    class Logging(BoringModel):
        def on_train_batch_end(self, *_):
            self.log("train/loss", torch.tensor(0.5))

    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = Trainer(
        logger=tracker.logger, accelerator="cpu", max_steps=2, log_every_n_steps=1, limit_val_batches=0, **quiet
    )
    trainer.fit(Logging())
    return trainer


@pytest.mark.parametrize("settings", [WandbSettings(), WandbSettings(project="tests", mode="off")])
def test_off_until_a_project_is_named(small, tmp_path, settings):
    with Tracker(settings, tmp_path, {}) as tracker:
        tracker.log_report(small())
    assert tracker.logger is False
    assert not list(tmp_path.iterdir())


def test_only_the_first_process_starts_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(tracking.rank_zero_only, "rank", 1)
    with Tracker(offline(), tmp_path, {}) as tracker:
        assert tracker.logger is not False
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_a_run_records_config_curves_summary_and_tables_but_no_data(full, tmp_path):
    report = full(severities=1)
    (checkpoint := tmp_path / "best.ckpt").write_bytes(b"weights")
    with Tracker(offline(id="first", tags=["a"]), tmp_path, {"threat": {"eps": 0.1}}) as tracker:
        assert isinstance(tracker.logger, WandbLogger)
        fit(tracker)
        for snapshot in report.history:
            tracker.log_snapshot(snapshot)
        tracker.log_checkpoint(checkpoint)
        tracker.log_report(report)
    recorded = Recorded(tmp_path, "first")

    assert (recorded.run.project, list(recorded.run.tags), recorded.config["threat"]) == ("tests", ["a"], {"eps": 0.1})
    assert [row["train/loss"] for row in recorded.history if "train/loss" in row] == [0.5, 0.5]
    curve = [(row[tracking.STEP], row["clean/accuracy"]) for row in recorded.history if "clean/accuracy" in row]
    assert curve == [(snapshot.step, snapshot.metrics["clean/accuracy"].value) for snapshot in report.history]
    assert all(recorded.summary[key] == figure.value for key, figure in report.metrics.items())
    assert recorded.summary["generated_sets"] == ["corruptions", "perturbations"]
    [table] = recorded.files.glob("media/table/tables/accuracy_*.json")
    assert json.loads(table.read_text())["data"][0] == ["clean", 1000, 0.95, 0.855, 0.902]
    assert recorded.logged("charts/brackets")
    [page] = recorded.files.glob("media/html/*.html")
    assert "data:image/png" not in page.read_text(encoding="utf-8")
    assert not recorded.logged("images/")
    assert "model" not in [artifact.type for artifact in recorded.of("artifact")]
    assert recorded.of("exit")[0].exit_code == 0


def test_images_and_checkpoints_go_up_on_request(full, small, tmp_path):
    (checkpoint := tmp_path / "best.ckpt").write_bytes(b"weights")
    with Tracker(offline(id="asked", images=True, checkpoints=True), tmp_path, {}) as tracker:
        tracker.log_checkpoint(checkpoint, best=True)
        checkpoint.unlink()
        tracker.log_report(small(pictures=full(severities=1).pictures[:3]))
    recorded = Recorded(tmp_path, "asked")
    assert recorded.logged("images/attack")
    [model] = [artifact for artifact in recorded.of("artifact") if artifact.type == "model"]
    assert "best" in model.aliases
    assert Path(model.manifest.contents[0].local_path).read_bytes() == b"weights"


def test_a_users_metric_goes_up_like_any_other(small, tmp_path):
    report = small(
        {"accuracy": 0.95, "cost": Estimate(12.5, 1000)}, measures={"cost": Measure(title="Cost", format=".2f")}
    )
    with Tracker(offline(id="own"), tmp_path, {}) as tracker:
        tracker.log_report(report)
    recorded = Recorded(tmp_path, "own")
    [file] = recorded.files.glob("media/table/tables/own_metrics_*.json")
    table = json.loads(file.read_text())
    assert recorded.summary["clean/cost"] == table["data"][0][table["columns"].index("Cost")] == 12.5


def test_offline_runs_never_share_an_id(tmp_path):
    ids = []
    for settings, job, resume in [
        (offline(id="trained"), "train", False),
        (offline(), "train", True),
        (offline(id="trained"), "evaluate", False),
    ]:
        with Tracker(settings, tmp_path / job, {}, job, resume=resume) as tracker:
            ids.append((job, tracker.id))
    assert ids[0][1] == "trained"
    assert len({run_id for _, run_id in ids}) == 3
    assert [Recorded(tmp_path / job, run_id).config["attached_to"] for job, run_id in ids[1:]] == ["trained"] * 2


def test_online_an_evaluation_resumes_the_training_run_and_keeps_its_config(wandb, tmp_path, monkeypatch):
    asked, init = {}, wandb.init
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(
        wandb, "init", lambda **options: init(**(asked.update(options) or options | {"mode": "offline"}))
    )
    Tracker(WandbSettings(project="tests", id="trained"), tmp_path, {"seed": 1}, "evaluate").finish()
    assert (asked["id"], asked["resume"], asked["name"]) == ("trained", "must", None)
    assert asked["config"] == {"evaluation": {"seed": 1}}


@pytest.mark.parametrize("key", [None, "0" * 40], ids=["no key", "no server"])
def test_it_falls_back_to_offline(full, tmp_path, monkeypatch, caplog, key):
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    with Tracker(WandbSettings(project="tests", timeout=1), tmp_path, {}) as tracker:
        run_id = tracker.id
        tracker.log_snapshot(full(severities=1).history[-1])
    assert "W&B is offline" in caplog.text
    assert Recorded(tmp_path, run_id).history[0]["clean/accuracy"] == 0.95


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
@pytest.mark.parametrize("broken", ["init", "log"])
def test_a_failure_in_wandb_does_not_end_the_run(wandb, small, tmp_path, monkeypatch, caplog, broken):
    def fail(*_, **__):
        raise BrokenPipeError("the service died")

    if broken == "init":
        monkeypatch.setattr(wandb, "init", fail)
    with Tracker(offline(), tmp_path, {}) as tracker:
        if broken == "log":
            monkeypatch.setattr(tracker.logger.experiment, "log", fail)
        assert fit(tracker).global_step == 2
        tracker.log_report(small())
    assert "the service died" in caplog.text
    assert caplog.text.count("could not log metrics") == (broken == "log")


def test_the_sweep_tunes_real_keys_on_validation_data():
    sweep = read_yaml(Path(__file__).parents[2] / "configs/sweeps/crown_ibp.yaml")
    assert sweep["metric"]["name"] == "val/score"
    tree = {"method": {"name": "crown_ibp"}, "optimizer": {}}
    for key, space in sweep["parameters"].items():
        group, name = key.split(".")
        tree[group][name] = space.get("max") or max(space["values"])
    assert Config.parse(tree).optimizer.lr == 0.005
