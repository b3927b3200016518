"""Each search on its own, since in a suite the others would cover for it."""

import pytest
import torch

from benchmarks.passes import count_passes
from robustlit.analysis import Goal
from robustlit.attacks import Victim, attack, losses, mistakes
from robustlit.attacks.api import carry_out
from robustlit.attacks.fab import fab
from robustlit.attacks.gradient import _checkpoints, apgd, blurred, pgd
from robustlit.attacks.pursuit import Pursuit
from robustlit.attacks.square import square
from robustlit.attacks.stages import Attack
from robustlit.data.imageset import Batch
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Threat

THREATS = [Threat(eps=0.08), Threat(eps=0.08, clip=False), Threat(norm="l2", eps=0.25, clip=False)]


def won_by(search, steps, network, batch, threat):
    def plan(ledger):
        search(Pursuit(ledger, ledger.open, losses.margin, "alone"), steps)

    goal = Goal(mistakes(batch.labels, 2))
    return carry_out(Attack("alone", plan), Victim(network), batch, goal, threat, seed=0).reached.any(dim=1)


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize(
    ("search", "steps", "slack"),
    [(pgd, 20, 0.01), (blurred, 20, 0.01), (apgd, 20, 0.01), (fab, 5, 0.06), (square, 400, 0.25)],
)
def test_a_search_comes_near_the_exact_worst_case(linear, worst_margin, threat, search, steps, slack):
    problem = linear(2, count=60)
    won = won_by(search, steps, problem.network, problem.batch, threat)
    surely = worst_margin(problem, threat.at(threat.eps * (1 - slack))) < 0
    assert surely.sum() > 5
    assert won[surely].all()
    assert not won[worst_margin(problem, threat) > 0].any()


def test_apgd_shrinks_its_step_to_find_a_narrow_pit(behind):
    pit = 0.5 + 0.15 * (torch.rand(1, 4, 4) - 0.5)

    def logits(images):
        distance = (images - pit).abs().flatten(1).amax(dim=1).detach() - 0.015
        pull = (images - pit).square().flatten(1).sum(dim=1)
        return torch.stack([distance + pull - pull.detach(), torch.zeros_like(pull)], dim=1)

    batch = Batch(torch.full((8, 1, 4, 4), 0.5), torch.zeros(8, dtype=torch.long), torch.arange(8))
    assert won_by(apgd, 100, behind(torch.nn.Identity(), logits), batch, Threat(eps=0.1)).all()


def test_apgd_reviews_its_step_when_the_paper_does():
    assert list(_checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize(("suite", "live"), [("pgd", 2), ("strong", 16)])
def test_the_suites_see_past_flat_ground_in_l2(behind, suite, live):
    """The whole radius must go to one pixel. Blur finds one of a few; to choose among many alike takes FAB."""
    weights = (1 + torch.rand(16)) * (torch.arange(16) < live)

    def logits(images):  # pixels count only once they pass a threshold, as after L-infinity training
        pixels = images.flatten(1)
        evidence = (10 * weights * (pixels - 0.7).relu() + 0.01 * (weights + 0.5) * pixels).sum(dim=1)
        return torch.stack([torch.ones_like(evidence), evidence], dim=1)

    network, threat = behind(torch.nn.Identity(), logits), Threat(norm="l2", eps=0.9)
    batch = Batch(torch.zeros(4, 1, 4, 4), torch.zeros(4, dtype=torch.long), torch.arange(4))
    settings = AttackSettings(suite=suite, queries=0)
    assert not won_by(pgd, 30, network, batch, threat).all()
    assert attack(Victim(network), batch, mistakes(batch.labels, 2), threat, settings, seed=0).won.all()


def test_logits_that_sum_to_one_at_the_image_are_not_taken_for_probabilities(behind):
    def logits(images):
        return torch.stack([torch.ones(len(images)), images.flatten(1).sum(dim=1)], dim=1)

    black = torch.zeros(1, 1, 4, 4)
    assert not Victim(behind(torch.nn.Identity(), logits)).probed(black).traits.probabilities
    assert Victim(behind(torch.nn.Softmax(dim=1), logits)).probed(black).traits.probabilities


def test_square_gives_up_early_only_where_gradients_exist(linear, behind):
    problem, spent = linear(2, count=4), []
    for network in (problem.network, behind(problem.network, lambda images: images.detach() + 0 * images)):
        with count_passes(network) as passes:
            settings = AttackSettings(suite="strong", steps=2, queries=1600)
            assert not attack(
                Victim(network), problem.batch, problem.wins, Threat(eps=1e-4), settings, seed=0
            ).won.any()
        spent.append(passes.forward / 4)
    assert spent[0] < 500 < 1600 < spent[1]


def test_a_network_that_squeezes_a_lone_image(linear, behind):
    problem = linear(2, count=1)
    victim = Victim(behind(problem.network, after=torch.squeeze))
    assert attack(victim, problem.batch, problem.wins, Threat(eps=0.9), AttackSettings(), seed=0).won.all()
