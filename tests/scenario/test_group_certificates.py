"""Ruled-out targets, and the brackets built on them, against linear programs and brute force."""

from itertools import permutations, product

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from scipy.stats import norm
from torch import nn

import robustlit
from robustlit.certify import SmoothedClassifier, Verifier
from robustlit.scenario import load_scenario
from robustlit.threat import Threat

CLASSES, THREAT = 6, Threat(eps=0.12)
THREATS = [{"sources": [0, 1], "targets": [3, 4, 5]}, {"sources": [2], "targets": [4, 5]}]


class Linear:
    """A linear model, images that it gets right, and the exact answers by linear programming."""

    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        weight = torch.eye(CLASSES) + 0.25 * torch.randn(CLASSES, CLASSES, generator=generator)
        self.network = nn.Sequential(nn.Flatten(), nn.Linear(CLASSES, CLASSES))
        self.network[1].load_state_dict({"weight": weight, "bias": -weight.sum(dim=1) / 2})
        self.images = torch.rand(60, 1, 2, 3, generator=generator)
        self.labels = self.network(self.images).argmax(dim=1)
        self.weight, self.bias = (part.detach().double().numpy() for part in self.network[1].parameters())
        corners = (corner.flatten(1).tolist() for corner in THREAT.box(self.images))
        self.boxes = [list(zip(*ends, strict=True)) for ends in zip(*corners, strict=True)]
        self.reachable = self.table(lambda box, t: self.best_lead(box, t, np.arange(CLASSES) != t) > 0)
        self.always_beaten = self.table(lambda box, t: any(self.best_lead(box, t, [c]) < 0 for c in self.others(t)))

    def table(self, question):
        return torch.tensor([[question(box, target) for target in range(CLASSES)] for box in self.boxes])

    @staticmethod
    def others(target):
        return [other for other in range(CLASSES) if other != target]

    def best_lead(self, box, target, rivals):
        gaps = self.weight[rivals] - self.weight[target]
        limits = self.bias[target] - self.bias[rivals]
        return -linprog([0] * CLASSES + [-1], np.c_[gaps, np.ones(len(gaps))], limits, bounds=[*box, (None, None)]).fun


@pytest.fixture(scope="module")
def linear():
    return Linear()


@pytest.mark.parametrize("method", ["auto", "ibp", "crown"])
def test_on_a_linear_model_a_target_is_ruled_out_exactly_when_some_class_always_beats_it(linear, method):
    verifier = Verifier(linear.network, (1, 2, 3), method=method, engine="native")
    ruled_out = verifier.certify(linear.images, THREAT, targets=torch.ones_like(linear.reachable)).ruled_out
    assert torch.equal(ruled_out, linear.always_beaten)
    assert not (ruled_out & linear.reachable).any()
    # Some of them only a runner-up keeps down.
    by_prediction = Verifier(linear.network, (1, 2, 3), method="ibp").certify(linear.images, THREAT).ruled_out
    assert (ruled_out & ~by_prediction).any()


def robustness(pairs, labels, team):
    """Over all images, or all teams."""
    own = [next(threat["targets"] for threat in THREATS if source in threat["sources"]) for source in range(3)]
    pools = [[{t for t in own[source] if row[t]} for row in pairs[labels == source].tolist()] for source in range(3)]
    if team is None:
        return np.mean([not reached for pool in pools for reached in pool])

    def wins(members):
        for first, second in permutations(range(3, CLASSES), 2):
            actors = product(members, repeat=2) if team.get("reuse") else permutations(members, 2)
            allowed = {first, second} & set(team.get("must_include", [first]))
            if allowed and any(first in one and second in other for one, other in actors):
                return True
        return False

    return np.mean([not wins(members) for members in product(*pools)])


