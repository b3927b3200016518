"""Threats whose parameters are not pixels, against closed forms and dense grids."""

import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import robustlit
from robustlit.attacks import Victim, attack, check_masking, mistakes, training_pgd
from robustlit.certify import Verifier
from robustlit.certify.lirpa_bridge import installed
from robustlit.data.imageset import Batch
from robustlit.errors import InputError
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Ball, Linf, NamedThreat, Threat


class Unprovable(Threat):
    gain: float = 1.0

    def limits(self, images):
        highest = images.new_full((len(images), 1), self.gain * self.eps)
        return -highest, highest

    def render(self, images, parameters):
        return images + parameters[..., None, None]


class Brightness(Unprovable):
    def enclose(self, images):
        return images - self.gain * self.eps, images + self.gain * self.eps

    def l2_per_eps(self, shape):
        return self.gain * math.sqrt(math.prod(shape))


class ThroughNumpy(Brightness):
    def render(self, images, parameters):
        return torch.from_numpy(images.numpy() + parameters.numpy()[..., None, None])


class Ripple(Threat):
    """Many separate pits in two parameters with units of their own, of which one goes one way only."""

    def limits(self, images):
        return (self.eps * torch.tensor(ends).expand(len(images), 2) for ends in ([0.0, -100], [0.3, 100]))

    def render(self, images, parameters):
        height, phase = parameters.T[..., None, None, None]
        return images + height * torch.sin(phase * torch.arange(16.0).view(4, 4) / 100)


class NoGradients(nn.Module):
    def forward(self, logits):
        return logits.detach()


def linear(*, monotone=False):
    """With ``monotone`` every margin has weights of one sign, so the box's worst corner is a shift of brightness."""
    layer, images = nn.Linear(16, 3), 0.3 + 0.4 * torch.rand(60, 1, 4, 4)
    with torch.no_grad():
        layer.weight.copy_(torch.rand(3, 16).cumsum(dim=0) if monotone else torch.randn(3, 16))
        layer.bias.copy_(-0.5 * layer.weight.sum(dim=1))
    network = nn.Sequential(nn.Flatten(), layer).eval()
    return network, Batch(images, network(images).argmax(dim=1), torch.arange(len(images)))


def falls_on_grid(network, batch, threat, steps):
    lower, upper = (end[0] for end in threat.limits(batch.images))
    grid = torch.cartesian_prod(*(torch.linspace(*ends, steps) for ends in zip(lower, upper, strict=True)))
    points = grid.view(len(grid), -1)
    made = (threat.render(image.expand(len(points), 1, 4, 4), points).clamp(0, 1) for image in batch.images)
    return torch.stack([(network(each).argmax(dim=1) != y).any() for each, y in zip(made, batch.labels, strict=True)])


def attacked(network, batch, threat, **settings):
    return attack(Victim(network), batch, mistakes(batch.labels, 3), threat, AttackSettings(**settings), seed=0)


@pytest.mark.parametrize("engine", ["native", "auto_lirpa"])
def test_both_ends_meet_the_closed_form(engine):
    if engine == "auto_lirpa" and not installed():
        pytest.skip("auto_LiRPA is not installed")
    (network, batch), threat = linear(monotone=True), Brightness(eps=0.01, gain=2)
    logits, slopes = network(batch.images), network[1].weight.sum(dim=1)
    leads = logits.gather(1, batch.labels[:, None]) - logits - 0.02 * (slopes[batch.labels, None] - slopes).abs()
    robust = (leads >= 0).all(dim=1)
    assert 10 < robust.sum() < 50
    assert torch.equal(Verifier(network, (1, 4, 4), engine=engine).certify(batch.images, threat).certified, robust)
    outcome = attacked(network, batch, threat)
    assert torch.equal(outcome.won, ~robust)
    shifts = (outcome.examples - batch.images).flatten(1)
    assert shifts.std(dim=1).max() < 1e-6 and shifts.abs().max() < 0.02 + 1e-6


