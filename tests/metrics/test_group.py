from itertools import combinations, permutations, product

import numpy as np
import pytest
import torch

from robustlit.metrics import GroupRobustness, proportion
from robustlit.scenario import Game, load_scenario

CLASSES = [str(number) for number in range(10)]
BANK, MANAGER = (load_scenario(name).resolve(CLASSES) for name in ("bank", "bank_manager"))


def fed(game, reachable, labels, **options):
    metric = GroupRobustness(game, **options)
    metric.update(reachable, labels, torch.arange(len(labels)))
    return metric


def wins_by_brute_force(game, rows):
    for targets in combinations(game.targets.nonzero().flatten().tolist(), game.need):
        if game.must_include and not set(targets) & set(game.must_include):
            continue
        casts = product(rows, repeat=game.need) if game.reuse else permutations(rows, game.need)
        if any(all(row[target] for row, target in zip(cast, targets, strict=True)) for cast in casts):
            return True
    return False


@pytest.mark.parametrize(("need", "reuse", "must_include"), list(product([1, 2, 3], [False, True], [(), (4,), (5, 8)])))
def test_wins_equal_brute_force(need, reuse, must_include):
    pairs = torch.zeros(9, 9, dtype=torch.bool)
    pairs[:4, 4:] = True
    game = Game("game", pairs, need, reuse, must_include)
    reached = (torch.rand(40, 9) < torch.rand(40, 1) ** 2 * need / 3) & pairs[0]
    teams = torch.randint(40, (100, 4))
    expected = [wins_by_brute_force(game, reached[team].tolist()) for team in teams]
    assert game.team_wins(reached, teams).tolist() == expected and len(set(expected)) == 2


def test_trials_approach_the_share_of_all_teams():
    labels = torch.tensor([0, 0, 1, 1, 1, 2, 2, 3, 4, 4, 4, 7])
    reachable = torch.rand(12, 10) < 0.2
    teams = product(*(reachable[labels == source].tolist() for source in range(5)))
    exact = 1 - np.mean([wins_by_brute_force(BANK, team) for team in teams])
    assert 0.1 < exact < 0.9
    assert float(fed(BANK, reachable, labels).compute()) == pytest.approx(exact, abs=0.015)


def test_a_lone_attacker_counts_only_sources_and_their_own_targets():
    labels, reachable = torch.tensor([0, 1, 2, 3, 6]), torch.eye(10, dtype=torch.bool)[[7, 5, 2, 9, 8]]
    metric = fed(load_scenario("digits").resolve(CLASSES), reachable, labels)
    assert metric.compute() == 0.5 and metric.estimate() == proportion(2, 4)


def test_the_ordinary_games_give_the_ordinary_figures():
    labels, reachable = torch.randint(10, (300,)), torch.rand(300, 10) < 0.1
    unbroken = ~reachable.scatter(1, labels[:, None], False).any(dim=1)
    assert fed(load_scenario("untargeted").resolve(CLASSES), reachable, labels).compute() == unbroken.double().mean()
    targeted = load_scenario("targeted").resolve(CLASSES)
    drawn = targeted.targets_of(labels, torch.arange(300), seed=4)
    assert fed(targeted, reachable, labels, seed=4).compute() == (~reachable[drawn]).double().mean()


@pytest.mark.parametrize("game", [BANK, load_scenario("targeted").resolve(CLASSES)])
def test_order_batches_and_repeats_change_nothing(game):
    labels, reachable = torch.arange(80) % 10, torch.rand(80, 10) < 0.15
    shuffled = GroupRobustness(game)
    for rows in torch.cat([torch.randperm(80), torch.arange(3)]).split(7):
        shuffled(reachable[rows], labels[rows], rows)
    assert shuffled.estimate() == fed(game, reachable, labels).estimate()
    assert shuffled.compute() == shuffled.estimate().value


def test_both_ends_play_the_same_trials_and_so_never_cross():
    labels, attacked = torch.arange(50) % 5, torch.rand(50, 10) < 0.15
    upper = fed(BANK, attacked, labels, trials=30).compute()
    for row in range(20):
        not_ruled_out = attacked.clone()
        not_ruled_out[row, 5] = True
        assert fed(BANK, not_ruled_out, labels, trials=30).compute() <= upper


def test_a_team_that_lacks_a_class_has_no_figure():
    metric = fed(BANK, torch.ones(4, 10, dtype=torch.bool), torch.arange(4))
    assert metric.compute().isnan() and metric.estimate().n == 0


@pytest.mark.parametrize("reach", [False, True])
def test_the_interval_is_no_point_at_the_extremes_and_more_trials_do_not_shrink_it(reach):
    labels, reachable = torch.arange(15) % 5, torch.full((15, 10), reach)
    few, many = (fed(BANK, reachable, labels, trials=trials).estimate() for trials in (2_000, 20_000))
    assert (few.value, few.n) == (1 - reach, 15)
    assert few.interval[1] - few.interval[0] > 0.2
    assert many.interval == pytest.approx(few.interval, abs=0.05)


@pytest.mark.parametrize(("game", "each", "rate"), [(BANK, 3, 0.15), (BANK, 100, 0.15), (MANAGER, 30, 0.03)])
def test_the_interval_covers_the_population(game, each, rate):
    def sample(count):
        return torch.rand(count * 5, 10) < 2 * rate * torch.rand(count * 5, 1), torch.arange(count * 5) % 5

    truth = fed(game, *sample(10_000), trials=50_000).compute()
    estimates = [fed(game, *sample(each), trials=1_000, seed=seed).estimate() for seed in range(60)]
    assert sum(low <= truth <= high for _, _, (low, high) in estimates) >= 56
    if each == 100:
        width = np.mean([high - low for _, _, (low, high) in estimates])
        assert width < 1.5 * 2 * 1.96 * np.std([estimate.value for estimate in estimates])