def test_the_reported_brackets_are_those_of_the_linear_programs(linear):
    teams = {"lone": None, "pair": {"need": 2}, "reuse": {"need": 2, "reuse": True, "must_include": [3]}}
    scenarios = [{"name": name, "threats": THREATS, "team": team} for name, team in teams.items()]
    report = robustlit.evaluate(
        linear.network,
        (linear.images, linear.labels),
        threat=THREAT,
        scenario=scenarios,
        attack={"suite": "strong", "steps": 30, "queries": 10},
    )
    figures = {key.removeprefix("clean/"): figure.value for key, figure in report.metrics.items()}
    for name, team in teams.items():
        proved, true = (robustness(pairs, linear.labels, team) for pairs in (~linear.always_beaten, linear.reachable))
        sampling = 0.02 if team else 1e-9
        assert 0.1 < true < 0.9
        assert figures[f"group/{name}/certified"] == pytest.approx(proved, abs=sampling)
        assert figures[f"group/{name}/attacked"] == pytest.approx(true, abs=sampling)

    untouchable = (linear.reachable.sum(dim=1) == 1).double().mean().item()
    for end in ("certified", "attacked"):
        assert figures[f"group/untargeted/{end}"] == figures[f"{end}_accuracy"] == pytest.approx(untouchable)
    drawn = load_scenario("targeted").resolve("012345").targets_of(linear.labels, torch.arange(60), seed=0)
    assert figures["group/targeted/certified"] == pytest.approx(linear.always_beaten[drawn].double().mean().item())
    assert figures["group/targeted/attacked"] == pytest.approx(1 - linear.reachable[drawn].double().mean().item())


@pytest.mark.parametrize("threat", [Threat(eps=0.1), Threat(norm="l2", eps=0.15)], ids=["linf", "l2"])
def test_no_point_of_a_fine_grid_reaches_a_target_that_was_ruled_out_for_a_relu_network(threat):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(2, 12), nn.ReLU(), nn.Linear(12, 12), nn.ReLU(), nn.Linear(12, 6))
    images = torch.rand(40, 1, 1, 2)
    with torch.no_grad():
        for layer in network[1::2]:  # standardised, so that all classes occur
            values = network[: list(network).index(layer) + 1](images)
            layer.bias.sub_(values.mean(dim=0)).div_(values.std(dim=0))
            layer.weight.div_(values.std(dim=0)[:, None])
        offsets = torch.cartesian_prod(*[torch.linspace(-threat.eps, threat.eps, 61)] * 2)
        offsets = offsets[offsets.norm(dim=1) <= threat.eps] if threat.norm == "l2" else offsets
        answers = torch.stack([network((image[0] + offsets).clamp(0, 1)).argmax(dim=1) for image in images])
    reached = nn.functional.one_hot(answers, 6).any(dim=1)
    certificate = Verifier(network, (1, 1, 2)).certify(images, threat, targets=torch.ones_like(reached))
    assert not (certificate.ruled_out & reached).any()
    broken = reached.sum(dim=1) > 1
    assert broken.sum() >= 10 and certificate.ruled_out[broken].sum() > 0.5 * (~reached[broken]).sum()


def test_smoothing_rules_out_only_targets_that_the_exact_smoothed_classifier_never_answers():
    """One pixel, of which each class owns an interval, so that its probability under noise has a closed form."""
    sigma, threat, centres = 0.1, Threat(norm="l2", eps=0.08), torch.linspace(0.1, 0.9, 5)
    network = nn.Sequential(nn.Flatten(), nn.Linear(1, 5))
    network[1].load_state_dict({"weight": centres[:, None], "bias": -centres.square() / 2})
    pixels = torch.linspace(0.1, 0.9, 25)
    points = pixels.numpy()[:, None] + np.linspace(-threat.eps, threat.eps, 201)
    chances = np.diff(norm.cdf([-np.inf, 0.2, 0.4, 0.6, 0.8, np.inf], points[..., None], sigma))
    reached = nn.functional.one_hot(torch.from_numpy(chances.argmax(axis=2)), 5).any(dim=1)
    certificate = SmoothedClassifier(network, sigma=sigma, n=2000).certify(
        pixels.view(-1, 1, 1, 1), threat, indices=torch.arange(25), seed=0, targets=torch.ones_like(reached)
    )
    assert not (certificate.ruled_out & reached).any()
    far = (pixels[:, None] - centres).abs() > 0.45
    assert certificate.ruled_out[far].all() and (far & ~certificate.certified[:, None]).any()
