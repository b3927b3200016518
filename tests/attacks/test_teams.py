from itertools import combinations

import pytest
import torch

from robustlit.attacks import Victim, reach
from robustlit.attacks.teams import STRATEGIES, attempt_costs, attempts_to_win, success_prior
from robustlit.errors import InputError
from robustlit.scenario import Game
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Threat

THREAT = Threat(eps=0.12)


def bank(need=2, **rules):
    pairs = torch.zeros(8, 8, dtype=torch.bool)
    pairs[:3, 3:] = True
    return Game("bank", pairs, need=need, **rules)


def brute_force_win(game, pairs):
    return any(
        len({target for _, target in chosen}) == game.need
        and (game.reuse or len({member for member, _ in chosen}) == game.need)
        and (not game.must_include or any(target in game.must_include for _, target in chosen))
        for chosen in combinations(pairs, game.need)
    )


@pytest.mark.parametrize("rules", [{}, {"need": 3}, {"reuse": True}, {"must_include": (7,)}], ids=str)
def test_attempts_are_those_of_brute_force(rules):
    game, labels = bank(**rules), torch.arange(3)
    for _ in range(25):
        reachable, costs = torch.rand(3, 8) < 0.3, torch.rand(3, 8)
        order = sorted(map(tuple, game.pairs.nonzero().tolist()), key=lambda pair: costs[pair])
        enough = [n for n in range(16) if brute_force_win(game, [pair for pair in order[:n] if reachable[pair]])]
        assert attempts_to_win(game, reachable, labels, costs, trials=1, seed=0).tolist() == enough[:1]
        skipping = attempts_to_win(game, reachable, labels, costs, trials=1, seed=0, skip_useless=True)
        assert len(skipping) == len(enough[:1])


def test_random_order_takes_the_textbook_number_of_attempts():
    reachable = torch.zeros(3, 8, dtype=torch.bool)
    reachable[:, 3] = True
    attempts = attempts_to_win(bank(1), reachable, torch.arange(3), torch.ones(3, 8), trials=2000, seed=0)
    assert attempts.float().mean() == pytest.approx((15 + 1) / (3 + 1), abs=0.2)


def test_a_team_that_skips_never_repeats_a_member_or_a_target():
    everything, costs = torch.ones(3, 8, dtype=torch.bool), torch.arange(24.0).view(3, 8)
    for skip, expected in ((False, 11), (True, 3)):
        assert (
            attempts_to_win(bank(3), everything, torch.arange(3), costs, trials=1, seed=0, skip_useless=skip)
            == expected
        )


def test_the_prior_is_each_sources_success_rate():
    prior = success_prior(torch.tensor([[0, 1, 1], [0, 0, 1], [1, 0, 0]]).bool(), torch.tensor([0, 0, 1]))
    assert prior.tolist() == [[0, 0.5, 1], [1, 0, 0], [0, 0, 0]]


def test_costs_on_a_linear_model(linear):
    problem = linear(2, spread=0.5)
    arguments = (Victim(problem.network), problem.batch, problem.wins, THREAT)
    logits = problem.network(problem.batch.images).detach()
    lead, drop = (logits[:, 0] - logits[:, 1]).abs(), THREAT.eps * float(problem.weight.diff(dim=0).abs().sum())
    for strategy, expected in (("md_before", lead), ("md_after", (lead - drop).relu()), ("prior_md_before", lead / 4)):
        costs = attempt_costs(strategy, *arguments, prior=torch.full((2, 2), 0.75), seed=0)
        torch.testing.assert_close(costs[problem.wins], expected)
        assert costs[~problem.wins].isinf().all()
    with pytest.raises(InputError, match="needs a prior"):
        attempt_costs("prior", *arguments, seed=0)


def test_every_strategy_beats_random_order(linear):
    problem, game = linear(8, count=600), bank()
    victim, targets = Victim(problem.network), game.pairs[problem.batch.labels]
    pairs = reach(victim, problem.batch, targets, THREAT, AttackSettings(steps=10), seed=0).pairs
    prior, test = success_prior(pairs[:300], problem.batch.labels[:300]), problem.batch.rows(slice(300, None))
    attempts = {}
    for strategy in STRATEGIES:
        costs = attempt_costs(strategy, victim, test, targets[300:], THREAT, prior=prior, seed=0)
        attempts[strategy] = attempts_to_win(game, pairs[300:], test.labels, costs, trials=300, seed=0).float()
    chance = attempts.pop("random")
    assert all(len(counts) == len(chance) and counts.mean() < chance.mean() for counts in attempts.values())
