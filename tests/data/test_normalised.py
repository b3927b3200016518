import pytest
import torch
from torchvision.transforms.functional import normalize

from robustlit.data.normalised import Denormaliser
from robustlit.errors import InputError

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALVES = (0.5,), (0.5,)


def bytes_between(low, high):
    return torch.randint(low, high + 1, (16, 3, 8, 8), generator=torch.Generator().manual_seed(0)) / 255


def smooth(low=0.0, high=1.0):
    return low + (high - low) * torch.rand(16, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("constants", [IMAGENET, HALVES, ((0.1307,), (0.3081,)), ((0.5,), (1,)), ((0,), (1,))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_eight_bit_images_come_back_exactly_and_plain_ones_stay(constants, dtype):
    pixels = bytes_between(0, 255)
    assert torch.equal(Denormaliser(*constants)(pixels.to(dtype)), pixels.to(dtype))
    if constants != ((0,), (1,)):
        assert torch.equal(Denormaliser(*constants)(normalize(pixels, *constants).to(dtype)), pixels)


def test_images_off_the_grid_are_not_rounded():
    assert torch.equal(Denormaliser(*IMAGENET)(smooth()), smooth())
    torch.testing.assert_close(Denormaliser(*IMAGENET)(normalize(smooth(), *IMAGENET)), smooth(), atol=2e-7, rtol=0)


def test_faint_images_that_stay_in_range_when_normalised_are_told_by_their_levels():
    pixels = bytes_between(125, 160)
    assert 0 < normalize(pixels, *IMAGENET).min() < normalize(pixels, *IMAGENET).max() < 1
    for given in (pixels, normalize(pixels, *IMAGENET)):
        assert torch.equal(Denormaliser(*IMAGENET)(given), pixels)


@pytest.mark.parametrize(
    ("pixels", "constants"),
    [(bytes_between(128, 255), HALVES), (smooth(0.5, 1), HALVES), (smooth(0.5, 0.6), IMAGENET)],
)
def test_where_both_readings_fit_the_user_says_which(pixels, constants):
    given = normalize(pixels, *constants)
    with pytest.raises(InputError, match="normalised=True or False"):
        Denormaliser(*constants)(given)
    torch.testing.assert_close(Denormaliser(*constants, normalised=True)(given), pixels)
    assert torch.equal(Denormaliser(*constants, normalised=False)(given), given)


def test_constants_from_a_network_leave_plain_images_alone_unless_there_is_a_sign():
    assert torch.equal(Denormaliser(*HALVES, presume_plain=True)(smooth()), smooth())
    with pytest.raises(InputError, match="normalised=True or False"):
        Denormaliser(*HALVES, presume_plain=True)(normalize(bytes_between(128, 255), *HALVES))


def test_constants_from_a_network_need_a_sign_that_they_are_the_loaders():
    restored = Denormaliser(*IMAGENET, presume_plain=True)(normalize(smooth(), *IMAGENET))
    torch.testing.assert_close(restored, smooth())
    with pytest.raises(InputError, match="other values than mean"):
        Denormaliser(*IMAGENET, presume_plain=True)(normalize(smooth(), *HALVES))


def test_other_constants_than_the_stated_ones_are_refused():
    with pytest.raises(InputError, match="other values than mean"):
        Denormaliser(*IMAGENET)(normalize(bytes_between(0, 255), *HALVES))
    with pytest.raises(InputError, match="cannot give when normalised"):
        Denormaliser(*HALVES)(normalize(smooth(), *IMAGENET))
    with pytest.raises(InputError, match="1 channel"):
        Denormaliser(*IMAGENET)(smooth(-1, 1)[:, :1])


def test_the_first_batch_decides_and_later_ones_are_checked():
    restore, bright = Denormaliser(*HALVES), bytes_between(128, 255)
    restore(normalize(bytes_between(0, 255), *HALVES))
    assert torch.equal(restore(normalize(bright, *HALVES)), bright)
    keep = Denormaliser(*HALVES)
    keep(bright)
    with pytest.raises(InputError, match=r"taken to be in \[0, 1\]"):
        keep(smooth(-1, 1))


@pytest.mark.parametrize("constants", [IMAGENET, HALVES, ((0.1307,), (0.3081,))])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_floats_come_back_within_a_level_also_under_autocast(constants, dtype):
    with torch.autocast("cpu"):
        found = Denormaliser(*constants)(normalize(bytes_between(0, 255), *constants).to(dtype))
    torch.testing.assert_close(found, bytes_between(0, 255), atol=1 / 255, rtol=0)
