import pytest
import torch
from torch.utils.data import DataLoader

from robustlit.data import Batch, as_image_set
from robustlit.data.imageset import images_and_labels
from robustlit.errors import InputError

X, Y = torch.linspace(0, 1, 48).view(3, 1, 4, 4), torch.tensor([1, 0, 1])


@pytest.mark.parametrize(
    "batch",
    [(X, Y), [X, Y, "more"], Batch(X, Y, Y + 1), {"labels": Y, "id": 7, "pixel_values": X}, {"X": X, "y": Y}],
)
def test_every_form_of_batch_gives_its_images_and_labels(batch):
    images, labels = images_and_labels(batch)
    assert images is X
    assert labels is Y


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ({"img": X, "pixel_values": X, "label": Y}, "keys img, pixel_values, label; keep only one of img, pixel_v"),
        ({"image": X, "digit": Y}, "the labels .* keys image, digit; call them label"),
        ([X], "gives a list of 1"),
        (X, "gives a Tensor"),
    ],
)
def test_an_unclear_batch_is_refused(batch, cause):
    with pytest.raises(InputError, match=cause):
        images_and_labels(batch)


def test_a_loader_of_dicts_is_read():
    images = as_image_set(DataLoader([{"img": x, "target": y} for x, y in zip(X, Y, strict=True)], batch_size=2))
    assert torch.equal(images.batch(slice(None)).images, X)
    assert torch.equal(images.labels, Y)
