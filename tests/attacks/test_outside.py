import sys

import pytest
import torch

from robustlit.attacks import Victim, attack, reach
from robustlit.errors import InputError
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Threat

THREAT = Threat(eps=0.05)


def run(problem, *custom, suite="none", threat=THREAT, sigma=0.0):
    settings = AttackSettings(suite=suite, queries=10)
    return attack(Victim(problem.network, sigma), problem.batch, problem.wins, threat, settings, seed=0, custom=custom)


def sign_step(network, images, labels, wins, threat, overshoot=0.0):
    images.requires_grad_()
    torch.nn.functional.cross_entropy(network(images), labels).backward()
    return (images + (threat.eps + overshoot) * images.grad.sign()).clamp(0, 1)


def test_a_custom_attack_is_credited_and_leaves_no_gradients_behind(linear, worst_margin):
    problem = linear(2)
    with torch.inference_mode():
        outcome = run(problem, sign_step)
    assert torch.equal(outcome.won, worst_margin(problem, THREAT) < 0)
    assert set(outcome.by) == {"", "sign_step"}
    assert all(parameter.grad is None and parameter.requires_grad for parameter in problem.network.parameters())


def test_a_custom_attack_gets_only_what_is_still_standing(mlp):
    seen = []
    outcome = run(mlp, lambda network, images, *goal: seen.append(images) or images, suite="pgd")
    assert outcome.won.any()
    assert torch.equal(seen[0], mlp.batch.images[~outcome.won])


@pytest.mark.parametrize("cheat", [lambda images: images.copy_(images.roll(1, 0)), lambda images: images * torch.nan])
def test_an_attack_whose_points_are_thrown_out_is_refused_unless_another_ran(mlp, caplog, cheat):
    with pytest.raises(InputError, match="24 of 24 images"):
        run(mlp, lambda network, images, *goal: cheat(images))
    assert "24 of 24 examples are outside" in caplog.text
    assert run(mlp, lambda network, images, *goal: cheat(images), suite="pgd").by == run(mlp, suite="pgd").by


@pytest.mark.parametrize("ask", [attack, reach])
def test_no_image_survives_by_having_its_point_thrown_out(linear, worst_margin, ask):
    def careless(*arguments):
        return sign_step(*arguments).index_fill(0, torch.arange(15), torch.nan)

    problem = linear(2)
    breakable, alone = worst_margin(problem, THREAT) < 0, AttackSettings(suite="none")
    result = ask(Victim(problem.network), problem.batch, problem.wins, THREAT, alone, seed=0, custom=[careless])
    assert breakable[:15].any()
    assert torch.equal(result.won if ask is attack else result.pairs.any(dim=1), breakable)


def test_an_example_that_is_out_by_rounding_is_moved_in(linear):
    problem = linear(2)
    outcome = run(problem, lambda *arguments: sign_step(*arguments, overshoot=5e-5))
    assert outcome.won.any()
    assert THREAT.contains(outcome.examples, around=problem.batch.images).all()


@pytest.mark.parametrize("result", [None, torch.zeros(24, 16)], ids=["none", "flat"])
def test_a_wrong_return_value_is_refused(mlp, result):
    with pytest.raises(InputError, match=r"must return a tensor of shape \(24, 1, 4, 4\)"):
        run(mlp, lambda *arguments: result)


@pytest.mark.parametrize("classes", [2, 5])
def test_official_autoattack_with_few_classes_and_a_group_goal(linear, classes, monkeypatch):
    peer = pytest.importorskip("pyautoattack")
    monkeypatch.setattr(peer.square.SquareAttack, "perturb", lambda self, images, labels: images)  # 5,000 queries
    problem = linear(classes, count=12)
    problem.wins[:4] &= torch.arange(classes) < 2
    outcome = run(problem, suite="autoattack")
    assert torch.equal(outcome.won, run(problem, suite="strong").won)
    assert set(outcome.by[4:]) == {"", "autoattack"}
    assert all(parameter.grad is None for parameter in problem.network.parameters())


def test_autoattack_refuses_what_it_would_understate(mlp):
    with pytest.raises(InputError, match="smoothed"):
        run(mlp, suite="autoattack", sigma=0.1)
    with pytest.raises(InputError, match="clip"):
        run(mlp, suite="autoattack", threat=Threat(eps=0.1, clip=False))


def test_autoattack_names_its_extra_when_it_is_missing(mlp, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyautoattack", None)
    with pytest.raises(InputError, match=r"robustlit\[autoattack\]"):
        run(mlp, suite="autoattack")
