import pytest
import torch

from robustlit.errors import InputError
from robustlit.metrics import ALEXNET, CATEGORIES, Baseline, MeanCorruptionError

NAMES = list(CATEGORIES["imagenet_c"])


def with_error(error, n=100):
    return (torch.arange(n) < round(error * n)).long(), torch.zeros(n, dtype=torch.long)


def figures(metric, errors, clean=None):
    for (name, severity), error in errors.items():
        metric.update(name, severity, *with_error(error))
    if clean is not None:
        metric.update_clean(*with_error(clean))
    return {key: float(value) for key, value in metric.compute().items()}


def test_the_table_averages_to_the_published_constants():
    published = {
        "gaussian_noise": 0.886428,
        "shot_noise": 0.894468,
        "impulse_noise": 0.922640,
        "defocus_blur": 0.819880,
        "glass_blur": 0.826268,
        "motion_blur": 0.785948,
        "zoom_blur": 0.798360,
        "snow": 0.866816,
        "frost": 0.826572,
        "fog": 0.819324,
        "brightness": 0.564592,
        "contrast": 0.853204,
        "elastic_transform": 0.646056,
        "pixelate": 0.717840,
        "jpeg_compression": 0.606500,
    }
    assert {name: ALEXNET.error(name, range(1, 6)) for name in NAMES} == pytest.approx(published, abs=1e-6)


def test_alexnet_scores_one_in_any_order_and_extras_are_not_averaged():
    metric = MeanCorruptionError(["spatter", *reversed(NAMES)], range(1, 6), ALEXNET)
    for name, row in ALEXNET.errors.items():
        for severity, error in row.items():
            metric.update(name, severity, *with_error(error, 50_000))
    metric.update_clean(*with_error(0.43478, 50_000))
    found = figures(metric, {("spatter", 1): 0.0})
    assert (found["mce"], found["relative_mce"], found["category/blur/mce"]) == pytest.approx((1, 1, 1))
    assert found["mean_error"] == pytest.approx(0.78899, abs=1e-5)
    assert found["spatter/error"] == 0 and not metric.is_partial()


def test_a_worked_example():
    baseline = Baseline({"fog": {1: 0.4, 2: 0.6, 3: 0.99}, "shot_noise": 0.8}, clean_error=0.3)
    metric = MeanCorruptionError(["fog", "shot_noise"], [1, 2], baseline)
    errors = {("fog", 1): 0.2, ("fog", 2): 0.3, ("shot_noise", 1): 0.5, ("shot_noise", 2): 0.7}
    found = figures(metric, errors, clean=0.1)
    assert found["mean_error"] == pytest.approx((0.25 + 0.6) / 2)
    assert found["mce"] == pytest.approx((0.25 / 0.5 + 0.6 / 0.8) / 2)
    assert found["relative_mce"] == pytest.approx((0.15 / 0.2 + 0.5 / 0.5) / 2)
    assert found["severity/2/mean_error"] == pytest.approx(0.5)
    assert found["category/weather/mean_error"] == pytest.approx(0.25)
    assert metric.is_partial()


@pytest.mark.parametrize(
    ("baseline", "means"),
    [
        (None, set()),
        (Baseline({"fog": 0.5}, 0.1), set()),
        (Baseline({"fog": 0.5, "snow": {2: 0.5}}, 0.1), set()),
        (Baseline({"fog": 0.5, "snow": 0.0}, 0.1), set()),
        (Baseline({"fog": 0.5, "snow": 0.05}, 0.1), {"mce"}),
        (Baseline({"fog": 0.5, "snow": 0.1 + 0.2}, 0.3), {"mce"}),
        (Baseline({"fog": 0.5, "snow": 0.5}), {"mce"}),
    ],
)
def test_an_undefined_ratio_gives_no_figure(baseline, means):
    found = figures(MeanCorruptionError(["fog", "snow"], [1], baseline), {("fog", 1): 0.2, ("snow", 1): 0.4}, 0.1)
    assert found.keys() & {"mce", "relative_mce"} == means
    assert found["mean_error"] == pytest.approx(0.3)


def test_spatter_counts_in_mnist_c():
    metric = MeanCorruptionError(["identity", *CATEGORIES["mnist_c"]], [1])
    errors = {(name, 1): 0.3 * (name == "spatter") for name in metric.corruptions}
    assert figures(metric, errors)["mean_error"] == pytest.approx(0.3 / 15) and not metric.is_partial()


def test_logits_in_place_of_classes_are_refused():
    with pytest.raises(InputError, match=r"predictions has shape \(4, 4\)"):
        MeanCorruptionError(NAMES).update("fog", 1, torch.zeros(4, 4), torch.zeros(4))
