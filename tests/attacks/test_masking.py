import numpy as np
import pytest
import torch

from robustlit.attacks import Victim, check_masking
from robustlit.data.imageset import Batch
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Threat

ZERO, SQUARE, ONE_STEP, UNBOUNDED, FLAT = (
    "zero or NaN gradients",
    "gradient-free beats gradient",
    "one step beats many",
    "unbounded attack fails",
    "flat activations",
)
THREAT = Threat(eps=0.08)


def found(network, batch, threat=THREAT, **victim):
    signs = check_masking(Victim(network, **victim), batch, threat, AttackSettings(), seed=0)
    assert [sign.check for sign in signs] == [ZERO, SQUARE, ONE_STEP, UNBOUNDED, FLAT]
    return {sign.check for sign in signs if sign.found}


@pytest.mark.parametrize("threat", [THREAT, Threat(norm="l2", eps=0.25)], ids=str)
def test_ordinary_models_raise_no_alarm(linear, mlp, threat):
    for problem in (linear(count=64), linear(2, scale=1e5), mlp):
        assert not found(problem.network, problem.batch, threat)


def test_a_certified_model_raises_no_alarm(wong_kolter, real_data):
    with np.load(real_data / "mnist.npz") as arrays:
        images, labels = torch.tensor(arrays["x_test"][:32]), torch.tensor(arrays["y_test"][:32]).long()
    assert not found(wong_kolter, Batch(images.view(-1, 1, 28, 28) / 255, labels, torch.arange(32)), Threat(eps=0.1))


def test_a_smoothed_model_raises_no_alarm_and_its_judge_is_left_alone(mlp):
    assert not found(mlp.network, mlp.batch, sigma=0.25, judge=pytest.fail)


@pytest.mark.parametrize(
    "mask",
    [
        lambda images: (images * 32).round() / 32,
        lambda images: (images * 255).to(torch.uint8) / 255,
        lambda images: images + (0 * images).sqrt(),
    ],
    ids=["quantised", "integers", "nan"],
)
def test_missing_gradients_are_found(linear, behind, mask):
    problem = linear(count=64)
    assert found(behind(problem.network, mask), problem.batch) >= {ZERO, SQUARE}


def test_gradients_that_point_the_wrong_way_are_found(linear, behind):
    problem = linear(2, count=64)
    signs = found(behind(problem.network, lambda images: 2 * images.detach() - images), problem.batch)
    assert signs >= {SQUARE, UNBOUNDED}
    assert ZERO not in signs


def test_gradients_that_are_right_only_at_real_images_are_found(linear, behind):
    problem = linear(2, count=64)

    def mislead_off_the_grid(images):
        on_grid = ((images * 8).round() == images * 8).flatten(1).all(dim=1).view(-1, 1, 1, 1)
        return torch.where(on_grid, images, 2 * images.detach() - images)

    batch = problem.batch._replace(images=(problem.batch.images * 8).round() / 8)
    assert ONE_STEP in found(behind(problem.network, mislead_off_the_grid), batch)


def test_saturation_that_leaves_some_gradient_is_found_whatever_fits_in_memory(linear, behind):
    problem = linear(count=64)
    victim = Victim(behind(problem.network, lambda images: (40 * (images - 0.5)).clamp(0, 1)))
    whole, in_parts = (
        check_masking(victim, problem.batch, THREAT, AttackSettings(), seed=0, at_once=size) for size in (None, 40)
    )
    assert whole == in_parts
    assert FLAT in {sign.check for sign in whole if sign.found}


def test_a_collapsed_model_is_not_said_to_mask(mlp, behind):
    assert not found(behind(mlp.network, lambda images: 0 * images), mlp.batch)


def test_nothing_to_check(mlp):
    assert check_masking(Victim(mlp.network), mlp.batch, Threat(eps=0), AttackSettings(), seed=0) == []
    assert check_masking(Victim(mlp.network), mlp.batch.rows(slice(0)), THREAT, AttackSettings(), seed=0) == []
