from collections import Counter

import pytest
import torch

from robustlit.attacks import MOST_JUDGEMENTS, Victim, attack, predict, reach
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Threat

THREAT = Threat(norm="l2", eps=0.3, clip=False)
SETTINGS = AttackSettings(steps=10)


def depth(problem, worst_margin):
    """How far past the boundary of a two-class linear model the ball reaches; smoothing does not move that boundary."""
    return -worst_margin(problem, THREAT) / problem.weight.diff(dim=0).norm()


def test_a_smoothed_linear_model_is_broken_where_its_base_is(linear, worst_margin):
    problem = linear(2)
    outcome = attack(Victim(problem.network, sigma=0.25), problem.batch, problem.wins, THREAT, SETTINGS, seed=0)
    past = depth(problem, worst_margin)
    assert (past > 0.07).sum() > 5
    assert outcome.won[past > 0.07].all()
    assert not outcome.won[past < 0].any()


def test_gradients_are_those_of_the_smoothed_classifier(linear, worst_margin, behind):
    problem = linear(2, count=20)
    # Ripples that smoothing averages away, and that turn the base network's gradient round at every other point.
    rippled = behind(problem.network, lambda images: images + 0.02 * torch.sin(100 * images))
    settings = AttackSettings(steps=15, draws=32)
    outcome = attack(Victim(rippled, sigma=0.25), problem.batch, problem.wins, THREAT, settings, seed=0)
    past = depth(problem, worst_margin)
    assert (past > 0.1).sum() > 3
    assert outcome.won[past > 0.1].all()


@pytest.mark.parametrize("ask", [attack, reach])
def test_the_judge_is_asked_sparingly_and_an_abstention_is_no_win(linear, ask):
    problem, asked = linear(2, count=12), Counter()

    def abstains(images, indices):
        asked.update(indices.tolist())
        return torch.full_like(indices, -1)

    victim, settings = Victim(problem.network, 0.05, abstains), AttackSettings(suite="strong", steps=5)
    result = ask(
        victim, problem.batch, problem.wins, THREAT, settings, seed=0, custom=[lambda _, images, *rest: images]
    )
    assert not (result.won if ask is attack else result.pairs).any()
    assert max(asked.values()) == MOST_JUDGEMENTS
    assert len(asked) < 12


NOISES = {
    "each": lambda images: images + 0.2 * torch.randn_like(images),
    "shared": lambda images: images + 0.2 * torch.randn_like(images[:1]),
}


@pytest.mark.parametrize("noise", NOISES)
def test_one_lucky_draw_of_a_random_network_is_no_win(linear, worst_margin, behind, noise):
    problem = linear(2, count=16)
    network, past = behind(problem.network, NOISES[noise]), depth(problem, worst_margin)
    threat = THREAT.at(0.2)
    past -= 0.1
    outcome = attack(Victim(network), problem.batch, problem.wins, threat, SETTINGS, seed=0)
    assert (past > 0.07).any()
    assert ((past > -0.3) & (past < -0.07)).any()
    assert outcome.won[past > 0.07].all()
    assert not outcome.won[past < -0.07].any()


@pytest.mark.parametrize("sigma", [0, 0.25])
def test_noise_depends_on_the_seed_and_the_image_alone(linear, behind, sigma):
    problem, rows = linear(2, count=6), torch.tensor([5, 2, 0])
    victim = Victim(problem.network if sigma else behind(problem.network, NOISES["each"]), sigma)
    threat, generator = THREAT.at(1), torch.get_rng_state()
    whole = attack(victim, problem.batch, problem.wins, threat, SETTINGS, seed=0)
    assert torch.equal(torch.get_rng_state(), generator)
    torch.manual_seed(1)
    part = attack(victim, problem.batch.rows(rows), problem.wins[rows], threat, SETTINGS, seed=0)
    assert part.won.all()
    torch.testing.assert_close(part.examples, whole.examples[rows])


def test_random_networks_are_told_from_others(mlp, behind):
    images = mlp.batch.images
    flips = behind(mlp.network, lambda images: images.flip(3) if torch.rand(()) < 0.3 else images)
    assert Victim(flips).probed(images).traits.random
    assert not Victim(behind(mlp.network, torch.nn.Dropout()).train()).probed(images).traits.random
    assert torch.equal(predict(Victim(mlp.network), mlp.batch, seed=0), mlp.batch.labels)
