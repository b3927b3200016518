import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import robustlit
from robustlit.corruptions import FAMILIES, corrupt
from robustlit.data import as_image_set, from_arrays
from robustlit.errors import InputError
from robustlit.evaluation.pooling import NamedBaseline, _mce
from robustlit.evaluation.sets import Corruption
from robustlit.metrics import Baseline, proportion

NAMES = list(FAMILIES["imagenet_c"])


@pytest.fixture
def digits():
    """Two networks that classify by the nearest class mean, one of them worse for knowing few images."""
    images, labels, _ = as_image_set("digits").batch(slice(None))

    def nearest_mean(count):
        means = torch.stack([images[labels == digit][-count:].mean(dim=0).flatten() for digit in range(10)])
        layer = nn.Linear(784, 10)
        layer.load_state_dict({"weight": means, "bias": -means.square().sum(dim=1) / 2})
        return nn.Sequential(nn.Flatten(), layer)

    return nearest_mean(50), nearest_mean(1), (images[::25], labels[::25])


def errors(network, images, labels):
    """(corruption, severity), computed without the evaluation loop."""
    versions = [
        [corrupt(images, name, level, indices=torch.arange(len(images)), seed=0) for level in range(1, 6)]
        for name in NAMES
    ]
    return np.array([[(network(shown).argmax(dim=1) != labels).double().mean() for shown in row] for row in versions])


def test_mce_follows_its_formula_and_needs_a_baseline(digits, tmp_path):
    good, poor, data = digits
    alone = robustlit.evaluate(poor, data, corruptions="generated", out=tmp_path)
    assert "corruptions/mce" not in alone.metrics
    assert alone.corruptions.generated

    report = robustlit.evaluate(good, data, corruptions={"source": "generated", "baseline": tmp_path})
    ours, theirs = errors(good, *data), errors(poor, *data)
    assert report.metrics["corruptions/mean_error"].value == pytest.approx(ours.mean())
    assert report.metrics["corruptions/fog/3/accuracy"].value == pytest.approx(1 - ours[NAMES.index("fog"), 2])
    assert report.metrics["corruptions/mce"].value == pytest.approx((ours.sum(axis=1) / theirs.sum(axis=1)).mean())

    # Against itself a model scores 1, and two samples would differ by more than the spread of either.
    itself = robustlit.evaluate(poor, data, corruptions={"source": "generated", "baseline": tmp_path}).metrics
    mce, error = itself["corruptions/mce"], itself["corruptions/mean_error"]
    assert mce.value == pytest.approx(1)
    assert np.ptp(mce.interval) > 1.3 * np.ptp(error.interval) / error.value

    with pytest.raises(InputError, match="other images"):
        robustlit.evaluate(good, (1 - data[0], data[1]), corruptions={"source": "generated", "baseline": tmp_path})


@pytest.mark.parametrize("overlap", ["same", "independent", "opposite"])
def test_the_interval_of_mce_covers_whichever_images_the_baseline_fails_on(overlap):
    random, n, kinds, covered = np.random.default_rng(0), 300, [Corruption(name, 1) for name in "ab"], []
    for _ in range(400):
        ease = random.random(n)
        ours, theirs = ease < 0.4, {"same": ease, "independent": random.random(n), "opposite": 1 - ease}[overlap] < 0.5
        error = proportion(theirs.sum(), n)
        value, *ends = (Baseline({kind.name: {1: e} for kind in kinds}) for e in (error.value, *error.interval))
        baseline = NamedBaseline("theirs", value, tuple(ends))
        low, high = _mce([ours] * 2, np.full(2, 0.5), kinds, baseline, ours.mean() / error.value).interval
        covered.append(low <= 0.4 / 0.5 <= high)
    assert np.mean(covered) >= 0.94


