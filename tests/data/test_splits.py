import shutil

import numpy as np
import pytest
import torch

from robustlit.data import from_arrays, load_shift, load_test_set, load_training_sets, pin_splits
from robustlit.data.known import open_known
from robustlit.data.splits import split_off
from robustlit.errors import InputError
from robustlit.settings.data import KNOWN_SETS, DataSettings, ShiftSettings


def distinct(images):
    return {image.numpy().tobytes() for image in images}


def everything(images):
    return images.batch(slice(None)).images


def test_digits_are_balanced_shuffled_and_apart():
    data = DataSettings(name="digits")
    sets = (*load_training_sets(data, seed=0), load_test_set(data))
    assert [images.labels.bincount().tolist() for images in sets] == [[360] * 10, [40] * 10, [100] * 10]
    assert len(distinct(torch.cat([everything(images) for images in sets]))) == 5000
    assert len(sets[2].labels[:50].unique()) == 10


def test_digits_are_mnist_training_images_with_their_labels(real_data):
    with np.load(real_data / "mnist.npz") as mnist:
        label_of = dict(zip(map(np.ndarray.tobytes, mnist["x_train"]), mnist["y_train"].tolist(), strict=True))
    for open_split in open_known("digits", "", download=False).values():
        images = open_split()
        pixels = everything(images).mul(255).round().byte().numpy()
        assert [label_of[image.tobytes()] for image in pixels] == images.labels.tolist()


def test_badges_show_their_number_and_share_no_digit_between_splits():
    data = DataSettings(name="badges")
    sets = (*load_training_sets(data, seed=0), load_test_set(data))
    halves = [torch.cat(everything(images).chunk(2, dim=3)) for images in sets]
    assert len(distinct(torch.cat(halves))) == sum(len(distinct(part)) for part in halves)
    assert sets[2].classes == tuple(f"{number:02}" for number in range(60))
    digits = [torch.cat([images.labels // 10, images.labels % 10]) for images in sets]
    nearest = torch.cdist(halves[2][::10].flatten(1), halves[0][::5].flatten(1)).argmin(1)
    assert (digits[0][::5][nearest] == digits[2][::10]).float().mean() > 0.85


def test_a_split_is_stratified_and_the_same_in_every_release():
    images = from_arrays(np.zeros((24, 2, 2)), [0] * 20 + [1] * 3 + [2])
    held = split_off(images, 0.2, seed=0).held
    assert held.labels.tolist() == [0, 0, 0, 0, 1]
    assert held.indices.tolist() == [16, 17, 18, 19, 21]  # checkpoints rely on this never changing


def test_blocks_stay_whole():
    images = from_arrays(np.zeros((120, 2, 2)), [0] * 42 + [1] * 78)
    for seed in range(5):
        rest, held = (set((part.indices // 6).tolist()) for part in split_off(images, 0.1, seed=seed, block=6))
        assert len(held) == 2
        assert not rest & held


def test_validation_images_of_gtsrb_are_no_closer_to_training_than_its_test_images(real_data):
    data = DataSettings(path=str(real_data / "gtsrb-sample.npz"), block=6)
    train, validation = load_training_sets(data, seed=0)
    known = everything(train)[..., ::4, ::4].flatten(1)

    def distance(images):
        return torch.cdist(everything(images)[..., ::4, ::4].flatten(1), known).amin(1).median()

    assert distance(validation) > 0.85 * distance(load_test_set(data).sample(800, seed=0))


@pytest.fixture
def unsplit(tmp_path, write):
    for level in range(30):
        write(tmp_path / "set" / "ab"[level % 2] / f"{level}.png", level)
    return DataSettings(path=str(tmp_path / "set"))


def test_an_outside_model_meets_all_images_and_a_trained_one_only_its_holdout(unsplit, contents):
    assert len(load_test_set(unsplit)) == 30
    with pytest.raises(InputError, match="pin_splits"):
        load_training_sets(unsplit, seed=0)
    stored = DataSettings.model_validate_json(pin_splits(unsplit, seed=3).model_dump_json())
    train, validation = load_training_sets(stored, seed=3)
    test = load_test_set(stored)
    assert sorted(contents(train) + contents(validation) + contents(test)) == sorted(contents(load_test_set(unsplit)))
    assert test.labels.bincount().tolist() == [3, 3]
    assert contents(load_training_sets(stored, seed=99).validation) == contents(validation)
    assert contents(load_test_set(stored.model_copy(update={"holdout": 0.9, "split_seed": 8}))) == contents(test)
    assert contents(load_shift(ShiftSettings(path=unsplit.path), test, seed=99)) == contents(test)


def test_the_holdout_follows_a_copy_refuses_an_altered_one_and_ignores_other_sets(unsplit, tmp_path, write, contents):
    pinned = pin_splits(unsplit, seed=0)

    def at(path):
        return load_test_set(pinned.model_copy(update={"path": str(path)}))

    assert contents(at(shutil.make_archive(tmp_path / "copy", "zip", unsplit.path))) == contents(load_test_set(pinned))
    write(tmp_path / "other" / "a" / "0.png", 200)
    assert len(at(tmp_path / "other")) == 1
    write(tmp_path / "set" / "a" / "new.png", 201)
    shutil.copytree(tmp_path / "set", tmp_path / "rearranged" / "test")
    for altered in ("set", "rearranged"):
        with pytest.raises(InputError, match="images that the model was trained on"):
            at(tmp_path / altered)


def test_copies_of_training_images_leave_the_holdout(tmp_path, noise):
    pixels = noise(60, 4, 4)
    pixels[::2] = pixels[0]
    np.savez(tmp_path / "set.npz", x=pixels, y=np.arange(60) // 30)
    data = pin_splits(DataSettings(path=str(tmp_path / "set.npz")), seed=0)
    test = load_test_set(data)
    assert len(test) == 6
    assert not distinct(everything(test)) & distinct(everything(load_training_sets(data, seed=0).train))


def test_faces_train_at_a_chosen_size(real_data):
    data = pin_splits(DataSettings(path=str(real_data / "orl-faces.zip"), size=(28, 23)), seed=0)
    sets = (*load_training_sets(data, seed=0), load_test_set(data))
    assert [(len(images), images.shape) for images in sets] == [(count, (1, 28, 23)) for count in (280, 40, 80)]


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ({"name": "mnsit"}, "did you mean 'mnist'"),
        ({"name": "digits", "path": "x.npz"}, "not both"),
        ({"name": "cifar10_c"}, "corruptions.source"),
    ],
)
def test_settings_are_checked_without_loading_anything(tree, cause):
    with pytest.raises(ValueError, match=cause):
        DataSettings(**tree)


@pytest.mark.parametrize("name", sorted(set(KNOWN_SETS) - {"digits", "badges"}))
def test_nothing_is_fetched_unasked(name, tmp_path):
    with pytest.raises(InputError, match="download"):
        load_test_set(DataSettings(name=name, root=str(tmp_path)))
    assert not list(tmp_path.iterdir())
