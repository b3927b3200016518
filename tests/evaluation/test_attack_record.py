"""Escalation, and a report that says which attack really ran."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import robustlit
from robustlit.errors import InputError
from robustlit.evaluation import escalation
from robustlit.evaluation.examiner import Examiner
from robustlit.reporting import compare

EPS = 0.08
OPTIONS = {"threat": {"eps": EPS}, "certify": "none"}


class Misleading(nn.Module):
    """The same values, with a gradient that points the wrong way, so that only Square can win."""

    def forward(self, logits):
        return 2 * logits.detach() - logits


def misled(linear, **options):
    network = nn.Sequential(linear.network, Misleading())
    attack = {"steps": 3, "queries": 300} | options.pop("attack", {})
    return robustlit.evaluate(network, (linear.images, linear.labels), attack=attack, **OPTIONS, **options)


def exact(linear, images=None):
    return (linear.holds(EPS, images) & (linear.predict(images) == linear.labels)).float().mean().item()


def everything_said(folder):
    compare([folder], folder / "compared")
    return [(folder / name).read_text() for name in ("report.json", "report.html")] + [
        path.read_text() for path in (folder / "compared").iterdir() if path.suffix in (".html", ".csv")
    ]


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr(escalation, "SAMPLES", (16, 24))


def test_each_set_escalates_when_its_sample_falls(linear, small_samples, tmp_path):
    dim = linear.images * 0.8 + 0.1
    report = misled(linear, shifts={"dim": (dim, linear.labels)}, attack={"save": True}, out=tmp_path)
    alone = misled(linear, attack={"escalate": False})
    assert alone.metrics["clean/attacked_accuracy"].value > exact(linear) + 0.15
    for step, images in zip(report.attack.escalations, (linear.images, dim), strict=True):
        left = report.metrics[f"{step.set}/attacked_accuracy"].value
        assert left == pytest.approx(exact(linear, images), abs=0.05)
        assert (step.sampled, step.escalated_to, step.survivors - step.fell_in_all) == (24, "strong", round(101 * left))
        saved = [np.load(path)["index"] for path in (tmp_path / "examples" / step.set).iterdir()]
        assert len(np.concatenate(saved)) == sum(report.sets[step.set].broken_by.values())
    assert all("escalated to strong on clean, dim" in text for text in everything_said(tmp_path))


def test_escalation_does_not_depend_on_batches_or_interruptions(linear, small_samples, tmp_path, monkeypatch):
    expected, revisit, stages = misled(linear), Examiner.revisit, []

    def interrupted(self, *arguments):
        stages.append(arguments[-1])
        if stages.count("strong") == 2:
            raise KeyboardInterrupt
        return revisit(self, *arguments)

    monkeypatch.setattr(Examiner, "revisit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        misled(linear, evaluation={"batch_size": 40}, out=tmp_path)
    stages[:] = ["strong"] * 2
    resumed = misled(linear, evaluation={"batch_size": 40}, out=tmp_path)
    assert stages == ["strong"] * 3
    assert (resumed.metrics, resumed.sets, resumed.attack) == (expected.metrics, expected.sets, expected.attack)


def test_an_attack_that_holds_up_is_not_escalated(linear):
    report = linear.evaluate(**OPTIONS)
    (step,) = report.attack.escalations
    assert (report.attack.name, step.fell, step.escalated_to) == ("pgd", 0, None)
    assert report.metrics["clean/attacked_accuracy"].value == pytest.approx(exact(linear))
    assert not linear.evaluate(threat={"eps": EPS}).attack.escalations  # the proofs leave no room


def timid(network, images, labels, wins, threat, *, spoiled):
    return images.masked_fill(torch.isin(labels, torch.tensor(spoiled)).view(-1, 1, 1, 1), torch.nan)


@pytest.mark.parametrize("batch_size", [7, 101])
def test_mostly_thrown_out_points_give_no_figure_and_a_few_are_made_up_for(linear, batch_size, tmp_path):
    evaluate = partial(linear.evaluate, **OPTIONS, attack="none", evaluation={"batch_size": batch_size})
    with pytest.raises(InputError, match="timid gave points that are NaN or outside"):
        evaluate(attacks=[partial(timid, spoiled=[0, 1, 2])])
    report = evaluate(attacks=[partial(timid, spoiled=[0])], out=tmp_path)
    correct, zeros = linear.predict() == linear.labels, linear.labels == 0
    left, thrown_out = correct & (linear.holds(EPS) | ~zeros), int((correct & zeros).sum())
    assert report.metrics["clean/attacked_accuracy"].value == pytest.approx(left.float().mean())
    name = f"custom timid ({thrown_out} of {correct.sum()} points thrown out) + pgd on {thrown_out} images"
    assert all(name in text for text in everything_said(tmp_path))


def test_autoattack_is_named_by_what_ran(linear, tmp_path, monkeypatch):
    peer, ran = pytest.importorskip("pyautoattack"), []

    def run(self, images, labels, **options):
        ran.append(self.attacks_to_run)
        return images, labels

    monkeypatch.setattr(peer.AutoAttack, "run_standard_evaluation", run)
    options = OPTIONS | {"attack": {"suite": "autoattack", "steps": 2, "queries": 0}}
    assert linear.evaluate(**options).attack.name == "autoattack"
    assert ran.pop() == ["apgd-ce", "apgd-t", "fab-t", "square"]
    played = linear.evaluate(**options, scenario="targeted")
    assert played.attack.name == "autoattack + strong (steps=2, queries=0) for the scenarios"
    two = nn.Sequential(linear.network, nn.Linear(4, 2))
    robustlit.evaluate(two, (linear.images, two(linear.images).argmax(dim=1)), **options, out=tmp_path)
    assert ran.pop() == ["apgd-ce", "fab-t", "square"]
    assert all("reduced autoattack (without apgd-t)" in text for text in everything_said(tmp_path))
