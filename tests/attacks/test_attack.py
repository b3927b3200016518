import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.optimize import brentq

from benchmarks.passes import count_passes
from robustlit.attacks import Victim, attack, check_masking, mistakes, predict, training_pgd
from robustlit.data.imageset import Batch
from robustlit.errors import InputError
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Threat

LINF, L2 = Threat(eps=0.05), Threat(norm="l2", eps=0.17, clip=False)


def run(problem, threat=LINF, *, network=None, judge=None, seed=0, **settings):
    victim = Victim(network or problem.network, judge=judge)
    return attack(victim, problem.batch, problem.wins, threat, AttackSettings(**{"queries": 20, **settings}), seed=seed)


@pytest.mark.parametrize("threat", [LINF, Threat(eps=0.05, clip=False), L2], ids=str)
@pytest.mark.parametrize(("suite", "classes"), [("fgsm", 2), ("pgd", 3), ("strong", 2), ("strong", 7)])
def test_a_linear_model_is_broken_exactly_where_it_can_be(linear, worst_margin, threat, suite, classes):
    problem = linear(classes)
    outcome, won = run(problem, threat, suite=suite), worst_margin(problem, threat) < 0
    assert 0 < won.sum() < len(won)
    assert torch.equal(outcome.won, won)
    assert threat.contains(outcome.examples, around=problem.batch.images).all()
    assert torch.equal(problem.network(outcome.examples).argmax(dim=1)[won], outcome.prediction[won])
    assert torch.equal(outcome.examples[~won], problem.batch.images[~won])
    assert [bool(name) for name in outcome.by] == won.tolist()


def test_the_default_suite_finds_a_steep_class_that_starts_far_behind(linear, worst_margin):
    problem, threat = linear(10, count=200), Threat(eps=0.1)
    with torch.no_grad():
        layer = problem.network[1]
        layer.weight.mul_(torch.logspace(-1, 1, 10)[:, None])
        layer.bias.copy_(-0.5 * layer.weight.sum(dim=1) - 0.85 * layer.weight.norm(dim=1))
        layer.bias[0] += 0.7
        problem.weight, problem.bias = layer.weight.double(), layer.bias.double()
        problem.batch = problem.batch._replace(labels=problem.network(problem.batch.images).argmax(dim=1))
    problem.wins = mistakes(problem.batch.labels, 10)
    won = worst_margin(problem, threat) < 0
    assert 0 < won.sum() < len(won)
    outcome = run(problem, threat)
    assert torch.equal(outcome.won, won)
    assert "fgsm-md" in outcome.by


def test_a_thousand_classes(linear, worst_margin):
    problem, threat = linear(1000), Threat(eps=0.015)
    won = worst_margin(problem, threat) < 0
    assert 0 < won.sum() < len(won)
    assert torch.equal(run(problem, threat, suite="strong", steps=20).won, won)


@pytest.mark.parametrize("threat", [LINF, L2], ids=str)
@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_the_scale_of_the_logits_does_not_matter(linear, worst_margin, scale, threat):
    problem = linear(scale=scale)
    assert torch.equal(run(problem, threat, suite="strong", steps=20).won, worst_margin(problem, threat) < 0)


def test_a_saturated_softmax_output(linear, worst_margin, behind):
    problem = linear(scale=10)
    network = behind(problem.network, after=lambda logits: logits.softmax(dim=1))
    assert torch.equal(run(problem, network=network).won, worst_margin(problem, LINF) < 0)


def test_classes_masked_with_minus_infinity_never_win(linear, behind):
    problem = linear(6)
    hidden = torch.arange(6) >= 3
    masked = behind(problem.network, after=lambda logits: logits.masked_fill(hidden, -torch.inf))
    cut = behind(problem.network, after=lambda logits: logits[:, :3])
    problem.batch = problem.batch._replace(labels=cut(problem.batch.images).argmax(dim=1))
    outcomes = []
    for network, classes in ((masked, 6), (cut, 3)):
        problem.wins = mistakes(problem.batch.labels, classes)
        outcomes.append(run(problem, network=network, suite="strong", steps=20))
    assert outcomes[0].won.any()
    assert torch.equal(outcomes[0].prediction, outcomes[1].prediction)


