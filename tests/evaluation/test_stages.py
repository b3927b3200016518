"""Provers and attacks as stages over one record."""

import csv

import numpy as np
import pytest
import torch
from torch import nn

import robustlit
from robustlit.analysis import Goal, Record
from robustlit.attacks.ledger import Ledger
from robustlit.certify.native import NativeEngine
from robustlit.data import Batch
from robustlit.errors import InputError, SoundnessError
from robustlit.models import Classifier, classifier
from robustlit.threat import Threat

EPS = 0.08
THREAT = {"eps": EPS}

OWN = """
import torch
from robustlit.analysis import Stage


class Corners(Stage):
    def __init__(self, shift: float = 1.0):
        self.shift = shift

    def run(self, record):
        layer, images = record.classifier.network[1], record.batch.images
        for target in record.classes.tolist():
            rows = record.open[:, target].nonzero()[:, 0]
            step = (layer.weight[target] - layer.weight[record.prediction[rows]]).sign().view_as(images[rows])
            record.submit(rows, (images[rows] + self.shift * record.threat.eps * step).clamp(0, 1), self.name)


class Boast(Stage):
    proves = True

    def run(self, record):
        record.rule_out(record.open, self.name)


class Careless(Stage):
    def run(self, record):
        record.classifier.network.train()(record.batch.images.mul_(0.1))
        record.prediction.zero_()


class Unsworn(Boast):
    proves = False


class ByLabel(Boast):
    def run(self, record):
        record.rule_out(record.all_but(record.batch.labels), self.name)


class ByMask(Stage):
    def run(self, record):
        record.submit(record.open.any(dim=1), record.batch.images, self.name)


def step(network, images, labels, wins, threat, share: float = 0.0):
    images.requires_grad_()
    torch.nn.functional.cross_entropy(network(images), labels).backward()
    return threat.project(images + share * threat.eps * images.grad.sign(), around=images)
"""


@pytest.fixture
def own(tmp_path):
    (file := tmp_path / "own.py").write_text(OWN)
    return file


def run(linear, *stages, **options):
    return linear.evaluate(threat=THREAT, evaluation={"stages": stages, "trials": 200}, **options)


def value(report, key):
    return report.metrics[f"clean/{key}"].value


def exact(linear):
    return (linear.holds(EPS) & (linear.predict() == linear.labels)).float().mean().item()


def test_knowledge_at_one_size_holds_at_the_others(linear):
    images, rows = linear.images[:2], torch.arange(2)
    record = Record(Classifier(linear.network).probed(images), Batch(images, rows, rows), Threat(eps=0.3))
    record.answer(linear.predict(images))
    others = record.all_but(record.prediction)
    at = {eps: record.asking(Threat(eps=eps), [Goal(others)]) for eps in (0.01, 0.02, 0.3, 0.9, 0.95)}
    at[0.02].rule_out(others & (rows == 0)[:, None], "hand")
    rival = linear.images[linear.predict() != record.prediction[1]][:1].clamp(0.1, 0.9)
    assert at[0.3].submit(rows[1:], 1 - images[1:].round(), "too far").tolist() == [-1]
    at[0.9].submit(rows[1:], rival, "hand")
    assert [view.proved.tolist() for view in at.values()] == [[True, False]] * 2 + [[False, False]] * 3
    assert [bool(view.open[1].any()) for view in at.values()] == [True] * 3 + [False] * 2


@pytest.mark.parametrize("stages", [("ibp", "pgd"), ("pgd", "crown"), ("fgsm", "probe", "dual", "every_target")])
def test_any_order_closes_the_bracket_of_a_linear_model(linear, stages):
    report = run(linear, *stages)
    assert value(report, "certified_accuracy") == value(report, "attacked_accuracy") == pytest.approx(exact(linear))
    assert value(report, "broken") == pytest.approx((~linear.holds(EPS)).float().mean()) and not value(report, "open")


