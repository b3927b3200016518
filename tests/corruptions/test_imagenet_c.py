"""Each corruption against SciPy, Pillow, OpenCV, a plain loop or a closed form."""

import colorsys
import io
import math

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, stats

from robustlit.corruptions import blur, corrupt, digital, filters, weather
from robustlit.seeding import Draws
from robustlit.settings.evaluation import CorruptionSettings


def draws(count):
    return Draws.of(torch.arange(count), 0, device=torch.device("cpu"))


def assert_truncated(result, exact, slack=0.1):
    gap = np.clip(exact, 0, 255) - result
    assert gap.min() > -slack and gap.max() < 1 + slack


@pytest.mark.parametrize(("side", "severity", "sigma"), [(32, 5, 0.1), (64, 3, 0.12), (224, 1, 0.08)])
def test_gaussian_noise_has_the_published_deviation(corrupted, side, severity, sigma):
    noisy = corrupted(np.full((8, 3, side, side), 128), "gaussian_noise", severity)
    assert noisy.std() == pytest.approx(255 * sigma, rel=0.02)
    assert abs(np.corrcoef(noisy[:, 0].ravel(), noisy[:, 1].ravel())[0, 1]) < 0.04


@pytest.mark.parametrize(("side", "severity", "photons"), [(32, 1, 500), (224, 2, 25), (224, 5, 3)])
@pytest.mark.parametrize("level", [0, 40, 255])
def test_shot_noise_is_poisson(corrupted, side, severity, photons, level):
    noisy = corrupted(np.full((1, 3, side, 2000), level), "shot_noise", severity)
    counts = np.arange(photons)
    chances = stats.poisson(level / 255 * photons).pmf(counts)
    expected = np.bincount(counts * 255 // photons, chances, minlength=256).cumsum()
    seen = np.bincount(noisy.astype(int).ravel(), minlength=256).cumsum() / noisy.size
    assert abs(seen - expected)[:255].max() < 0.005


def test_impulse_noise_is_half_salt_and_half_pepper(corrupted):
    noisy = corrupted(np.full((1, 3, 224, 224), 100), "impulse_noise", 5)
    assert [(noisy == level).mean() for level in (0, 100, 255)] == pytest.approx([0.135, 0.73, 0.135], abs=0.004)


@pytest.mark.parametrize(
    ("side", "severity", "radius", "softness"),
    [(32, 1, 0.3, 0.4), (32, 5, 1.5, 0.1), (130, 2, 4, 0.5), (130, 4, 8, 0.5), (130, 5, 10, 0.5)],
)
def test_defocus_is_a_soft_disk(pictures, corrupted, side, severity, radius, softness):
    image, half = pictures(1, 1, side, side + 3), max(8, int(radius))
    y, x = np.ogrid[-half : half + 1, -half : half + 1]
    disk = x * x + y * y <= radius * radius
    kernel = ndimage.gaussian_filter(disk / disk.sum(), softness, mode="mirror", radius=1 + (radius > 8))
    expected = ndimage.correlate(image[0, 0].astype(float), kernel, mode="mirror")
    assert_truncated(corrupted(image, "defocus_blur", severity)[0, 0], expected)


@pytest.mark.parametrize("border", ["nearest", "reflect", "constant"])
def test_gaussian_filter_is_scipys(pictures, border):
    images = pictures(2, 1, 9, 14)
    expected = ndimage.gaussian_filter(images.astype(float), (0, 0, 5, 0.7), mode=border)
    assert filters.gaussian(torch.from_numpy(images), (5, 0.7), border=border).numpy() == pytest.approx(
        expected, abs=0.01
    )


@pytest.mark.parametrize("reach", [1, 2, 4])
def test_glass_moves_pixels_as_swapping_numpy_views_does(reach):
    height, width = 19, 23
    partners = blur.nearby_pixels(torch.rand(1, height, width), reach)
    image = np.arange(height * width).reshape(height, width, 1)
    offsets = set()
    for row in range(height - reach, reach, -1):
        for column in range(width - reach, reach, -1):
            other = divmod(int(partners[0, row * width + column]), width)
            offsets.add((other[0] - row, other[1] - column))
            image[row, column], image[other] = image[other], image[row, column]
    assert blur.copy_in_turn(partners)[0].tolist() == image.ravel().tolist()
    assert set(np.ravel(list(offsets))) == set(range(-reach, reach))


def test_a_streak_is_half_a_gaussian_along_each_images_ray(pictures):
    images, angles = pictures(4, 3, 12, 17), [-131.0, -20.0, 0.0, 44.0]
    result = filters.streak(torch.from_numpy(images).float(), torch.tensor(angles), radius=10, sigma=6)
    weights = stats.norm(0, 6).pdf(np.arange(21))
    for image, angle, found in zip(images, np.radians(angles), result.numpy(), strict=True):
        ray = [(0, -step * np.sin(angle), -step * np.cos(angle)) for step in range(21)]
        shifted = [ndimage.shift(image, offset, order=0, mode="nearest") for offset in ray]
        assert found == pytest.approx(np.average(shifted, axis=0, weights=weights), abs=0.05)


@pytest.mark.parametrize(
    ("side", "severity", "stop", "step"),
    [(32, 1, 1.06, 0.01), (32, 5, 1.26, 0.01), (224, 1, 1.11, 0.01), (224, 5, 1.31, 0.03)],
)
def test_zoom_blur_averages_scipys_zooms(pictures, corrupted, side, severity, stop, step):
    image = pictures(1, 1, side, side)
    layers = [image[0, 0].astype(float)]
    for factor in np.arange(1, stop, step):
        kept = math.ceil(side / factor)
        middle = slice((side - kept) // 2, (side - kept) // 2 + kept)
        layers.append(ndimage.zoom(layers[0][middle, middle], factor, order=1, mode="nearest")[:side, :side])
    assert_truncated(corrupted(image, "zoom_blur", severity)[0, 0], np.mean(layers, axis=0))


def test_snow_whitens_the_scene_under_a_layer_that_is_the_same_upside_down(corrupted):
    snowy = corrupted(np.zeros((2, 3, 128, 150)), "snow", 1)
    assert snowy.min() == int(0.2 * 127.5)
    assert snowy.max() > 100
    assert np.array_equal(snowy, snowy[:, ::-1, ::-1, ::-1])


def test_snowflakes_are_as_dense_as_zoomed_noise():
    flakes = weather.snowflakes(torch.zeros(8, 1, 224, 224), draws(8), mean=0.55, spread=0.3, size=4, threshold=0.9)
    field = ndimage.zoom(np.random.default_rng(0).normal(0.55, 0.3, (8, 56, 56)), (1, 4, 4), order=1)
    assert float((flakes > 0).float().mean()) == pytest.approx((field >= 0.9).mean(), rel=0.1)


def test_frost_adds_textured_bluish_ice_to_a_dimmed_scene(corrupted):
    ice, scene = (corrupted(np.full((24, 3, 128, 128), level), "frost", 5) for level in (0, 100))
    assert np.unique(scene - ice).tolist() == [60]
    red, green, blue = ice.mean(axis=(0, 2, 3))
    assert 60 < red < green < blue < 160
    assert ice.std(axis=(2, 3)).min() > 5
    assert len(np.unique(ice[:, :, :4, :4], axis=0)) == 24


def test_fog_spans_from_the_dimmed_scene_to_its_peak(corrupted):
    foggy = corrupted(np.full((4, 3, 32, 32), 204), "fog", 4)
    assert foggy.max(axis=(1, 2, 3)).tolist() == [204] * 4
    assert foggy.min(axis=(1, 2, 3)).tolist() == [int(204 * 0.8 / 1.8)] * 4


def test_each_plasma_point_is_its_neighbours_mean_plus_shrinking_noise():
    def largest_jitter(cloud):
        corners = sum(cloud.roll((y, x), (1, 2)) for y in (1, -1) for x in (1, -1)) / 4
        sides = sum(cloud.roll(step, axis) for step in (1, -1) for axis in (1, 2)) / 4
        parts = (cloud - corners)[:, 1::2, 1::2], (cloud - sides)[:, ::2, 1::2], (cloud - sides)[:, 1::2, ::2]
        return torch.stack([part.abs().max() for part in parts])

    cloud = weather.plasma(draws(1), 64, 1.5)
    assert (largest_jitter(cloud[:, ::2, ::2]) / largest_jitter(cloud)).tolist() == pytest.approx([2.25] * 3, rel=0.03)


def test_brightness_adds_to_hsv_value(pictures, corrupted):
    image = pictures(1, 3, 6, 6)
    image[:, :, 0] = 0
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(3, -1).T / 255]
    expected = np.array([colorsys.hsv_to_rgb(h, s, min(v + 0.3, 1)) for h, s, v in hsv]) * 255
    assert_truncated(corrupted(image, "brightness", 5), expected.T.reshape(image.shape))


def test_contrast_shrinks_each_channel_about_its_own_mean(pictures, corrupted):
    images = pictures(2, 3, 32, 32)
    means = images.mean(axis=(2, 3), keepdims=True)
    assert_truncated(corrupted(images, "contrast", 3), means + 0.4 * (images - means))


def test_elastic_is_opencvs_affine_warp_then_scipys_displacement(pictures):
    image, same = pictures(1, 1, 30, 41).astype(np.float32), draws(1)
    result = digital.elastic_transform(torch.from_numpy(image), draws(1), 0.5, 0.06, 0.08)
    corners = np.float32([[30, 25], [30, 5], [10, 5]])
    moved = corners + (same.uniform(3, 2)[0].numpy() * 2 - 1) * 0.08 * 30
    inverse = cv2.getAffineTransform(moved, corners)
    warped = ndimage.affine_transform(image[0, 0].T, inverse, order=1, mode="mirror").T
    field = ndimage.gaussian_filter(same.uniform(2, 30, 41)[0].numpy() * 2 - 1, (0, 1.8, 1.8), truncate=3) * 15
    expected = ndimage.map_coordinates(warped, np.indices((30, 41)) + field, order=1, mode="reflect")
    assert result[0, 0].numpy() == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize(("elastic", "strength"), [("imagecorruptions", 0.15 * 224), ("published", 0.12 * 244)])
def test_each_elastic_variant_ripples_by_its_own_amount(elastic, strength):
    ramp = (torch.arange(224) / 255).expand(16, 1, 224, 224)
    warped = corrupt(ramp, "elastic_transform", 5, indices=torch.arange(16), seed=0, elastic=elastic)
    # Down a column the ramp is level, so what changes over 20 rows is the difference of two displacements.
    middle = warped[..., 40:-40, 40:-40] * 255
    default = corrupt(ramp, "elastic_transform", 5, indices=torch.arange(16), seed=0)
    assert torch.equal(default, warped) == (elastic == CorruptionSettings().elastic)
    sigma = {"imagecorruptions": 2.24, "published": 2.44}[elastic]
    deviation = strength / math.sqrt(3) / (2 * math.sqrt(math.pi) * sigma)
    assert float((middle[:, :, 20:] - middle[:, :, :-20]).std()) / 2**0.5 == pytest.approx(deviation, rel=0.05)


@pytest.mark.parametrize(("side", "severity", "scale"), [(32, 1, 0.95), (32, 5, 0.65), (224, 1, 0.6), (224, 4, 0.3)])
def test_pixelate_is_pillows(pictures, corrupted, side, severity, scale):
    image, size = pictures(1, 1, side, side + 5), (side + 5, side)
    small = Image.fromarray(image[0, 0]).resize([int(length * scale) for length in size], Image.Resampling.BOX)
    expected = np.asarray(small.resize(size, Image.Resampling.BOX))
    assert abs(corrupted(image, "pixelate", severity)[0, 0] - expected).max() <= 1


@pytest.mark.parametrize(("shape", "quality"), [((3, 32, 32), 58), ((1, 28, 28), 58), ((3, 131, 150), 15)])
def test_jpeg_is_pillows(pictures, corrupted, shape, quality):
    image, file = pictures(1, *shape), io.BytesIO()
    Image.fromarray(image[0].transpose(1, 2, 0).squeeze()).save(file, "JPEG", quality=quality)
    expected = np.atleast_3d(Image.open(file)).transpose(2, 0, 1)
    assert abs(corrupted(image, "jpeg_compression", 3)[0] - expected).max() <= 1
