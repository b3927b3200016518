from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import robustlit
from robustlit.reporting import read_report

NETS = """
from torch import nn

def make(num_classes=4):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes))
"""


@pytest.fixture
def best(trained):
    return trained / "checkpoints" / "best.ckpt"


def test_a_checkpoint_needs_nothing_else_and_all_entry_points_agree(bars, trained, best, run):
    done = run("evaluate", best, "attack.steps=5", "out=test")
    assert (done.status, "Certified" in done.out, str(Path("test/report.html")) in done.out) == (0, True, True)
    from_python = robustlit.evaluate(robustlit.load_model(best), bars.data, attack={"steps": 5})
    assert read_report("test").metrics == read_report(trained).metrics == from_python.metrics


def test_a_run_folder_is_all_its_checkpoints(trained, run):
    assert run("evaluate", trained, "attack.suite=none", "out=test").status == 0
    report, original = read_report("test"), read_report(trained)
    assert report.model.sha256 == original.model.sha256
    assert [snapshot.step for snapshot in report.history] == [snapshot.step for snapshot in original.history]


def test_a_state_dict_needs_only_its_factory(bars, run):
    Path("nets.py").write_text(NETS)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 4))
    torch.save({"model": nn.DataParallel(network).state_dict()}, "mine.pth")
    assert run("evaluate", "mine.pth", "model.factory=nets.py:make", f"data.path={bars.data}", "out=test").status == 0
    network.cpu()  # DataParallel moves it to a GPU, if there is one
    right = network(torch.from_numpy(bars.arrays["x_test"])).argmax(dim=1).numpy() == bars.arrays["y_test"]
    assert read_report("test").metrics["clean/accuracy"].value == pytest.approx(right.mean())


def test_a_set_that_lacks_the_last_class_is_matched_to_the_model(bars, run):
    Path("nets.py").write_text(NETS)
    torch.save(nn.Sequential(nn.Flatten(), nn.Linear(64, 4)).state_dict(), "mine.pth")
    np.savez("three.npz", x_test=bars.arrays["x_test"], y_test=bars.arrays["y_test"] % 3)
    assert run("evaluate", "mine.pth", "model.factory=nets.py:make", "data.path=three.npz", "out=test").status == 0
    assert read_report("test").classes == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("claim", "status", "verdict"),
    [
        ("{metric: certified_accuracy, value: 0.01}", 0, "proved"),
        ("{metric: certified_accuracy, value: 0.999}", 3, "refuted"),
    ],
)
def test_the_status_gates_a_release(best, run, claim, status, verdict):
    assert run("evaluate", best, f"claims=[{claim}]", "out=test").status == status
    assert [found.status for found in read_report("test").claims] == [verdict]


def test_a_claim_that_ends_unjudged_does_not_pass(best, run):
    # The ball is larger than the one that is attacked, so that only a refutation could have judged it.
    done = run("evaluate", best, "claims=[{metric: robust_accuracy, value: 0.1, threat: {eps: 0.3}}]", "out=test")
    assert (done.status, "was not judged" in done.error) == (2, True)
    assert [verdict.status for verdict in read_report("test").claims] == ["untested"]


def test_a_small_sample_does_not_open_the_gate(best, run):
    settings = ("evaluate", best, "certify.method=none", "data.limit=10", "threat.eps=0.1")
    assert run(*settings, "out=plain").status == 0
    figure = read_report("plain").metrics["clean/attacked_accuracy"]
    claim = "claims=[{{metric: attacked_accuracy, value: {}, must_survive: {}}}]".format
    asked = [(figure.value + 0.01, "false"), (figure.value, "false"), (figure.value, "true")]
    assert figure.value + 0.01 < figure.interval[1]
    assert [run(*settings, claim(*terms)).status for terms in asked] == [3, 0, 3]


def test_nothing_that_a_checkpoint_names_is_imported_or_resolved(best, run):
    Path("named.py").write_text("open('imported', 'w')\ndef make(): pass")
    checkpoint = torch.load(best, weights_only=True)
    checkpoint["robustlit"]["config"] |= {"attack": {"custom": ["named.py:make"]}, "out": "${oc.env:HOME}"}
    torch.save(checkpoint, "attack.ckpt")
    assert run("evaluate", "attack.ckpt").status == 0
    checkpoint["robustlit"]["model"] = {"factory": "named.py:make"}
    torch.save(checkpoint, "factory.ckpt")
    assert "model.factory" in run("evaluate", "factory.ckpt").error
    assert not Path("imported").exists()


def test_the_run_that_made_a_checkpoint_is_never_replaced_by_its_evaluation(trained, best, run):
    done = run("evaluate", best, f"out={trained}", "overwrite=true")
    assert (done.status, best.is_file()) == (2, True)


def test_compare_lays_runs_side_by_side(trained, best, run):
    assert run("evaluate", best, "certify.method=ibp", "out=loose").status == 0
    assert run("compare", trained, "loose", "out=both").status == 0
    assert {file.suffix for file in Path("both").iterdir()} >= {".html", ".csv", ".md", ".tex"}


def broken_inputs(best, arrays):
    images, labels = arrays["x_test"], arrays["y_test"]
    Path("cut.ckpt").write_bytes(best.read_bytes()[:5000])
    checkpoint = torch.load(best, weights_only=True)
    torch.save({"weight": torch.zeros(3)}, "other.pth")
    list(checkpoint["state_dict"].values())[-1].fill_(torch.nan)
    torch.save(checkpoint, "nan.ckpt")
    np.savez("labels.npz", x_test=images, y_test=labels + 3)
    np.savez("pixels.npz", x_test=images * 4 - 2, y_test=labels)
    np.savez("empty.npz", x_test=images[:0], y_test=labels[:0])
    Path("photos/0").mkdir(parents=True)
    Path("photos/0/torn.png").write_bytes(b"\x89PNG\r\n")
    Path("deep.yaml").write_text("a: " + "[" * 100 + "]" * 100)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("cut.ckpt", "cut off"),
        ("nan.ckpt", "NaN"),
        ("missing.ckpt", "missing.ckpt"),
        ("other.pth model.name=mlp data.name=digits", "other.pth"),
        ("BEST data.path=labels.npz", "class"),
        ("BEST data.path=pixels.npz", "[0, 1]"),
        ("BEST data.path=empty.npz", "no images"),
        ("BEST data.path=photos", "torn.png"),
        ("BEST threat.eps=8", "8/255"),
        ("BEST deep.yaml", "limit"),
        ("BEST certify.method=smoothing", "certify.sigma"),
        ("BEST certify.sigma=0.01 threat.norm=l2 certify.n=100", "certify.n"),
        ("BEST scenario=exam", "exam"),
        ("BEST evaluation.trials=100000000000", "evaluation.trials"),
        ("BEST trainer.strategy=dpp", "dpp"),
    ],
)
def test_bad_input_gets_one_line_and_no_report(bars, best, run, arguments, cause):
    broken_inputs(best, bars.arrays)
    done = run("evaluate", *arguments.replace("BEST", str(best)).split(), "out=test")
    assert (done.status, done.error.count("\n")) == (2, 1)
    assert cause in done.error
    assert not Path("test/report.json").exists()