def test_no_image_is_worked_on_once_it_is_decided(linear, monkeypatch):
    bounded, searched, bounds, start = set(), set(), NativeEngine.pair_bounds, Ledger.try_images
    monkeypatch.setattr("robustlit.analysis.pipeline.AUDIT_EVERY", 1000)
    monkeypatch.setattr("robustlit.evaluation.evaluator.check_masking", lambda *_, **__: [])
    monkeypatch.setattr(
        NativeEngine, "pair_bounds", lambda *a, **k: bounded.update(a[2].rows.tolist()) or bounds(*a, **k)
    )
    monkeypatch.setattr(Ledger, "try_images", lambda s: searched.update(s.open.nonzero()[:, 0].tolist()) or start(s))
    holds = set(linear.holds(EPS).nonzero()[:, 0].tolist())
    run(linear, "pgd", "ibp")
    assert bounded == holds
    searched.clear()
    run(linear, "ibp", "pgd")
    assert searched - {0} == set(range(101)) - holds - {0}  # the first image is audited


def test_the_examples_of_the_provers_probe_count_and_are_named(linear, tmp_path):
    def idle(network, images, labels, wins, threat):
        return images

    report = linear.evaluate(threat=THREAT, attack="none", attacks=[idle], out=tmp_path)
    assert report.attack.name == "custom idle + probe" and set(report.sets["clean"].broken_by) == {"probe"}
    with (tmp_path / "results" / "clean.csv").open() as file:
        fallen = [int(row["index"]) for row in csv.DictReader(file) if row["broken_by"]]
    assert fallen and not linear.holds(EPS)[fallen].any()


def test_a_network_is_probed_once(linear, monkeypatch):
    probes, probed = [], Classifier.probed
    monkeypatch.setattr(classifier.Classifier, "probed", lambda *given: probes.append(1) or probed(*given))
    shifts = {"dim": (linear.images * 0.9, linear.labels)}
    linear.evaluate(threat=THREAT, scenario="targeted", shifts=shifts, evaluation={"batch_size": 30})
    assert len(probes) == 1


def test_a_users_stage_has_checked_settings_and_only_proposes(linear, own):
    name = f"{own}:Corners"
    report = run(linear, name)
    assert value(report, "attacked_accuracy") == pytest.approx(exact(linear)) and report.attack.name == "Corners"
    with pytest.raises(InputError, match="outside the threat"):
        run(linear, {"name": name, "shift": 2})
    with pytest.raises(InputError, match="did you mean 'shift'"):
        run(linear, {"name": name, "shif": 2})


def test_a_careless_stage_changes_nothing_for_the_others(linear, own):
    linear.network.extend([nn.BatchNorm1d(4), nn.Dropout()]).eval()
    spoiled, plain = run(linear, f"{own}:Careless", "ibp", "pgd"), run(linear, "ibp", "pgd")
    assert spoiled.metrics == plain.metrics and not linear.network[2].running_mean.any()


@pytest.mark.parametrize(
    ("name", "message"), [("Unsworn", "proves = True"), ("ByLabel", "rules out a prediction"), ("ByMask", "indices")]
)
def test_a_slip_in_a_stage_is_named(linear, own, name, message):
    with pytest.raises(InputError, match=f"stage {name} .*{message}"):
        run(linear, f"{own}:{name}", "pgd")


def test_an_attack_is_told_the_class_to_leave_even_where_that_is_not_the_label(linear):
    def spy(network, images, labels, wins, threat):
        assert torch.equal(labels, network(images).argmax(dim=1))
        seen.append(len(labels))
        return images

    seen = []
    report = linear.evaluate(threat=THREAT, certify="ibp", attack="none", attacks=[spy])
    (tally,) = report.attack.outside
    holds = linear.holds(EPS)
    assert tally.points == (~holds).sum() and sum(seen) == tally.points + holds[::32].sum() > tally.points  # the audit


def test_a_pair_is_saved_once_whatever_the_radii(linear, tmp_path):
    linear.evaluate(threat=THREAT, certify={"radii": [0.02, 0.05]}, attack={"save": True}, out=tmp_path)
    with np.load(tmp_path / "examples" / "clean" / "0.npz") as saved:
        pairs, examples = list(zip(saved["index"], saved["prediction"], strict=True)), torch.tensor(saved["example"])
    assert len(set(pairs)) == len(pairs) and linear.predict(examples).tolist() == [target for _, target in pairs]


