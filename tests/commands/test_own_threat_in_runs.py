import csv
import json
from pathlib import Path

import pytest

import robustlit
from robustlit.errors import InputError

SOURCE = """
from pathlib import Path

from robustlit import Threat

Path("imported").touch()


class Plain(Threat):
    gain: float = 1.0
    unused: tuple[int, int] = (1, 2)

    def limits(self, images):
        highest = images.new_full((len(images), 1), self.gain * self.eps)
        return -highest, highest

    def render(self, images, parameters):
        return images + parameters[..., None, None]


class Shift(Plain):
    def enclose(self, images):
        return images - self.gain * self.eps, images + self.gain * self.eps
"""
QUICK = ("threat.eps=0.02", "trainer.max_epochs=2", "checkpoints.count=0")


@pytest.fixture(autouse=True)
def _source(run):
    Path("own.py").write_text(SOURCE)


def report_in(folder):
    return json.loads(Path(folder, "report.json").read_text())


def test_a_saved_threat_is_never_imported_and_is_told_from_an_edited_one(run, bars):
    claims = "claims=[{metric: clean/robust_accuracy, value: 0.01, threat: {name: own.py:Shift, eps: 0.01, gain: 2}}]"
    own = ("threat.name=own.py:Shift", "threat.gain=2", claims)
    assert run("train", bars.recipe, *own, *QUICK, "out=first").status == 0
    first, checkpoint = report_in("first"), "first/checkpoints/best.ckpt"
    assert first["threat"].items() >= {"name": "own.py:Shift", "eps": 0.02, "gain": 2, "unused": [1, 2]}.items()
    assert [verdict["status"] for verdict in first["claims"]] == ["proved"]

    assert run("evaluate", checkpoint, "threat.name=own.py:Shift", "out=again").status == 0
    assert all(report_in("again")[key] == first[key] for key in ("threat", "claims"))

    Path("own.py").write_text(SOURCE + "\nEDITED = True\n")
    Path("imported").unlink()
    for keys in ([], ["threat.eps=0.01"]):
        assert "name it again with threat.name=FILE.py:Shift" in run("evaluate", checkpoint, *keys).error
    loaded = robustlit.load_model(checkpoint)
    for options in ({}, {"threat": loaded.card.threat}):
        with pytest.raises(InputError, match="name it again"):
            robustlit.evaluate(loaded, bars.data, **options)
    assert run("evaluate", checkpoint, "threat=null", "out=clean").status == 0
    assert run("evaluate", checkpoint, "threat.norm=linf", "threat.eps=0.02", "out=ball").status == 0
    assert run("compare", "first", "ball", "out=with_ball").status == 0
    assert not Path("imported").exists()

    assert run("evaluate", checkpoint, "threat.name=own.py:Shift", "out=edited").status == 0
    for folder in ("ball", "edited"):
        assert [verdict["status"] for verdict in report_in(folder)["claims"]] == ["untested"]
    assert run("compare", "first", "again", "edited", "out=all").status == 0
    assert "differ in data or threat model" in Path("all/compare.html").read_text()
    with Path("all/compare.csv").open(encoding="utf-8-sig") as file:
        kinds = {row["run"]: row["norm"] for row in csv.DictReader(file)}
    assert kinds["first"] == kinds["again"] != kinds["edited"]


@pytest.mark.parametrize(("name", "method"), [("Plain", "adversarial"), ("Shift", "ibp"), ("Shift", "mtl_ibp")])
def test_methods_train_against_it(run, bars, name, method):
    assert run("train", bars.recipe, f"threat.name=own.py:{name}", f"method={method}", *QUICK, "out=run").status == 0
    metrics = report_in("run")["metrics"]
    assert metrics["clean/attacked_accuracy"]["value"] > 0.4
    assert ("clean/certified_accuracy" in metrics) == (name == "Shift")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["threat.gian=2"], "unknown key 'gian'; did you mean 'gain'"),
        (["threat.gain=much"], "gain cannot be 'much'"),
        (["threat.norm=l2"], "takes the place of a ball"),
        (["threat.name=own.py:Path"], "must be your own subclass of robustlit.Threat"),
        (["threat.name=brightness"], "threat.name cannot be 'brightness'"),
        (["threat.name=own.py:Plain"], "method crown_ibp: the threat Plain does not define enclose"),
        (["method=gaussian_noise"], "method gaussian_noise: the threat Shift does not define l2_per_eps"),
        (["method=sabr"], "method sabr moves pixels within a norm ball"),
    ],
)
def test_bad_pairings_and_settings_are_refused_before_any_work(run, bars, keys, message):
    result = run("train", bars.recipe, "threat.name=own.py:Shift", *QUICK, *keys, "out=run")
    assert result.status == 2 and message in result.error and not Path("run").exists()