@pytest.mark.parametrize(("baseline", "message"), [("alexnet", "ImageNet only"), ("standard", "trains a model")])
def test_a_baseline_that_does_not_apply_is_refused(linear, baseline, message):
    with pytest.raises(InputError, match=message):
        linear.evaluate(corruptions={"source": "generated", "baseline": baseline})


def test_alexnet_is_the_baseline_only_for_the_transform_that_it_was_measured_on():
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000))
    data, classes = (torch.rand(1000, 3, 32, 32), torch.arange(1000)), ["n01440764", *(f"n{i:08}" for i in range(999))]

    def evaluate(covered=1000, **corruptions):
        images = from_arrays(*data, classes=classes).subset(slice(covered))
        return robustlit.evaluate(network, images, limit=2, corruptions={"source": "generated", **corruptions})

    assert evaluate().corruptions.baseline == "alexnet"
    assert "corruptions/mce" not in evaluate(covered=999).metrics
    assert "cover 10 of" in " ".join(evaluate(covered=10, baseline="alexnet").warnings)
    assert "corruptions/mce" not in evaluate(elastic="imagecorruptions").metrics
    with pytest.raises(InputError, match="elastic=published"):
        evaluate(elastic="imagecorruptions", baseline="alexnet")


def test_costly_measures_take_a_stated_sample_and_accuracy_takes_all(digits):
    good, _, data = digits
    corruptions = {"source": "generated", "family": "mnist_c", "sample": 10}
    metrics = robustlit.evaluate(good, data, threat={"eps": 0.02}, corruptions=corruptions).metrics
    fog = {key.removeprefix("corruptions/fog/1/"): figure for key, figure in metrics.items()}
    assert (fog["accuracy"].n, fog["certified_accuracy"].n, metrics["clean/certified_accuracy"].n) == (40, 10, 40)
    assert fog["certified_accuracy"].value <= fog["attacked_accuracy"].value <= fog["sample_accuracy"].value


def test_a_published_file_is_five_sets_and_a_limit_applies_within_each(digits, tmp_path):
    network, _, (images, _) = digits
    labels = network(images).argmax(dim=1)
    pixels = (images.expand(-1, 3, -1, -1) * 255).round().byte().permute(0, 2, 3, 1).numpy()
    np.save(tmp_path / "fog.npy", np.concatenate([pixels] * 4 + [np.zeros_like(pixels)]))
    np.save(tmp_path / "labels.npy", labels.repeat(5).numpy())
    report = robustlit.evaluate(network, (images, labels), corruptions=tmp_path, limit=30)
    found = [report.metrics[f"corruptions/fog/{level}/accuracy"] for level in range(1, 6)]
    assert [(figure.value == 1, figure.n) for figure in found] == [(True, 30)] * 4 + [(False, 30)]
    assert (report.corruptions.partial, report.corruptions.generated) == (True, False)


def test_a_constant_classifier_never_flips(digits):
    network, _, (images, labels) = digits
    moving = robustlit.evaluate(network, (images[::5], labels[::5]), perturbations="generated")
    nn.init.zeros_(network[1].weight)
    still = robustlit.evaluate(network, (images[::5], labels[::5]), perturbations="generated")
    key = "perturbations/mean_flip_probability"
    assert still.metrics[key].value == 0 < moving.metrics[key].value
    assert "perturbations/mfr" not in moving.metrics


def test_a_part_of_published_imagenet_c_gets_no_default_mce(tmp_path):
    classes = ["n01440764", *(f"n1{i:07}" for i in range(999))]
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000))
    images = from_arrays(torch.rand(1000, 3, 8, 8), torch.arange(1000), classes=classes)
    for names, baseline in ((classes[:999], None), (classes[999:], "alexnet")):
        for name in names:
            (folder := tmp_path / "fog" / "1" / name).mkdir(parents=True)
            Image.new("RGB", (8, 8)).save(folder / "image.JPEG")
        assert robustlit.evaluate(network, images, corruptions=tmp_path, limit=5).corruptions.baseline == baseline