OBSTACLES = {
    "detached": torch.Tensor.detach,
    "numpy": lambda images: torch.from_numpy(images.numpy()),
    "zero": lambda images: images.detach() + 0 * images,
    "nan": lambda images: images + (0 * images).sqrt(),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_an_obstacle_at_the_input_is_passed(linear, worst_margin, behind, obstacle):
    problem = linear()
    outcome = run(problem, network=behind(problem.network, OBSTACLES[obstacle]), queries=0)
    assert torch.equal(outcome.won, worst_margin(problem, LINF) < 0)


@pytest.mark.parametrize(("obstacle", "threat"), [("detached", L2), ("numpy", LINF), ("zero", LINF)], ids=str)
def test_the_default_suite_falls_back_on_square_without_gradients(linear, worst_margin, behind, obstacle, threat):
    problem = linear(2)
    outcome = run(problem, threat, network=behind(problem.network, after=OBSTACLES[obstacle]), queries=300)
    breakable = worst_margin(problem, threat) < 0
    assert outcome.won.sum() >= 0.7 * breakable.sum() > 0
    assert not (outcome.won & ~breakable).any()
    assert "square" in outcome.by


def test_rounding_is_bridged(linear, worst_margin, behind):
    problem = linear()
    network = behind(problem.network, lambda images: torch.round(images * 1e5) / 1e5)
    assert torch.equal(run(problem, network=network, queries=0).won, worst_margin(problem, LINF) < 0)


def test_a_network_that_works_in_place(linear, worst_margin, behind):
    problem = linear()
    images = problem.batch.images.clone()
    network = behind(behind(problem.network, lambda images: images / 2), lambda images: images.mul_(2))
    assert torch.equal(run(problem, network=network, suite="strong", steps=20).won, worst_margin(problem, LINF) < 0)
    assert torch.equal(problem.batch.images, images)


@pytest.mark.parametrize("suite", ["fgsm", "pgd", "strong", "autoattack"])
def test_eps_zero_returns_the_input_and_counts_plain_mistakes(mlp, suite):
    mlp.wins[:5] = mistakes((mlp.batch.labels[:5] + 1) % 6, 6)
    outcome = run(mlp, Threat(eps=0), suite=suite)
    assert torch.equal(outcome.examples, mlp.batch.images)
    assert outcome.by == ["image"] * 5 + [""] * 19


@pytest.mark.parametrize("training", [False, True])
def test_the_model_is_handed_back_as_it_was(mlp, training):
    expected = run(mlp).examples
    mlp.network(mlp.batch.images).square().sum().backward()
    mlp.network.train()[1].eval()
    before, generator = copy.deepcopy(mlp.network.state_dict()), torch.get_rng_state()
    gradients = [parameter.grad.clone() for parameter in mlp.network.parameters()]
    if training:
        training_pgd(mlp.network, mlp.batch.images, lambda logits: logits[:, 0], LINF, steps=2)
    else:
        assert torch.equal(run(mlp).examples, expected)
    assert torch.equal(torch.get_rng_state(), generator) != training
    assert [layer.training for layer in mlp.network] == [True, False, True, True, True]
    torch.testing.assert_close(mlp.network.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close([parameter.grad for parameter in mlp.network.parameters()], gradients, rtol=0, atol=0)


def test_inference_mode_changes_nothing(mlp):
    expected = run(mlp)
    with torch.inference_mode():
        mlp.batch, mlp.wins = Batch(*(tensor.clone() for tensor in mlp.batch)), mlp.wins.clone()
        for network in (mlp.network, copy.deepcopy(mlp.network)):
            outcome = run(mlp, network=network)
            assert torch.equal(outcome.examples, expected.examples)
            assert "pgd-ce" in outcome.by


@pytest.mark.parametrize(("threat", "detach"), [(LINF, False), (L2, False), (LINF, True), (L2, True)], ids=str)
def test_an_image_does_not_depend_on_its_batch(mlp, behind, threat, detach):
    network = behind(mlp.network, torch.Tensor.detach) if detach else mlp.network
    whole, rows = run(mlp, threat, network=network, suite="strong", steps=10), torch.arange(23, 0, -2)
    mlp.batch, mlp.wins = mlp.batch.rows(rows), mlp.wins[rows]
    part = run(mlp, threat, network=network, suite="strong", steps=10)
    assert part.won.any()
    assert part.by == [whole.by[row] for row in rows]
    torch.testing.assert_close(part.examples, whole.examples[rows])


def test_winners_leave_and_rows_without_wins_cost_nothing(linear):
    problem = linear(2, count=100)
    problem.wins[50:] = False
    with count_passes(problem.network) as passes:
        assert run(problem, Threat(eps=0.9)).won.tolist() == [True] * 50 + [False] * 50
    assert passes.gradient <= 2 * 50 + 2
    problem.wins[:] = False
    with count_passes(problem.network) as passes:
        assert not run(problem).won.any()
    assert passes.forward == 0


@pytest.mark.parametrize("answer", ["label", "abstain"])
def test_the_judge_has_the_last_word(mlp, answer):
    answers = mlp.batch.labels if answer == "label" else torch.full((24,), -1)
    assert not run(mlp, Threat(eps=0.5), judge=lambda images, indices: answers[indices], steps=3).won.any()


def test_restarts_add_wins_as_independent_tries_do(behind):
    def logits(images):  # only a quarter of the ball slopes towards the win
        excess = images[:, 0, 0, 0] - 0.525
        evidence = 100 * excess * (excess.detach() > 0)
        return torch.stack([torch.full_like(evidence, 2), evidence], dim=1)

    batch = Batch(torch.full((400, 1, 4, 4), 0.5), torch.zeros(400, dtype=torch.long), torch.arange(400))
    problem = SimpleNamespace(network=behind(torch.nn.Identity(), logits), batch=batch, wins=mistakes(batch.labels, 2))
    once, often = (run(problem, steps=2, queries=0, restarts=restarts).won for restarts in (1, 4))
    assert (often >= once).all()
    assert once.float().mean() == pytest.approx(0.25, abs=0.07)
    assert often.float().mean() == pytest.approx(1 - 0.75**4, abs=0.07)


def test_bad_input_is_refused(mlp):
    for batch, wins, cause in (
        (mlp.batch._replace(images=mlp.batch.images - 0.5), mlp.wins, r"\[0, 1\]"),
        (mlp.batch._replace(images=mlp.batch.images[:, 0]), mlp.wins, "shape"),
        (mlp.batch, mlp.wins.long(), "bool"),
        (mlp.batch, mlp.wins[:, :4], "6 classes"),
    ):
        with pytest.raises(InputError, match=cause):
            attack(Victim(mlp.network), batch, wins, LINF, AttackSettings(), seed=0)


def test_l2_projection_finds_the_nearest_point_of_ball_and_box():
    centres = (2 * torch.rand(10, 1, 8, 8) - 0.5).clamp(0, 1)
    points = centres + 0.3 * torch.randn_like(centres)
    projected = Threat(norm="l2", eps=1).around(centres).project(points)
    for centre, point, actual in zip(centres.numpy(), points.numpy(), projected.numpy(), strict=True):
        share = brentq(lambda t, c=centre, p=point: np.linalg.norm(np.clip(c + t * (p - c), 0, 1) - c) - 1, 0, 1)
        np.testing.assert_allclose(actual, np.clip(centre + share * (point - centre), 0, 1), atol=1e-3)


@pytest.mark.parametrize("clip", [True, False])
def test_l2_points_of_large_images_pass_the_recheck(clip):
    centres, threat = torch.rand(8, 3, 224, 224).round(decimals=1), Threat(norm="l2", eps=3, clip=clip)
    points = threat.around(centres).random_points()
    assert threat.contains(points, around=centres).all()


@pytest.mark.parametrize("threat", [LINF, L2], ids=str)
def test_training_pgd_minimises_a_linear_loss(linear, threat):
    problem = linear()
    images, slope = problem.batch.images, problem.weight[0].float().view(1, 4, 4)
    with torch.inference_mode():
        points = training_pgd(problem.network, images, lambda logits: logits[:, 0], threat, steps=5, start=images)
    best = images - threat.eps * (slope.sign() if threat.norm == "linf" else slope / slope.norm())
    torch.testing.assert_close(points, threat.project(best, around=images), atol=1e-5, rtol=0)
    assert torch.equal(training_pgd(problem.network, images, torch.sum, threat.at(0), steps=5), images)


def test_the_published_network_keeps_its_published_accuracy(wong_kolter, real_data):
    with np.load(real_data / "mnist.npz") as arrays:
        images, labels = torch.tensor(arrays["x_test"][:200]), torch.tensor(arrays["y_test"][:200]).long()
    batch = Batch(images.view(-1, 1, 28, 28) / 255, labels, torch.arange(200))
    outcome = attack(Victim(wong_kolter), batch, mistakes(labels, 10), Threat(eps=0.1), AttackSettings(), seed=0)
    assert (~outcome.won).sum() == 193  # CROWN certifies 193, and AutoAttack leaves 193


def test_a_cut_graph_is_called_out(mlp, behind):
    with pytest.warns(UserWarning, match="no gradients"):
        run(mlp, network=behind(mlp.network, torch.Tensor.detach))


def test_attacks_face_the_network_at_the_precision_of_its_certificates(mlp):
    """cuDNN convolves in TF32 unless told not to, and a win there may be none in float32."""
    victim, settings, seen = Victim(mlp.network), AttackSettings(steps=2, queries=2), set()
    convolutions = torch.backends.cudnn.conv
    mlp.network.register_forward_hook(lambda _, __, logits: seen.add((logits.dtype, convolutions.fp32_precision)))
    before = convolutions.fp32_precision
    with torch.autocast("cpu"):
        attack(victim, mlp.batch, mlp.wins, LINF, settings, seed=0)
        predict(victim, mlp.batch, seed=0)
        check_masking(victim, mlp.batch, LINF, settings, seed=0)
    assert seen == {(torch.float32, "ieee")} and convolutions.fp32_precision == before