@pytest.mark.parametrize("engine", ["native", "auto_lirpa"])
def test_bounds_are_those_of_the_box_whatever_eps_is(engine):
    if engine == "auto_lirpa" and not installed():
        pytest.skip("auto_LiRPA is not installed")
    layers = (nn.Conv2d(1, 3, 3, padding=1), nn.ReLU(), nn.Conv2d(3, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 3))
    bounds = Verifier(nn.Sequential(*layers).eval(), (1, 4, 4), engine=engine).engine.margin_bounds
    images, labels = torch.rand(2, 1, 4, 4), torch.arange(2)
    threats = Brightness(eps=0.01, gain=10), Threat(eps=0.1)
    for method in ("ibp", "crown_ibp", "dual", "crown", "alpha_crown"):
        with torch.no_grad():
            own, ball = (bounds(images, labels, t, method=method) for t in threats)
        torch.testing.assert_close(own, ball)


@pytest.mark.parametrize("cut", ["network", "threat"])
@pytest.mark.filterwarnings("ignore:the network has no gradients")
def test_nothing_looks_robust_for_want_of_gradients(cut):
    network, batch = linear()
    truth = falls_on_grid(network, batch, Brightness(eps=0.05), 101)
    assert 5 < truth.sum() < 55
    threat = (ThroughNumpy if cut == "threat" else Brightness)(eps=0.05)
    outcome = attacked(
        nn.Sequential(network, NoGradients()) if cut == "network" else network, batch, threat, queries=50
    )
    assert torch.equal(outcome.won, truth) and "random-search" in outcome.by
    if cut == "threat":
        assert not (Verifier(network, (1, 4, 4)).certify(batch.images, threat).certified & truth).any()


@pytest.mark.parametrize("suite", ["pgd", "strong"])
def test_searches_match_a_dense_grid_on_a_rough_landscape(suite):
    (network, batch), threat = linear(), Ripple(eps=0.3)
    truth = falls_on_grid(network, batch, threat, 150)
    assert 10 < truth.sum() < 50
    outcome = attacked(network, batch, threat, suite=suite, queries=200, steps=20)
    assert torch.equal(outcome.won, truth)
    alone = attacked(network, batch.rows(slice(5, 15)), threat, suite=suite, queries=200, steps=20)
    torch.testing.assert_close(alone.examples, outcome.examples[5:15])


def test_the_training_attack_moves_parameters_or_refuses():
    network, batch = linear()
    found = training_pgd(network, batch.images, lambda logits: logits[:, 0], Brightness(eps=0.1), steps=5)
    torch.testing.assert_close(found, batch.images - 0.1 * network[1].weight[0].sum().sign())
    with pytest.raises(InputError, match=r"training against ThroughNumpy .* needs gradients"):
        training_pgd(network, batch.images, torch.sum, ThroughNumpy(eps=0.1), steps=1)


