import math

import numpy as np
import pytest
import torch
from scipy import ndimage

from robustlit.corruptions import blur, mnist

BLACK = np.zeros((64, 1, 28, 28))
COS, SIN = math.cos(0.4), math.sin(0.4)


@pytest.fixture
def mnist_c(corrupted):
    return lambda images, name: corrupted(images, name, family="mnist_c")[:, 0]


def test_swapping_by_fronts_is_swapping_one_by_one():
    partners = blur.nearby_pixels(torch.rand(3, 9, 13), 1)
    for others, found in zip(partners.tolist(), mnist.swap_in_turn(partners, 13).tolist(), strict=True):
        order = list(range(9 * 13))
        for pixel in reversed(range(9 * 13)):
            order[pixel], order[others[pixel]] = order[others[pixel]], order[pixel]
        assert found == order


@pytest.mark.parametrize(
    ("name", "maps"),
    [
        ("scale", [(np.eye(2) / 0.7, 0)]),
        ("rotate", [([[COS, sine], [-sine, COS]], 0) for sine in (SIN, -SIN)]),
        ("shear", [([[COS, 0], [sine, 1]], 0) for sine in (SIN, -SIN)]),
        ("translate", [(np.eye(2), (y, x)) for y in (3, -3) for x in (3, -3)]),
    ],
)
def test_warps_are_scipys_in_every_direction(pictures, mnist_c, name, maps):
    image, centre = pictures(1, 1, 28, 28).astype(float), np.full(2, 13.5)
    results = mnist_c(image.repeat(32, axis=0), name)
    expected = [
        ndimage.affine_transform(image[0, 0], matrix, centre - matrix @ centre + shift, order=1, mode="grid-constant")
        for matrix, shift in maps
    ]
    matches = abs(results[:, None] - expected).max(axis=(2, 3)) < 1.01
    assert matches.any(axis=0).all() and matches.any(axis=1).all()


def test_stripe_inverts_seven_columns_on_each_side(mnist_c):
    assert mnist_c(BLACK + 5, "stripe")[0, 0].tolist() == [250] * 7 + [5] * 14 + [250] * 7


def test_spatter_covers_as_much_as_its_definition(mnist_c):
    wet = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(512, 28, 28)), (0, 1, 1), mode="nearest") > 0
    cover = ndimage.gaussian_filter(wet.astype(float), (0, 1.5, 1.5), mode="nearest")
    mud = mnist_c(BLACK.repeat(8, axis=0), "spatter")
    assert (mud > 0).mean() == pytest.approx((cover >= 0.8).mean(), rel=0.1)
    assert 50 <= mud[mud > 0].min() < mud.max() <= 63


def test_dotted_lines_are_straight_and_two_on_two_off(mnist_c):
    lines = mnist_c(BLACK, "dotted_line")
    inked = [column for column in range(27) if column % 4 >= 2]
    assert all(line.any(axis=0).nonzero()[0].tolist() == inked for line in lines)
    rows = lines.argmax(axis=1)[:, inked].T
    slopes, starts = np.polyfit(inked, rows, 1)
    assert abs(np.outer(inked, slopes) + starts - rows).max() < 0.9


def test_a_level_zigzag_has_its_teeth_four_pixels_apart():
    class Level:
        def uniform(self, count):
            return torch.tensor([[10.5 / 27, 0.55]])

    ink = mnist.zigzag(torch.zeros(1, 1, 28, 28), Level())[0, 0]
    assert ink.argmax(0)[2:23].tolist() == ([10, 11, 12, 11, 10, 9, 8, 9] * 3)[:21]
    assert not ink[:, :2].any() and not ink[:, 25:].any()


def test_canny_keeps_a_faint_edge_only_where_it_joins_a_strong_one(mnist_c):
    images = np.zeros((2, 1, 28, 28))
    height = np.stack([np.linspace(40, 14, 28), np.full(28, 14)])[:, None, :, None]
    images[..., 14:15], images[..., 15:] = height / 2, height
    joined, alone = mnist_c(images, "canny_edges")
    assert np.argwhere(joined == 255).tolist() == [[row, 14] for row in range(1, 27)]
    assert not alone.any()
