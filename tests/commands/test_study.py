import csv
import shutil
from contextlib import chdir

import pytest

from robustlit.cli import main
from robustlit.config import Request, recipes
from robustlit.config.study import STUDIES, Study
from robustlit.data.augment import Augmentation
from robustlit.files import shipped
from robustlit.reporting import read_report
from robustlit.settings.methods import METHODS

STUDY = """
study: {{recipes: [{bounded}, noisy.yaml], attack_factors: [1, 4]}}
data: {{path: {data}, limit: 12}}
trainer: {{max_epochs: 3}}
threat: {{eps: 0.05}}
attack: {{steps: 3, queries: 0}}
shifts: {{flipped: {{augment: [{{name: VerticalFlip, p: 1}}]}}}}
"""
NOISY = "data: digits\nmethod: gaussian_noise\nthreat: {norm: l2, eps: 0.1}\ncertify: {n: 100}"
RUNS = ["bars", "bars-attacked-at-0.2", "noisy", "noisy-attacked-at-0.2"]


@pytest.fixture(scope="module")
def finished(bars, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "toy.yaml").write_text(STUDY.format(bounded=bars.recipe, data=bars.data))
    (folder / "noisy.yaml").write_text(NOISY)
    with chdir(folder):
        assert main(["study", "toy.yaml"]) == 0
    return folder


@pytest.fixture
def out(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    return tmp_path / "runs" / "study-toy"


def stamps(out, pattern):
    return {file.relative_to(out).as_posix(): file.stat().st_mtime_ns for file in out.glob(pattern)}


def test_each_model_is_tested_at_each_radius_and_all_end_in_one_page(out):
    reports = [read_report(out / name) for name in RUNS]
    assert [(report.threat.eps, report.attack.eps, report.certifier.method) for report in reports] == [
        (0.05, 0.05, "auto"),
        (0.05, 0.2, "auto"),
        (0.05, 0.05, "smoothing"),
        (0.05, 0.2, "smoothing"),
    ]
    assert reports[0].model.sha256 == reports[1].model.sha256 == read_report(out / "models/bars").model.sha256
    assert reports[2].certifier.n == 100
    with (out / "compare.csv").open() as file:
        rows = {(row["run"], row["metric"]): row for row in csv.DictReader(file)}
    for name, report in zip(RUNS, reports, strict=True):
        for key in ("clean/confusion/correct_certified", "flipped/confusion_attacked/incorrect_certified"):
            assert (float(rows[name, key]["value"]), rows[name, key]["n"]) == (report.metrics[key].value, "12")
        assert name in (out / "compare.html").read_text()


def test_a_second_run_does_only_what_is_missing(run, out):
    lost = read_report(out / "noisy")
    (out / "noisy/report.json").unlink()
    before = stamps(out, "**/report.json") | stamps(out, "**/*.ckpt")
    assert run("study", "toy.yaml").status == 0
    assert before.items() < stamps(out, "**/*").items()
    assert read_report(out / "noisy").metrics == lost.metrics


def test_other_tests_replace_the_old_ones_only_if_asked_and_need_no_new_model(run, out):
    models, changes = stamps(out, "**/*.ckpt"), ["data.limit=5", "attack.suite=fgsm", "study.attack_factors=[1]"]
    refused = run("study", "toy.yaml", *changes)
    assert refused.status == 2 and "overwrite=true" in refused.error
    assert run("study", "toy.yaml", *changes, "overwrite=true").status == 0
    assert read_report(out / "bars").metrics["clean/accuracy"].n == 5
    assert stamps(out, "**/*.ckpt") == models


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("shifts.other.path=missing.npz", "missing.npz"),
        ("study.recipes=[noisy.yaml, mnist_duel]", "mnist_dual"),
        ("study.recipes=[quickstart, quickstart]", "two recipes"),
        ("study.recipes=[quickstart]", "trains no baseline"),
        ("study.attack_factor=[2]", "study.attack_factors"),
        ("study.attack_factors=[0]", "greater than 0"),
        ("study.attack_factors=[30]", "covers every image"),
        ("attack.eps=0.2", "leave out attack.eps"),
        ("trainer.devices=2", "one device"),
        ("threat=null", "threat"),
    ],
)
def test_a_mistake_is_refused_before_any_training(run, out, tmp_path, setting, words):
    refused = run("study", "toy.yaml", "out=new", setting)
    assert refused.status == 2 and words in refused.error
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", recipes(STUDIES))
def test_a_shipped_study_reads_with_its_launch_command_and_is_listed(run, name):
    command = (shipped(STUDIES) / f"{name}.yaml").read_text().splitlines()[0].split()
    assert command[:4] == ["#", "robustlit", "study", name]
    trainings = [entry.training for entry in Study.read(name, command[4:]).entries]
    assert {training.method.name for training in trainings} >= {"gaussian_noise", "crown_ibp", "dual"}
    assert all(Augmentation(t.data.augment).pipeline for t in trainings if t.data.augment)
    assert recipes(STUDIES)[name][:20] in run("list").out


def test_every_method_has_a_recipe():
    used = {type(Request.read(name).config().method) for name in recipes()}
    assert used == set(METHODS.values())
