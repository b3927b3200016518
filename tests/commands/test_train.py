import csv
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import robustlit
from robustlit.config import Request
from robustlit.reporting import read_report
from tests.wandb_log import Recorded

QUICK = ("trainer.max_epochs=2", "checkpoints.count=0")


def weights(out, name="last.ckpt"):
    return torch.load(Path(out, "checkpoints", name), weights_only=True)["state_dict"]


def test_a_run_writes_its_files_and_reports_on_the_checkpoint_that_validated_best(trained):
    tree = json.loads((trained / "report.json").read_text())
    assert tree["schema"] == 1
    assert set(tree["metrics"]["clean/accuracy"]) == {"value", "n", "interval"}
    assert tree["model"]["sha256"] == hashlib.sha256((trained / "checkpoints/best.ckpt").read_bytes()).hexdigest()
    assert (tree["model"]["engine"], tree["certifier"]["engine"]) == ("native", "native")
    assert tree["metrics"]["clean/certified_accuracy"]["value"] > 0.6
    assert (trained / "report.html").is_file()
    with (trained / "logs/version_0/metrics.csv").open() as file:
        scores = [(float(row["val/score"]), int(row["step"]) + 1) for row in csv.DictReader(file) if row["val/score"]]
    assert tree["model"]["step"] == max(scores)[1]
    assert {22, 44} <= {snapshot["step"] for snapshot in tree["history"]}


def test_the_resolved_config_repeats_the_run(trained, run):
    assert run("train", trained / "config.yaml", "out=again").status == 0
    torch.testing.assert_close(weights("again"), weights(trained), rtol=0, atol=0)
    assert read_report("again").metrics == read_report(trained).metrics


def test_test_images_play_no_part_in_training_or_selection(bars, trained, run):
    np.savez("other.npz", **bars.arrays | {"y_test": bars.arrays["y_test"][::-1]})
    assert run("train", bars.recipe, "data.path=other.npz", "out=other").status == 0
    torch.testing.assert_close(weights("other", "best.ckpt"), weights(trained, "best.ckpt"), rtol=0, atol=0)


