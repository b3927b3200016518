import sys

import pytest
import torch

from robustlit.data.augment import Augmentation
from robustlit.errors import InputError

RANDOM = [
    {"name": "Affine", "rotate": [-30, 30], "p": 1},
    {"name": "OneOf", "p": 1, "transforms": [{"name": "GaussNoise"}, {"name": "CoarseDropout"}]},
]


@pytest.mark.parametrize("channels", [1, 3])
def test_a_flip_is_a_flip(channels):
    images = torch.rand(3, channels, 6, 9)
    assert torch.equal(Augmentation([{"name": "HorizontalFlip", "p": 1}])(images, [0, 1, 2]), images.flip(-1))


@pytest.mark.parametrize("channels", [1, 3])
def test_draws_follow_each_images_seed_and_nothing_else(channels):
    images = torch.rand(1, channels, 16, 16).expand(4, -1, -1, -1)
    before = images.clone()
    whole = Augmentation(RANDOM)(images, [5, 6, 7, 5])
    assert torch.equal(whole[0], whole[3])
    assert len(whole.unique(dim=0)) == 3
    assert torch.equal(Augmentation(RANDOM)(images[2:3], [7]), whole[2:3])
    assert torch.equal(images, before)
    assert whole.dtype == torch.float32 and whole.min() >= 0 and whole.max() <= 1


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"name": "HorizontalFlipp"}, "did you mean 'HorizontalFlip'"),
        ({"name": "GaussNoise", "var_limit": 3}, "no argument 'var_limit'"),
        ({"name": "OneOf", "transforms": [{"name": "Blur", "limit": 3}]}, "no argument 'limit'"),
        ({"name": "OneOf", "transforms": 3}, "list of steps"),
        ({"name": "HorizontalFlip", "p": 2}, "less than or equal to 1"),
        ({"name": "Normalize"}, "network normalises"),
        ({"name": "load"}, "no transform"),
        ({"p": 1}, "needs a name"),
    ],
)
def test_a_bad_step_is_refused_in_one_line(step, message):
    with pytest.raises(InputError, match=message) as caught:
        Augmentation([step])
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("side", [4, 40])
def test_a_pipeline_must_fit_and_keep_the_shape(side):
    with pytest.raises(InputError, match="shape"):
        Augmentation([{"name": "RandomCrop", "height": side, "width": side}])(torch.rand(1, 3, 8, 8), [0])


def test_the_import_checks_for_no_update(monkeypatch):
    Augmentation([{"name": "HorizontalFlip"}])
    checks = []
    monkeypatch.setattr("albumentations.check_version.check_for_updates", lambda: checks.append(True))
    monkeypatch.delenv("NO_ALBUMENTATIONS_UPDATE")
    monkeypatch.delitem(sys.modules, "albumentations")
    Augmentation([{"name": "HorizontalFlip"}])
    assert "albumentations" in sys.modules and not checks
