"""Interruptions, full memory, a full disk and a false proof."""

import errno
import os

import numpy as np
import pytest
import torch
from torch import nn

import robustlit
from robustlit.certify.native import NativeEngine
from robustlit.errors import InputError, RobustlitError, SoundnessError
from robustlit.evaluation.examiner import Examiner

OPTIONS = {"threat": {"eps": 0.08}, "evaluation": {"batch_size": 20}}


@pytest.fixture
def examined(monkeypatch):
    """The sizes of the batches that were examined. ``examined.before`` runs ahead of each."""

    class Sizes(list):
        def before(self, size):
            pass

    sizes, examine = Sizes(), Examiner.examine

    def spy(self, batch, *arguments, **options):
        sizes.before(len(batch.labels))
        sizes.append(len(batch.labels))
        return examine(self, batch, *arguments, **options)

    monkeypatch.setattr(Examiner, "examine", spy)
    return sizes


def interrupt(linear, examined, out):
    def stop(_):
        if len(examined) == 3:
            raise KeyboardInterrupt

    examined.before = stop
    with pytest.raises(KeyboardInterrupt):
        linear.evaluate(**OPTIONS, out=out)
    del examined.before
    examined.clear()
    assert not (out / "report.json").exists()


def test_an_interrupted_evaluation_goes_on_from_its_finished_images(linear, examined, tmp_path):
    interrupt(linear, examined, tmp_path)
    resumed = linear.evaluate(**OPTIONS, out=tmp_path)
    assert sum(examined) == 101 - 60
    assert resumed.metrics == linear.evaluate(**OPTIONS).metrics


@pytest.mark.parametrize("change", ["weights", "pixels", "labels", "settings"])
def test_results_are_reused_only_when_everything_matches(linear, examined, tmp_path, change):
    interrupt(linear, examined, tmp_path)
    linear.network[1].bias[0] += change == "weights"
    linear.images[100, 0, 0, 0] *= change != "pixels"
    linear.labels[0] = (linear.labels[0] + (change == "labels")) % 4
    options = OPTIONS | ({"threat": {"eps": 0.05}} if change == "settings" else {})
    with pytest.raises(InputError, match="holds a different run"):
        linear.evaluate(**options, out=tmp_path)
    linear.evaluate(**options, out=tmp_path, overwrite=True)
    assert sum(examined) == 101


def test_the_batch_is_halved_until_it_fits(linear, examined):
    expected, room = linear.evaluate(**OPTIONS).metrics, 6

    def allocate(size):
        if size > room:
            raise torch.OutOfMemoryError

    examined.clear()
    examined.before = allocate
    assert linear.evaluate(**OPTIONS).metrics == expected
    assert max(examined) == 5
    room = 0
    with pytest.raises(RobustlitError, match="even one image"):
        linear.evaluate(**OPTIONS)


def test_a_full_disk_leaves_the_earlier_files_whole(linear, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    linear.evaluate(out=tmp_path)
    before = files()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        linear.evaluate(out=tmp_path)
    assert files() == before


def test_a_broken_certificate_stops_the_run_and_saves_the_example(linear, tmp_path, monkeypatch):
    bounds = NativeEngine.pair_bounds
    monkeypatch.setattr(NativeEngine, "pair_bounds", lambda *given, **how: bounds(*given[:3], given[3].at(0), **how))
    with pytest.raises(SoundnessError, match="broke the certificate"):
        linear.evaluate(threat={"eps": 0.5}, out=tmp_path)
    with np.load(tmp_path / "broken_certificate.npz") as saved:
        image, example = torch.from_numpy(saved["image"]), torch.from_numpy(saved["example"])
    assert (example - image).abs().max() <= 0.5 + 1e-6
    assert (linear.predict(example) != linear.predict(image)).all()
    assert not (tmp_path / "report.json").exists()


def test_more_trials_than_a_team_can_hold_are_refused_before_any_work():
    team = {"name": "crowd", "threats": [{"sources": "0-19", "targets": [20]}], "team": {"need": 1}}
    network, data = nn.Sequential(nn.Flatten(), nn.Linear(4, 21)), (torch.rand(21, 1, 2, 2), torch.arange(21))
    with pytest.raises(InputError, match="limit of 5,000,000"):
        robustlit.evaluate(network, data, threat={"eps": 0.1}, scenario=team, evaluation={"trials": 10**7})
