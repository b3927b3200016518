import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as reference

from robustlit.data import Preprocessing, as_image_set, from_arrays, load_shift, match_to_model, numbered
from robustlit.data.classes import CIFAR10
from robustlit.errors import InputError
from robustlit.settings.catalogue import wnids
from robustlit.settings.data import ShiftSettings


def one_of_each(classes):
    return from_arrays(np.zeros((len(classes), 2, 2)), range(len(classes)), classes=classes)


@pytest.mark.parametrize(
    ("own", "model", "labels"),
    [
        (["cat", "dog"], ["dog", "ant", "cat"], [2, 0]),
        (["ankle_boot"], ["Bag", "Ankle boot"], [1]),
        (["A", "a"], ["a", "A"], [1, 0]),
        (["00002", "00010"], numbered(43), [2, 10]),
        (numbered(3), ["z", "y", "x"], [0, 1, 2]),
        (CIFAR10, numbered(10), list(range(10))),
        (["n01498041", "n01531178"], numbered(1000), [6, 11]),
        (["n01443537"], ["tench", *map("class {}".format, range(998)), "toilet tissue"], [1]),
    ],
)
def test_classes_are_matched(own, model, labels):
    matched = match_to_model(one_of_each(own), classes=model)
    assert (matched.labels.tolist(), matched.classes) == (labels, tuple(model))


@pytest.mark.parametrize(
    ("own", "model", "cause"),
    [
        (["cat", "dgo"], ["cat", "dog"], "no class 'dgo'; did you mean 'dog'"),
        (numbered(11), numbered(10), "label 10 is out of range"),
        (numbered(200), wnids(), "200 classes cannot be matched to the model's 1,000"),
        (["cat", "dog"], numbered(2), "match=position"),
        (numbered(2), ["1", "2"], "no class '0'"),
    ],
)
def test_a_guess_is_refused(own, model, cause):
    with pytest.raises(InputError, match=cause):
        match_to_model(one_of_each(own), classes=model)


def test_position_on_request_and_classes_without_images_need_no_match():
    images = one_of_each(["cat", "dog", "unknown"]).subset(slice(2))
    assert match_to_model(images, classes=["dog", "cat"]).labels.tolist() == [1, 0]
    assert match_to_model(images, classes=["dog", "cat"], by_position=True).labels.tolist() == [0, 1]


@pytest.mark.parametrize(("size", "resize"), [((20, 33), None), ((41, 17), 14), ((7, 9), None)])
def test_arrays_are_cropped_not_squashed(size, resize):
    pixels = torch.rand(2, 3, *size)
    fitted = match_to_model(from_arrays(pixels, [0, 1]), preprocessing=Preprocessing((1, 12, 12), resize))
    wanted = reference.rgb_to_grayscale(reference.center_crop(reference.resize(pixels, resize or 12), 12))
    torch.testing.assert_close(fitted.batch(slice(2)).images, wanted, atol=2e-4, rtol=0)
    assert ["centre-cropped to 12x12" in note or "to grey" in note for note in fitted.origin["notes"]] == [True, True]


def test_a_shift_takes_the_clean_classes_and_shape(tmp_path, write, contents):
    write(tmp_path / "7" / "a.png", 50, mode="RGB", size=(40, 30))
    shifted = load_shift(ShiftSettings(path=str(tmp_path)), as_image_set("digits"), seed=0)
    assert (shifted.shape, shifted.labels.tolist(), contents(shifted)) == ((1, 28, 28), [7], [("7", 50)])
    assert not shifted.origin.get("generated")


def test_an_augmented_image_depends_on_its_index_and_the_seed_alone():
    clean = as_image_set("digits").subset(slice(6))
    shift = ShiftSettings(augment=[{"name": "GaussNoise", "p": 1}])
    shifted, other = (load_shift(shift, clean, seed=seed) for seed in (0, 1))
    whole = shifted.batch(slice(None)).images
    assert torch.equal(shifted.subset(slice(3, 5)).batch(slice(None)).images, whole[3:5])
    assert not torch.equal(other.batch(slice(None)).images, whole)
    assert len({clean.digest(), shifted.digest(), other.digest()}) == 3
    assert shifted.origin["generated"] is True


@pytest.mark.parametrize(
    ("frequencies", "counts"),
    [({0: 4}, [100] + [25] * 9), ({1: 0.8, 2: 0.2}, [0, 100, 25] + [0] * 7), ({9: 0}, [100] * 9 + [0])],
)
def test_frequencies_are_met_without_repeating_an_image(frequencies, counts):
    clean = as_image_set("digits")
    shifted = load_shift(ShiftSettings(frequencies=frequencies), clean, seed=0)
    assert shifted.labels.bincount(minlength=10).tolist() == counts
    assert len(shifted.indices.unique()) == len(shifted)
    assert torch.equal(clean.labels[shifted.indices], shifted.labels)


def test_a_frequency_of_an_unknown_class_is_refused():
    with pytest.raises(InputError, match="no class 'cta'"):
        load_shift(ShiftSettings(frequencies={"cta": 2}), one_of_each(["cat", "dog"]), seed=0)