@pytest.mark.parametrize(
    ("method", "broken", "message"),
    [
        ("enclose", lambda self, x: (x, x + self.eps), "outside the box"),
        ("enclose", lambda self, x: (x[0], x[0]), "enclose must give two tensors"),
        ("l2_per_eps", lambda self, shape: 1, "further than l2_per_eps"),
        ("render", lambda self, x, p: x * p[..., None, None], "unchanged where the parameters are zero"),
        ("render", lambda self, x, p: x[:, 0], "render must give images of shape"),
        ("render", lambda self, x, p: x + p[..., None, None].sqrt() / 10, "NaN"),
        ("render", lambda self, x, p: x.no_such_method(), "threat Broken failed: AttributeError"),
        ("render", lambda self, x, p: x + p[..., None, None] * (len(x) > 1), "render must treat each image"),
        ("render", lambda self, x, p: x + p[..., None, None] * torch.rand_like(x), "nothing at random"),
        (
            "render",
            lambda self, x, p: x + (p * (1 + 9 * ((p - 0.03).abs() < 0.005)))[..., None, None],
            "outside the box",
        ),
        ("limits", lambda self, x: (0 * x[:, 0, 0, :1], self.eps * x[:, 0, 0, :1] / len(x)), "limits must treat each"),
        ("render", Threat.render, "must define render"),
        ("limits", lambda self, x: (x[:, 0, 0, 0], x[:, 0, 0, 0]), "limits must give two tensors"),
        ("limits", lambda self, x: (x[:, 0, 0, :1], x[:, 0, 0, :1]), "zero between them"),
        ("limits", lambda self, x: (0 * x[:, 0, 0, :1], 0.01 * x[:, 0, 0, :1]), "eps=0 must change nothing"),
        ("limits", lambda self, x: (0 * x[:, 0, 0, :1], (1 - self.eps) * x[:, 0, 0, :1]), "must not widen"),
    ],
)
def test_a_broken_promise_is_refused_by_provers_and_attacks(method, broken, message):
    network, batch = linear()
    threat = type("Broken", (Brightness,), {method: broken, "__module__": __name__})(eps=0.05)
    with pytest.raises(InputError, match=message):
        Verifier(network, (1, 4, 4), method="ibp").certify(batch.images, threat)
    with pytest.raises(InputError, match=message):
        attacked(network, batch, threat)


def test_a_threat_equals_its_saved_form_and_no_other():
    threat = Brightness(eps=0.1)
    saved = threat.model_dump(mode="json")
    assert saved.keys() == {"name", "code", "eps", "clip", "gain"}
    read = Threat.parse(saved)
    assert isinstance(read, NamedThreat) and {read, pickle.loads(pickle.dumps(read))} == {threat}
    assert str(read) == str(threat) and str(read).startswith("Brightness size 0.1 (gain=1.0, code ")
    assert Threat.parse(saved | {"name": "elsewhere.py:Brightness"}) == threat
    assert read.includes(threat.at(0.05)) and not read.includes(threat.at(0.2))
    edited = Threat.parse(saved | {"code": "0" * 16})
    for other in (edited, Brightness(eps=0.1, gain=0.5), Unprovable(eps=0.1), Threat(eps=0.1)):
        assert other != threat and not other.includes(threat) and not threat.includes(other)


def test_classes_that_one_function_makes_are_told_apart():
    def make():
        class Made(Brightness):
            pass

        return Made(eps=0.1)

    assert make() != make()