def test_a_users_prover_is_audited(linear, own, tmp_path):
    with pytest.raises(SoundnessError, match="broke the certificate"):
        linear.evaluate(threat={"eps": 0.5}, evaluation={"stages": [f"{own}:Boast", "pgd"]}, out=tmp_path / "run")


def test_a_users_prover_is_not_passed_off_as_smoothing(linear, own):
    with pytest.raises(InputError, match="smoothed, so Boast cannot prove"):
        run(linear, f"{own}:Boast", certify={"sigma": 0.5})


def test_a_users_attack_function_has_checked_settings(linear, own):
    def left(**settings):
        attack = {"suite": "none", "custom": [{"name": f"{own}:step", **settings}]}
        return value(linear.evaluate(threat=THREAT, certify="none", attack=attack), "attacked_accuracy")

    listed = value(run(linear, {"name": f"{own}:step", "share": 1}), "attacked_accuracy")
    assert left(share=1) == listed == value(run(linear, "fgsm"), "attacked_accuracy") < left()
    with pytest.raises(InputError, match="share cannot be 'much'"):
        left(share="much")


@pytest.mark.parametrize(
    ("stages", "options", "message"),
    [
        (["ibp", "pdg"], {}, "did you mean 'pgd'"),
        ([{"name": "apgd", "loss": "mdmull"}], {}, "did you mean 'mdmul'"),
        ([{"name": "crown", "steps": 3}], {}, "no settings of its own"),
        (["probe", "pgd"], {}, "lists no bound"),
        (["pgd", "pgd"], {}, "twice"),
        (["ibp"], {"attack": {"eps": 0.2}}, "lists no attack"),
        (["smoothing"], {}, "needs certify.sigma"),
        (["ibp"], {"certify": {"sigma": 0.5}}, "what is deployed is smoothed"),
        (["ibp"], {"attack": "strong"}, "replaces certify.method and attack.suite"),
        (["pgd"], {"attack": {"teams": ["random"]}}, "a scenario with a team"),
    ],
)
def test_a_list_that_makes_no_sense_is_refused(linear, stages, options, message):
    with pytest.raises(InputError, match=message):
        run(linear, *stages, **options)


def test_the_cost_of_a_search_is_its_gradients(linear):
    report = run(linear, {"name": "apgd", "search": "fgsm"})
    assert value(report, "gradients") == pytest.approx(value(report, "accuracy"))
    assert report.attack.name == "apgd (search=fgsm)"
    assert run(linear, "pgd", "square", attack={"steps": 2, "queries": 5}).attack.name == (
        "pgd (steps=2, queries=5) + square (queries=5)"
    )


def test_a_team_that_looks_first_needs_fewer_attempts(tmp_path):
    """Each of two sources can pass as just one of three targets: random order takes (6 + 1) / (2 + 1) attempts."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(5, 5, bias=False))
    network[1].weight.data = torch.eye(5)
    images = torch.tensor([[0.6, 0, 0.55, 0, 0], [0, 0.6, 0, 0.55, 0]]).repeat(4, 1).view(8, 1, 1, 5)
    report = robustlit.evaluate(
        network,
        (images, torch.arange(8) % 2),
        threat={"eps": 0.1},
        scenario={"name": "pair", "threats": [{"sources": [0, 1], "targets": [2, 3, 4]}], "team": {"need": 1}},
        attack={"teams": ["random", "prior", "md_before", "md_after"]},
        evaluation={"trials": 2000},
        out=tmp_path,
    )
    assert value(report, "group/pair/attempts_random") == pytest.approx(7 / 3, abs=0.1)
    assert [value(report, f"group/pair/attempts_{name}") for name in ("prior", "md_before", "md_after")] == [1] * 3
    assert "pair: attempts, md_after" in (tmp_path / "report.html").read_text()
