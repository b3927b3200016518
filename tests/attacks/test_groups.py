import numpy as np
import pytest
import torch
from scipy.optimize import linprog

from benchmarks.passes import count_passes
from robustlit.analysis.examples import ExampleStore
from robustlit.attacks import Victim, attack, reach
from robustlit.attacks.baselines import every_target, one_search, random_target
from robustlit.errors import InputError
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Threat

THREAT = Threat(eps=0.1)


def best_leads(problem, targets, *, beat_other_targets):
    """(N, K) by linear programming: the most that each target can lead its rivals by."""
    weight, bias = problem.weight.numpy(), problem.bias.numpy()
    lower, upper = (corner.flatten(1).numpy() for corner in THREAT.box(problem.batch.images))
    leads = np.full(targets.shape, -np.inf)
    for row, target in targets.nonzero().tolist():
        rivals = np.arange(len(bias)) != target if beat_other_targets else ~targets[row].numpy()
        constraints = np.c_[weight[rivals] - weight[target], np.ones(rivals.sum())]
        bounds = [*zip(lower[row], upper[row], strict=True), (None, None)]
        leads[row, target] = -linprog([0] * 16 + [-1], constraints, bias[target] - bias[rivals], bounds=bounds).fun
    return torch.tensor(leads)


@pytest.fixture
def game(linear):
    problem = linear(8, count=30)
    problem.targets = problem.wins & (torch.rand(30, 8) < 0.45)
    problem.targets[0] = False
    problem.arguments = (Victim(problem.network), problem.batch, problem.targets, THREAT)
    return problem


@pytest.mark.parametrize("suite", ["pgd", "strong"])
def test_group_wins_are_those_of_the_linear_program(game, suite):
    outcome = attack(*game.arguments, AttackSettings(suite=suite, queries=20), seed=0)
    leads = best_leads(game, game.targets, beat_other_targets=False).amax(dim=1)
    assert 5 < outcome.won.sum() < 25
    assert outcome.won[leads > 0.02].all()
    assert not outcome.won[leads < 0].any()
    assert game.targets[outcome.won, game.network(outcome.examples[outcome.won]).argmax(dim=1)].all()


@pytest.mark.parametrize("suite", ["pgd", "strong"])
def test_reached_pairs_are_those_of_the_linear_program(game, suite):
    reached = reach(*game.arguments, AttackSettings(suite=suite, queries=20), seed=0)
    leads = best_leads(game, game.targets, beat_other_targets=True)
    assert reached.pairs.sum(dim=1).max() > 1
    assert reached.pairs[leads > 0.02].all()
    assert not reached.pairs[leads < 0].any()
    assert sorted(map(list, reached.examples)) == reached.pairs.nonzero().tolist()
    for (row, target), example in reached.examples.items():
        assert THREAT.contains(example[None], around=game.batch.images[row : row + 1])
        assert game.network(example[None]).argmax() == target


def test_reach_credits_the_image_itself_and_what_it_meets_on_the_way(linear):
    problem, calls = linear(4, count=1), []
    points = torch.rand(500, 1, 4, 4)
    answers = problem.network(points).argmax(dim=1)

    def aims_badly(network, images, labels, wins, threat):
        calls.append(int(wins.nonzero()[0, 1]))
        return points[answers == max(set(range(4)) - {calls[0], int(labels)})][:1]

    everything, threat = torch.ones(1, 4, dtype=torch.bool), Threat(eps=0.999)
    settings = AttackSettings(suite="none")
    reached = reach(Victim(problem.network), problem.batch, everything, threat, settings, seed=0, custom=[aims_badly])
    assert reached.pairs.sum() == 2
    assert reached.pairs[0, problem.batch.labels]
    assert not reached.pairs[0, calls].any()


def test_reach_without_gradients_goes_on_after_its_first_target(game, behind):
    victim = Victim(behind(game.network, torch.Tensor.detach))
    reached = reach(victim, game.batch, game.wins, THREAT, AttackSettings(queries=100), seed=0)
    assert reached.pairs.sum(dim=1).max() >= 3


def test_examples_past_the_memory_limit_come_back_unchanged():
    images = torch.rand(20, 3, 4, 4)
    store = ExampleStore(images, memory=500)
    for row, image in enumerate(images):
        store.add(row, 7, image)
        assert torch.equal(store[0, 7], images[0])
    assert torch.equal(torch.stack(list(store.values())), images)


def test_group_losses_find_most_wins_of_every_target_for_fewer_passes(game):
    wins, costs = {}, {}
    for name, search, options in (
        ("mdmax", one_search, {"loss": "mdmax"}),
        ("mdmul", one_search, {"loss": "mdmul"}),
        ("every", every_target, {}),
        ("paper", every_target, {"stop_at_win": False}),
        ("random", random_target, {}),
    ):
        with count_passes(game.network) as passes:
            wins[name] = int(search(*game.arguments, steps=20, seed=0, **options).won.sum())
        costs[name] = passes.gradient
    assert wins["random"] < wins["mdmax"] <= wins["every"]
    assert min(wins["mdmax"], wins["mdmul"], wins["paper"]) >= 0.75 * wins["every"]
    assert max(costs["mdmax"], costs["mdmul"]) < costs["every"] < costs["paper"]


def test_passes_are_counted_in_images(mlp):
    with count_passes(mlp.network) as passes:
        mlp.network(mlp.batch.images[:5]).sum().backward()
        mlp.network(mlp.batch.images[:3])
    mlp.network(mlp.batch.images)
    assert (passes.forward, passes.gradient) == (8, 5)


def test_an_unknown_loss_is_refused(game):
    with pytest.raises(InputError, match="mdmul"):
        one_search(*game.arguments, loss="mdmull", seed=0)