def test_balls_keep_their_saved_form_and_need_no_torch():
    program = """
import sys
from robustlit.config import Config
for given in ({"eps": "1/4"}, {"norm": "l2", "eps": 1}, {"name": "missing.py:Own", "eps": 1, "own": 2}):
    print(Config.parse({"threat": given}).model_dump()["threat"])
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).splitlines() == [
        "{'norm': 'linf', 'eps': 0.25, 'clip': True}",
        "{'norm': 'l2', 'eps': 1.0, 'clip': True}",
        "{'eps': 1.0, 'clip': True, 'name': 'missing.py:Own', 'own': 2}",
        "False",
    ]


def test_without_a_prover_the_report_says_why():
    network, batch = linear()
    report = robustlit.evaluate(network, batch[:2], threat=Unprovable(eps=0.05))
    truth = falls_on_grid(network, batch, Unprovable(eps=0.05), 101)
    assert report.metrics["clean/attacked_accuracy"].value == pytest.approx(1 - truth.float().mean())
    assert not any("certified" in key for key in report.metrics)
    assert any("Unprovable does not define enclose" in warning for warning in report.warnings)


def test_smoothing_proves_what_the_ball_around_the_threat_does():
    network, batch = linear(monotone=True)
    options = {"certify": {"sigma": 0.25, "n": 500}, "attack": "none"}
    own, ball = (
        robustlit.evaluate(network, batch[:2], threat=threat, **options).metrics["clean/certified_accuracy"].value
        for threat in (Brightness(eps=0.01, gain=2), Threat(norm="l2", eps=0.02 * np.sqrt(16)))
    )
    assert 0 < own == ball < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attack": "autoattack"}, "autoattack moves pixels within a norm ball"),
        ({"attacks": [torch.clone]}, "clone moves pixels within a norm ball"),
        ({"evaluation": {"stages": ["ibp", "pgd"]}}, "evaluation.stages.*does not define enclose"),
        ({"certify": "crown"}, "certify.method.*does not define enclose"),
        ({"certify": {"radii": [0.2], "sigma": 0.1}}, "certify.radii.*does not define l2_per_eps"),
    ],
)
def test_what_cannot_take_the_threat_is_refused(options, message):
    network, batch = linear()
    with pytest.raises(InputError, match=message):
        robustlit.evaluate(network, batch[:2], threat=Unprovable(eps=0.5), **options)


@pytest.mark.parametrize(
    ("base", "setting", "message"),
    [
        (Linf, "gain", "must extend"),
        (Ball, "gain", "must extend"),
        (Threat, "size", "'size'"),
        (Threat, "name", "'name'"),
    ],
)
@pytest.mark.filterwarnings("ignore:Field name")
def test_a_class_that_would_be_misread_is_refused(base, setting, message):
    with pytest.raises(InputError, match=message):
        type("Own", (base,), {"__annotations__": {setting: int}, setting: 3, "__module__": __name__})


@pytest.mark.parametrize(
    ("method", "broken", "message"),
    [
        ("l2_per_eps", lambda self, shape: 1, "further than l2_per_eps"),
        ("l2_per_eps", lambda self, shape: 0, "must be positive"),
        ("render", lambda self, x, p: x + (p * p * 50)[..., None, None], "size 0.03.*further than l2_per_eps"),
    ],
)
def test_smoothing_alone_tries_the_promise_at_every_radius(method, broken, message):
    network, batch = linear()
    members = {method: broken, "enclose": Threat.enclose, "__module__": __name__}
    threat, certify = type("Broken", (Brightness,), members)(eps=0.01), {"sigma": 0.25, "n": 500, "radii": [0.03]}
    with pytest.raises(InputError, match=message):
        robustlit.evaluate(network, batch[:2], threat=threat, certify=certify, attack="none")


def test_an_enclosure_may_write_in_place_and_in_another_precision():
    class Careless(Brightness):
        def enclose(self, images):
            return images.sub_(self.eps).double(), images.add_(2 * self.eps).double()

    network, batch = linear()
    verifier = Verifier(network, (1, 4, 4))
    own, ball = (verifier.certify(batch.images, threat).certified for threat in (Careless(eps=0.02), Threat(eps=0.02)))
    assert torch.equal(own, ball) and 0 < own.sum() < 60


def test_a_rough_threat_is_no_sign_of_masking_but_a_missing_gradient_is():
    network, batch = linear()

    def signs(threat):
        found = check_masking(Victim(network), batch, threat, AttackSettings(), seed=0)
        return [sign.detail for sign in found if sign.found]

    assert signs(Ripple(eps=0.3)) == []
    assert signs(ThroughNumpy(eps=0.05)) == ["the gradient through ThroughNumpy is zero or NaN for 60 of 60 images"]


def test_a_step_with_no_derivative_or_a_full_memory_stops_no_evaluation():
    class Stepped(Brightness):
        def render(self, images, parameters):
            if len(images) > 30:
                raise torch.OutOfMemoryError
            return images + (parameters // 0.025 * 0.025)[..., None, None].clamp(-self.eps, self.eps)

    network, batch = linear()
    options = {"attack": {"queries": 50, "escalate": False}}
    report = robustlit.evaluate(network, batch[:2], threat=Stepped(eps=0.05), **options)
    truth = falls_on_grid(network, batch, Brightness(eps=0.05), 5)
    assert report.metrics["clean/attacked_accuracy"].value == pytest.approx(1 - truth.float().mean())
