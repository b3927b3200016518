"""What holds for every generator."""

from functools import partial

import pytest
import torch

from robustlit.corruptions import FAMILIES, PERTURBATIONS, corrupt, generate, parameter_size, perturb
from robustlit.errors import InputError
from robustlit.seeding import Draws, generator_for

EVERY = [(family, name) for family, names in FAMILIES.items() for name in names]
EVERY += [("imagenet_p", name) for name in PERTURBATIONS]


def versions(family, name):
    if family == "imagenet_p":
        return [partial(perturb, name=name)]
    return [partial(corrupt, name=name, severity=severity, family=family) for severity in FAMILIES[family][name]]


def test_families_have_the_published_sizes():
    assert [sum(map(len, names.values())) for names in FAMILIES.values()] == [75, 15]
    assert len(PERTURBATIONS) == 10


@pytest.mark.parametrize(("family", "name"), EVERY)
@pytest.mark.parametrize("shape", [(9, 1, 28, 28), (5, 3, 31, 37), (3, 3, 49, 51), (3, 1, 129, 131)])
def test_an_image_is_corrupted_alike_in_any_batch(pictures, monkeypatch, family, name, shape):
    monkeypatch.setattr(generate, "_CPU_CHUNK", 2**20)
    images, indices = torch.from_numpy(pictures(*shape)) / 255, torch.arange(shape[0]) * 7
    for version in versions(family, name):
        whole = version(images, indices=indices, seed=3)
        for rows in ([len(images) - 1], [1, 0]):
            assert torch.equal(version(images[rows], indices=indices[rows], seed=3), whole[rows])


@pytest.mark.parametrize(("family", "name"), EVERY)
def test_chunks_threads_layout_and_autocast_change_nothing(pictures, monkeypatch, family, name):
    images, version = torch.from_numpy(pictures(12, 3, 33, 35)) / 255, versions(family, name)[-1]
    threads = torch.get_num_threads()
    expected = version(images, indices=torch.arange(12), seed=0)
    monkeypatch.setattr(generate, "_CPU_CHUNK", 11 * images[0].numel())
    torch.set_num_threads(2 if threads == 1 else 1)
    try:
        with torch.autocast("cpu"), torch.inference_mode():
            result = version(images.double().to(memory_format=torch.channels_last), indices=torch.arange(12), seed=0)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(result, expected)


@pytest.mark.parametrize(("family", "name"), EVERY)
def test_any_size_gives_8_bit_images_and_spares_the_input(pictures, family, name):
    for shape in [(2, 1, 1, 1), (2, 3, 1, 9), (2, 3, 7, 2), (2, 1, 8, 8), (1, 3, 3, 300), (0, 3, 8, 8)]:
        images = torch.from_numpy(pictures(*shape)) / 255
        images[1:] = 0
        before = images.clone()
        for version in versions(family, name):
            result = version(images, indices=torch.arange(len(images)), seed=0)
            assert (len(result), *result.shape[-3:]) == shape
            assert result.dtype == torch.float32
            assert torch.equal(result, (result * 255).round().clamp(0, 255) / 255)
        assert torch.equal(images, before)


@pytest.mark.parametrize(("family", "name"), EVERY[:30])
def test_seed_and_index_matter_exactly_to_random_corruptions(pictures, family, name):
    images, version = torch.from_numpy(pictures(16, 1, 28, 28)) / 255, versions(family, name)[-1]
    first = version(images, indices=torch.arange(16), seed=0)
    assert not torch.equal(first, images)
    for other in (
        version(images, indices=torch.arange(16), seed=1),
        version(images, indices=torch.arange(1, 17), seed=0),
    ):
        assert torch.equal(first, other) != generate.GENERATORS[family][name].random


@pytest.mark.parametrize(
    "name", [name for name in FAMILIES["imagenet_c"] if name not in ("elastic_transform", "frost")]
)
@pytest.mark.parametrize("shape", [(16, 3, 32, 32), (4, 3, 64, 64), (2, 3, 128, 128)])
def test_the_last_severity_is_stronger_than_the_first(pictures, corrupted, name, shape):
    images = pictures(*shape)
    mild, harsh = (abs(corrupted(images, name, severity) - images).mean() for severity in (1, 5))
    assert 0 < mild < harsh


def test_the_shorter_side_picks_the_parameters():
    sides = (1, 47, 48, 127, 128, 900)
    assert [parameter_size(side, 1000) for side in sides] == [32, 32, 64, 64, 224, 224]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "gausian_noise"}, "did you mean 'gaussian_noise'"),
        ({"family": "cifar"}, "unknown corruption family"),
        ({"elastic": "original"}, "unknown elastic transform"),
        ({"severity": 0}, "severities"),
        ({"severity": 2, "family": "mnist_c"}, "severities"),
        ({"images": torch.zeros(2, 4, 8, 8)}, "1 or 3 channels"),
        ({"images": torch.zeros(2, 1, 8)}, "1 or 3 channels"),
        ({"images": torch.zeros(2, 1, 8, 8, dtype=torch.uint8)}, "float images"),
        ({"images": torch.full((2, 1, 8, 8), 255.0)}, "span 255"),
        ({"images": torch.full((2, 1, 8, 8), torch.nan)}, "span nan"),
        ({"indices": torch.arange(3)}, "as many integer indices"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"images": torch.zeros(2, 1, 8, 8), "name": "fog", "severity": 1, "indices": torch.arange(2), "seed": 0}
    with pytest.raises(InputError, match=message):
        corrupt(**arguments | change)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("family", "name"), EVERY)
@pytest.mark.parametrize("shape", [(9, 1, 28, 28), (3, 3, 129, 131)])
def test_a_gpu_differs_from_the_cpu_only_by_its_random_numbers(pictures, monkeypatch, family, name, shape):
    images, indices = torch.from_numpy(pictures(*shape)) / 255, torch.arange(shape[0])
    for version in versions(family, name):
        whole = version(images.cuda(), indices=indices, seed=3)
        assert torch.equal(version(images[1:2].cuda(), indices=indices[1:2], seed=3), whole[1:2])
    fill = Draws._fill
    monkeypatch.setattr("robustlit.seeding.generator_for", lambda *parts, device: generator_for(*parts))
    monkeypatch.setattr(Draws, "_fill", lambda own, *how: fill(Draws(own.generators, "cpu"), *how).to(own.device))
    for version in versions(family, name):
        here, there = (version(batch, indices=indices, seed=3).cpu() for batch in (images, images.cuda()))
        levels = ((here - there) * 255).abs().round()
        assert levels.mean() < 0.01