def test_another_run_is_overwritten_only_on_request(bars, trained, run):
    shutil.copytree(trained, "mine")
    Path("mine/notes.txt").write_text("keep")
    refused = run("train", bars.recipe, *QUICK, "out=mine")
    assert (refused.status, "overwrite=true" in refused.error) == (2, True)
    assert read_report("mine") == read_report(trained)
    assert run("train", bars.recipe, *QUICK, "out=mine", "overwrite=true").status == 0
    assert sorted(file.name for file in Path("mine/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    assert Path("mine/notes.txt").read_text() == "keep"


def test_without_out_each_different_run_gets_a_folder(bars, run):
    for seed in (0, 1, 0):
        assert run("train", bars.recipe, *QUICK, "method=standard", "threat=null", f"seed={seed}").status == 0
    assert sorted(folder.name for folder in Path("runs").iterdir()) == ["bars", "bars-2"]


def test_a_noise_trained_checkpoint_is_evaluated_smoothed_at_its_own_sigma(bars, run):
    noise = ("method=gaussian_noise", "method.sigma=0.12", "threat.norm=l2", "certify.n=500")
    claim = "claims=[{metric: accuracy, value: 0.3}]"
    assert run("train", bars.recipe, *QUICK, *noise, claim, "out=noisy").status == 0
    assert run("evaluate", "noisy/checkpoints/best.ckpt", "certify.n=500", "attack.steps=5", "out=test").status == 0
    report = read_report("test")
    assert (report.certifier.method, report.certifier.sigma, report.threat.norm) == ("smoothing", 0.12, "l2")
    assert report.metrics == read_report("noisy").metrics
    assert [verdict.status for verdict in report.claims] == ["proved"]

    plain = robustlit.evaluate(robustlit.load_model("noisy/checkpoints/best.ckpt"), bars.data, certify="none")
    assert [verdict.status for verdict in plain.claims] == ["untested"]
    assert "plain network" in plain.warnings[-1]


def test_a_set_with_no_test_split_is_never_scored_on_its_training_images(bars, run):
    np.savez("whole.npz", x=bars.arrays["x_train"], y=bars.arrays["y_train"])
    plain = ("method=standard", "threat=null", "data.path=whole.npz")
    assert run("train", bars.recipe, *QUICK, *plain, "out=split").status == 0
    best = "split/checkpoints/best.ckpt"
    assert run("evaluate", best, "seed=5", "out=test").status == 0
    figures = robustlit.evaluate(robustlit.load_model(best), "whole.npz", shifts={"again": "whole.npz"}).metrics
    held = read_report("split").metrics["clean/accuracy"]
    assert (
        held == read_report("test").metrics["clean/accuracy"] == figures["clean/accuracy"] == figures["again/accuracy"]
    )
    assert held.n < 50


def test_a_scenario_travels_with_the_checkpoint(bars, run):
    Path("door.yaml").write_text("name: door\nthreats:\n  - {sources: [0, 1], targets: [2, 3]}\nteam: {need: 2}\n")
    assert run("train", bars.recipe, *QUICK, "method=group_adversarial", "scenario=door.yaml", "out=door").status == 0
    Path("door.yaml").unlink()
    assert run("evaluate", "door/checkpoints/best.ckpt", "attack.steps=5", "out=test").status == 0
    metrics = read_report("test").metrics
    assert metrics["clean/group/door/certified"].value <= metrics["clean/group/door/attacked"].value
    assert metrics == read_report("door").metrics


def test_mce_is_relative_to_the_baseline_that_the_run_trains(bars, run):
    generated = ("threat=null", "corruptions.source=generated", "trainer.accelerator=cpu")  # a GPU draws other noise
    assert (
        run(
            "train", bars.recipe, *QUICK, "method=standard", *generated, "corruptions.baseline=standard", "out=a"
        ).status
        == 0
    )
    baseline = "corruptions.baseline=a/baseline/checkpoints/best.ckpt"
    assert run("evaluate", "a/checkpoints/best.ckpt", *generated, baseline, "out=b").status == 0
    assert read_report("a").metrics["corruptions/mce"] == read_report("b").metrics["corruptions/mce"]


def test_a_nan_loss_stops_training_and_keeps_the_last_good_checkpoint(bars, run):
    Path("fragile.py").write_text("""
from torch import nn

class Fragile(nn.Linear):
    steps = 0

    def forward(self, images):
        self.steps += self.training
        return super().forward(images.flatten(1)) * (float("nan") if self.steps > 15 else 1)

def make():
    return Fragile(64, 4)
""")
    done = run("train", bars.recipe, "method=standard", "threat=null", "model.factory=fragile.py:make", "out=nan")
    assert (done.status, "NaN" in done.error) == (1, True)
    assert all(tensor.isfinite().all() for tensor in weights("nan").values())
    assert not Path("nan/report.json").exists()


@pytest.mark.usefixtures("wandb")
def test_wandb_mirrors_the_report_and_each_checkpoint_once(bars, run, tmp_path):
    assert run("train", bars.recipe, "wandb.project=tests", "wandb.mode=offline", "wandb.id=one", "out=w").status == 0
    recorded, report = Recorded(tmp_path / "w", "one"), read_report("w")
    assert all(recorded.summary[key] == figure.value for key, figure in report.metrics.items())
    curve = [(row["trainer/global_step"], row["clean/accuracy"]) for row in recorded.history if "clean/accuracy" in row]
    assert sorted(curve) == [(snapshot.step, snapshot.metrics["clean/accuracy"].value) for snapshot in report.history]
    assert recorded.config["threat"]["eps"] == Request.read(str(bars.recipe)).config().threat.eps
    assert recorded.logged("val/score")
    assert not recorded.logged("images/")
