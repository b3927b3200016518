import pytest
import torch
from pydantic import ValidationError

from robustlit.modules.schedules import ramp_share, rate_factor, smoothed
from robustlit.settings.methods import CrownIbp, GaussianNoise, Standard
from robustlit.settings.optimizer import OptimizerSettings
from robustlit.threat import Threat


def test_the_radius_waits_for_the_warm_up_and_is_exactly_full_after_the_ramp():
    method = CrownIbp(warmup=0.2, ramp=0.4)
    assert [smoothed(ramp_share(method, done)) for done in (0, 0.2, 0.61, 1)] == [0, 0, 1, 1]
    assert ramp_share(method, 0.3) == pytest.approx(0.25)
    assert ramp_share(CrownIbp(warmup=0, ramp=0), 0) == 1


def test_the_ramp_has_no_jump_and_no_kink():
    slopes = torch.tensor([smoothed(step / 1000) for step in range(1001)], dtype=torch.float64).diff()
    assert slopes.min() > 0 and slopes.diff().abs().max() < 0.02 * slopes.max()


def test_cosine_is_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    reference = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for step in range(10):
        assert rate_factor("cosine", step / 10, hold=0.5) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step(), reference.step()


def test_late_schedules():
    assert [rate_factor("late_cosine", done, hold=0.6) for done in (0, 0.6, 0.8, 1)] == pytest.approx([1, 1, 0.5, 0])
    assert [rate_factor("step", done, hold=0.6) for done in (0.7, 0.8, 0.95)] == pytest.approx([1, 0.2, 0.04])


def test_a_schedule_that_never_reaches_the_radius_is_refused():
    with pytest.raises(ValidationError, match="no time at the full radius"):
        CrownIbp(warmup=0.5, ramp=0.6)


def test_defaults_give_way_to_the_user():
    assert GaussianNoise().noise(Threat(eps=0.25)) == 0.25
    assert GaussianNoise(sigma="1/2").noise(Threat(eps=0.25)) == 0.5
    complete = Standard().complete(OptimizerSettings(lr=0.3, clip=0))
    assert (complete.lr, complete.clip, complete.kind) == (0.3, 0, "adam")


def test_small_sets_get_more_epochs():
    assert CrownIbp().default_epochs(1_000, 128) > CrownIbp().default_epochs(50_000, 128) >= 10
