import math

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from robustlit.errors import InputError
from robustlit.metrics import bounded_mean, proportion


@pytest.mark.parametrize(("successes", "n"), [(0, 1), (1, 1), (0, 50), (50, 50), (7, 20), (982, 1000)])
def test_both_intervals_are_clopper_pearson_on_zeros_and_ones(successes, n):
    expected = tuple(binomtest(successes, n).proportion_ci())
    for estimate in (proportion(successes, n), bounded_mean(torch.arange(n) < successes)):
        assert (estimate.value, estimate.n) == (pytest.approx(successes / n), n)
        assert estimate.interval == pytest.approx(expected)


def test_no_image_gives_nan():
    assert math.isnan(proportion(0, 0).value) and math.isnan(bounded_mean(torch.zeros(0)).value)


@pytest.mark.parametrize(("a", "b", "n"), [(0.05, 2, 20), (1, 1, 5), (0.3, 0.3, 200), (8, 0.5, 50)])
def test_the_interval_of_a_mean_covers(a, b, n):
    samples = torch.from_numpy(np.random.default_rng(0).beta(a, b, size=(400, n)))
    intervals = [bounded_mean(sample).interval for sample in samples]
    assert np.mean([low <= a / (a + b) <= high for low, high in intervals]) >= 0.94


def test_the_interval_of_a_mean_uses_the_spread_and_the_scale():
    values = torch.rand(1000) / 5 + 0.4
    low, high = bounded_mean(values).interval
    assert high - low < 1.25 * 2 * 1.96 * values.std() / 1000**0.5
    assert bounded_mean(values * 3, most=3).interval == pytest.approx((3 * low, 3 * high))


@pytest.mark.parametrize("value", [-0.1, 1.1, math.nan])
def test_values_out_of_range_are_refused(value):
    with pytest.raises(InputError, match="between 0 and 1"):
        bounded_mean(torch.tensor([value]))
