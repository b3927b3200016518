"""Whose a run folder is, what may be removed from it, and which of its work may be used again."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import robustlit
from robustlit.commands import finish, identity
from robustlit.commands.folder import locked
from robustlit.evaluation.examiner import Examiner
from robustlit.files import read_yaml
from robustlit.reporting import read_report

PLAIN = ("method=standard", "threat=null", "trainer.max_epochs=2", "checkpoints.count=0")
NETWORK = """
from torch import nn
{imports}

def make():
    {inside}
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), getattr(nn, {activation})(), nn.Linear(8, 4))
"""
ATTACK = """
def mine(network, images, labels, wins, threat):
    import {module} as helper

    return threat.project(helper.change(images), around=images)
"""


@pytest.fixture
def train(bars, run):
    return lambda *settings: run("train", bars.recipe, *PLAIN, *settings)


@pytest.fixture
def best(trained):
    return trained / "checkpoints/best.ckpt"


@pytest.fixture
def module(tmp_path):
    """A name that no other test has imported."""
    return f"helper_{tmp_path.name}"


def write(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


def contents(folder, pattern="**/*"):
    return {file.relative_to(folder): file.read_bytes() for file in Path(folder).glob(pattern) if file.is_file()}


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*.ckpt")}


def test_overwriting_removes_all_that_the_run_wrote_and_nothing_else(bars, best, run):
    full = ("attack.save=true", "threat.eps=0.3", "shifts.flip.augment=[{name: VerticalFlip}]", "trainer.max_epochs=2")
    assert run("train", bars.recipe, *full, "out=.").status == 0
    assert list(Path("examples").rglob("*.npz"))
    names = ["checkpoints/epoch-999.ckpt", "checkpoints/mine.ckpt", "examples/clean/999.npz", "results/thesis.csv"]
    mine = {write(name) for name in [*names, "baseline/train.py", "logs/notes.txt", ".progress/todo"]}
    assert run("evaluate", best, "threat=null", "out=.", "overwrite=true").status == 0
    new = {"config.yaml", "report.json", "report.html", "results/clean.csv", ".run", ".files"}
    assert contents(".").keys() - {Path(".lock")} == mine | set(map(Path, new))

    assert run("train", bars.recipe, "trainer.max_epochs=2", "out=.", "overwrite=true").status == 0
    assert {file.read_text() for file in mine} == {"mine"}
    assert len(read_report(".").history) == 2


@pytest.mark.parametrize("name", ["results/clean.csv", "checkpoints/last.ckpt", "checkpoints/epoch-002.ckpt"])
def test_a_file_of_the_users_is_never_written_over(train, name):
    mine = write(Path("out", name))
    done = train("checkpoints.count=1", "out=out", "overwrite=true")
    assert (done.status, str(mine) in done.error, mine.read_text()) == (2, True, "mine")


def test_a_list_of_files_reaches_nothing_outside_its_folder(trained, train):
    shutil.copytree(trained, "theirs")
    outside = write("outside.txt")
    write("theirs/.files", f"{Path('theirs/.files').read_text()}../outside.txt\n{outside.resolve()}\n")
    assert (train("out=theirs", "overwrite=true").status, outside.read_text()) == (0, "mine")


@pytest.mark.parametrize("how", ["baseline", "link", "factory", "python"])
def test_a_checkpoint_that_the_command_reads_is_not_removed(bars, trained, train, run, how):
    shutil.copytree(trained, "run")
    path, before, over = "run/checkpoints/best.ckpt", contents(trained, "*/*.ckpt"), ("out=run", "overwrite=true")
    if how == "baseline":
        assert train("corruptions.source=generated", f"corruptions.baseline={path}", *over).status == 2
    elif how == "link":
        Path("link.ckpt").symlink_to(path)
        assert run("evaluate", "link.ckpt", *over).status == 2
    elif how == "factory":
        write("net.py", f"import robustlit\ndef make(): return robustlit.load_model({path!r}).network")
        assert train("model.factory=net.py:make", *over).status == 2
    else:
        with pytest.raises(ValueError, match="which this one reads"):
            robustlit.evaluate(robustlit.load_model(path), bars.data, out="run", overwrite=True)
    assert contents("run", "*/*.ckpt") == before


def test_a_saved_config_resumes_its_run_and_deletes_nothing(best, train, run):
    assert train("out=run", "overwrite=true").status == 0
    before = stamps("run")
    assert "overwrite" not in read_yaml(Path("run/config.yaml"))
    assert run("evaluate", best, "run/config.yaml").status == run("train", "run/config.yaml", "seed=1").status == 2
    assert (run("train", "run/config.yaml").status, stamps("run")) == (0, before)


def test_a_config_of_the_users_own_may_still_overwrite(bars, train, run):
    assert train("out=run").status == 0
    write("mine.yaml", f"{bars.recipe.read_text()}\nout: run\noverwrite: true\nseed: 1")
    assert (run("train", "mine.yaml", *PLAIN).status, read_report("run").seed) == (0, 1)


def test_a_folder_in_use_is_refused_or_passed_over(train):
    with locked(Path("runs/bars")):
        done = train("out=runs/bars", "overwrite=true")
        assert (done.status, "in use" in done.error) == (2, True)
        assert train().status == 0
    assert not Path("runs/bars/config.yaml").exists()
    before = stamps("runs/bars-2")
    assert (train().status, stamps("runs")) == (0, before)


@pytest.mark.parametrize(
    ("imports", "inside", "activation", "edited"),
    [
        ("", "", "'ReLU'", "net.py"),
        ("import {m}", "", "{m}.NAME", "{m}.py"),
        ("", "from {m} import NAME", "NAME", "{m}.py"),
        ("import importlib", "", "importlib.import_module('{m}'.lower()).NAME", "{m}.py"),
        ("from {m}_package import NAME", "", "NAME", "{m}_package/inner.py"),
        ("import sys; sys.path.append('lib'); import {m}_far", "", "{m}_far.NAME", "lib/{m}_far.py"),
        ("", "", "open('layer.txt').read()", "layer.txt"),
    ],
)
def test_an_edit_to_the_networks_code_makes_another_run(train, module, imports, inside, activation, edited):
    parts = {"imports": imports, "inside": inside, "activation": activation}
    write("net.py", NETWORK.format(**parts).format(m=module))
    for name in (f"{module}.py", f"{module}_package/inner.py", f"lib/{module}_far.py"):
        write(name, "NAME = 'ReLU'")
    write(f"{module}_package/__init__.py", "from .inner import NAME")
    write("layer.txt", "ReLU")
    assert train("model.factory=net.py:make", "out=run").status == 0

    file = Path(edited.format(m=module))
    file.write_text(file.read_text().replace("ReLU", "Tanh"))
    assert "different run" in train("model.factory=net.py:make", "out=run").error
    assert train("model.factory=net.py:make", "out=run", "overwrite=true").status == 0
    write("whole.py", NETWORK.format(imports="", inside="", activation="'Tanh'"))
    assert train("model.factory=whole.py:make", "out=fresh").status == 0
    assert contents("run", "results/*") == contents("fresh", "results/*")


def test_an_edit_that_keeps_the_layers_is_noticed_and_a_comment_is_not(train):
    code = "from torch import nn\ndef make(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 4), nn.LeakyReLU(0.1))"
    write("net.py", code)
    assert train("model.factory=net.py:make").status == 0
    before = stamps("runs")
    write("copy/other.py", f"# Mine.\n\n{code}  # leaks\n")
    assert (train("model.factory=copy/other.py:make").status, stamps("runs")) == (0, before)
    write("net.py", code.replace("0.1", "0.9"))
    assert "the network's code changed" in train("model.factory=net.py:make", "out=runs/bars").error


def test_a_file_that_the_factory_reads_counts_wherever_it_is_but_in_a_cache(train, tmp_path_factory, monkeypatch):
    slope = write(tmp_path_factory.mktemp("settings") / "slope.txt", "0.1")
    imports, layer = "from pathlib import Path", f"nn.LeakyReLU(float(Path({str(slope)!r}).read_text()))"
    write("net.py", NETWORK.replace("getattr(nn, {activation})()", layer).format(imports=imports, inside=""))
    assert train("model.factory=net.py:make", "out=run").status == 0
    slope.write_text("0.9")
    assert "slope.txt changed" in train("model.factory=net.py:make", "out=run").error
    monkeypatch.setenv("HF_HOME", str(slope.parent))
    slope.write_text("0.5")
    assert train("model.factory=net.py:make", "out=run").status == 0


def test_a_training_without_its_last_checkpoint_is_not_written_over(train):
    assert train("out=run", "data.validation=0").status == 0
    Path("run/checkpoints/last.ckpt").unlink()
    before, done = stamps("run"), train("out=run", "data.validation=0")
    assert (done.status, "last.ckpt is gone" in done.error, stamps("run")) == (2, True, before)


def test_a_stop_before_the_first_last_checkpoint_starts_again(train, monkeypatch):
    write_bytes = Path.write_bytes
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", lambda path, data: 1 / 0 if "last" in path.name else write_bytes(path, data))
        with pytest.raises(ZeroDivisionError):
            train("out=run", "data.validation=0")
    assert Path("run/checkpoints/best.ckpt").is_file()
    assert train("out=run", "data.validation=0").status == 0


def test_a_checkpoints_claim_is_judged_on_a_copy_of_its_images(bars, train, run):
    assert train("claims=[{metric: accuracy, value: 1}]", "optimizer.lr=1e-9", "out=run").status == 3
    shutil.copy(bars.data, "copy.npz")
    np.savez("other.npz", x_test=bars.arrays["x_test"][:9], y_test=bars.arrays["y_test"][:9])
    assert [run("evaluate", "run", f"data.path={name}.npz").status for name in ("copy", "other")] == [3, 0]


def test_a_copy_of_the_images_resumes_and_an_edit_does_not(bars, train, run):
    for number, (image, label) in enumerate(zip(bars.arrays["x_train"], bars.arrays["y_train"], strict=True)):
        Path("photos", str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255).astype(np.uint8)).save(last := Path("photos", str(label), f"{number}.png"))
    assert train("data.path=photos", "out=run").status == 0
    before, first = stamps("run"), read_report("run")
    shutil.copytree("photos", "scratch", copy_function=shutil.copyfile)
    assert (train("data.path=scratch", "out=run").status, stamps("run")) == (0, before)
    assert read_report("run").sets["clean"].fingerprint == first.sets["clean"].fingerprint
    Image.new("L", (8, 8)).save(last)
    assert "different run" in train("data.path=photos", "out=run").error


def test_other_test_images_do_not_replace_a_report(bars, best, run):
    np.savez("other.npz", x_test=bars.arrays["x_test"][:9], y_test=bars.arrays["y_test"][:9])
    assert run("evaluate", best, "threat=null", "out=test").status == 0
    assert "test images" in run("evaluate", best, "threat=null", "data.path=other.npz", "out=test").error


def test_a_study_follows_an_edited_attack_and_an_upgrade_without_training_again(bars, run, module, monkeypatch):
    study = {"study": {"recipes": [str(bars.recipe)]}, "attack": {"suite": "none", "custom": ["att.py:mine"]}}
    write("study.yaml", str(study | {"certify": {"method": "none"}, "method": "standard", "threat": {"eps": 0.5}}))
    write("att.py", ATTACK.format(module=module))
    write(f"{module}.py", "def change(images): return images")

    def studied():
        assert run("study", "study.yaml", "out=study").status == 0
        metrics = read_report("study/bars").metrics
        return metrics["clean/attacked_accuracy"].value, Path("study/bars/report.json").stat().st_mtime_ns

    (unmoved, _), models = studied(), stamps("study")
    write(f"{module}.py", "def change(images): return images.flip(2)")
    flipped, written = studied()
    assert flipped < unmoved - 0.3
    assert studied() == (flipped, written)
    monkeypatch.setattr(identity, "digest_of_robustlit", lambda: "later")
    assert studied()[1] > written
    assert stamps("study") == models


def test_finished_batches_are_used_again_only_by_the_same_code(bars, run, monkeypatch):
    code = "from torch import nn\nclass Net(nn.Linear):\n  def forward(self, x): return super().forward({}.flatten(1))"
    write("net.py", code.format("x") + "\ndef make(): return Net(64, 4)")
    torch.save(nn.Linear(64, 4).state_dict(), "weights.pth")
    command = ("evaluate", "weights.pth", "model.factory=net.py:make", f"data.path={bars.data}", "out=test")
    examined, examine = [], Examiner.examine
    monkeypatch.setattr(Examiner, "examine", lambda *given, **more: examined.append(1) or examine(*given, **more))

    def full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(finish, "write_report", full_disk)
    assert "'test'" in run(*command).error
    assert (run(*command).status, len(examined)) == (1, 1)
    write("net.py", code.format("x.clamp(-9, 9)") + "\ndef make(): return Net(64, 4)")
    assert (run(*command).status, len(examined)) == (1, 2)


def test_a_full_disk_names_the_file(train, monkeypatch):
    def write_bytes(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    done = train("out=run")
    assert (done.status, str(Path("run/checkpoints/best.ckpt")) in done.error) == (1, True)


class TestReleasedFolder:
    """Written by release 0.1, with this command and ``overwrite=true``."""

    COMMAND = (
        *("train", "digits_standard", "model.factory=net.py:make", "threat=null", "trainer.max_epochs=2"),
        *("optimizer.lr=0.1", "checkpoints.count=1", "data.limit=50", "out=run"),
    )

    @pytest.fixture(autouse=True)
    def _copied(self, tmp_path):
        shutil.copytree(Path(__file__).with_name("release_0_1"), tmp_path, dirs_exist_ok=True)
        os.utime(tmp_path / "net.py", (0, 0))

    def test_keeps_its_training_and_is_evaluated_again(self, run):
        before, old = stamps("run"), read_report("run")
        assert (run(*self.COMMAND).status, stamps("run")) == (0, before)
        assert Path("run/report.html").is_file()
        assert (read_report("run").metrics, read_report("run").history) == (old.metrics, old.history)
        assert run("evaluate", "run", "model.factory=net.py:make", "data.limit=50").status == 0

    def test_is_another_run_after_an_edit(self, run):
        assert "optimizer.lr" in run(*self.COMMAND, "optimizer.lr=0.2").error
        write("net.py", Path("net.py").read_text().replace("Avg", "Max"))
        assert "edited" in run(*self.COMMAND).error

    def test_keeps_its_training_on_a_copy_of_a_set_with_no_test_split(self, bars, train):
        images, labels = bars.arrays["x_train"], bars.arrays["y_train"]
        for name, pixels in {"set": images, "copy": images, "other": images / 2}.items():
            np.savez(name, x=pixels, y=labels)
        assert train("data.path=set.npz", "out=old").status == 0
        write("old/.run", "0" * 64)
        Path("old/.files").unlink()
        before = stamps("old")
        assert train("data.path=other.npz", "out=old").status == 2
        assert (train("data.path=copy.npz", "out=old", "overwrite=true").status, stamps("old")) == (0, before)

    def test_its_config_deletes_nothing_wherever_it_is_copied(self, best, run):
        before = stamps("run")
        assert read_yaml(Path(shutil.copy("run/config.yaml", "mine.yaml")))["overwrite"]
        assert run("train", "mine.yaml", "seed=1").status == run("train", "run/config.yaml", "seed=1").status == 2
        assert stamps("run") == before

    def test_loses_only_its_own_files(self, best, run):
        mine = {write(f"run/{name}").relative_to("run") for name in ("checkpoints/mine.ckpt", "results/thesis.csv")}
        assert run("evaluate", best, "threat=null", "out=run", "overwrite=true").status == 0
        assert contents("run", "*/**/*").keys() == mine | {Path("results/clean.csv")}
