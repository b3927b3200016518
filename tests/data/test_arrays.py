import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset

from robustlit.data import as_image_set, from_arrays, load_training_sets
from robustlit.errors import InputError
from robustlit.settings.data import DataSettings

FORMS = {
    "channels last": lambda x: x,
    "channels first": lambda x: x.transpose(0, 3, 1, 2),
    "float64": lambda x: x / 255,
    "big-endian": lambda x: (x / 255).astype(">f4"),
    "int64": lambda x: x.astype(np.int64),
    "uint16": lambda x: x.astype(np.uint16) * 257,
    "tensor": lambda x: torch.tensor(x).permute(0, 3, 1, 2).div(255).requires_grad_(),
    "tensor, channels last": torch.tensor,
    "list": list,
    "pillow": lambda x: [Image.fromarray(image) for image in x],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_pixels_reads_the_same(form, noise):
    pixels = noise(4, 5, 6, 3)
    images = as_image_set((FORMS[form](pixels), [0, 1, 2, 1]))
    assert images.shape == (3, 5, 6)
    torch.testing.assert_close(images.batch(slice(None)).images, torch.tensor(pixels).permute(0, 3, 1, 2) / 255)


@pytest.mark.parametrize(
    "labels", [[2, 0, 1], [[2], [0], [1]], [2.0, 0.0, 1.0], np.eye(3)[[2, 0, 1]], ["c", "a", "b"], ["10", "1", "2"]]
)
def test_every_form_of_labels_reads_the_same(labels, noise):
    assert from_arrays(noise(3, 4, 4), labels).labels.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (np.full((2, 4, 4), 200.0), [0, 1], r"outside \[0, 1\]; divide them by 255"),
        (np.full((2, 4, 4), -0.4), [0, 1], "normalisation"),
        (np.full((2, 4, 4), np.nan), [0, 1], "NaN"),
        (np.full((2, 4, 4), 300), [0, 1], "outside 0 to 255"),
        (np.ones((2, 4, 4), np.uint8), [0, 1], "only 0 and 1"),
        (np.zeros((2, 3, 8, 3)), [0, 1], "channel order"),
        (np.zeros((2, 8, 8, 4)), [0, 1], "1 or 3 channels"),
        (np.zeros((2, 784)), [0, 1], "must have shape"),
        (np.zeros((2, 1, 5000)), [0, 1], "limit of 4096"),
        (np.zeros((0, 4, 4)), [], "empty"),
        ([np.zeros((4, 4)), np.zeros((5, 5))], [0, 1], "differ in shape"),
        (np.zeros((2, 4, 4)), [0], "2 images, but labels"),
        (np.zeros((2, 4, 4)), [0, -1], "label -1 is out of range"),
        (np.zeros((2, 4, 4)), [0, 10**12], "out of range"),
        (np.zeros((2, 4, 4)), [0, 0.5], "whole numbers"),
        (np.zeros((2, 4, 4)), [0, np.nan], "whole numbers"),
        (np.zeros((2, 4, 4)), [[1, 1], [0, 1]], "not one-hot"),
    ],
)
def test_bad_arrays_are_refused_in_one_line(images, labels, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        from_arrays(images, labels)
    assert "\n" not in str(refusal.value)


def test_an_ambiguous_order_can_be_stated(noise):
    assert from_arrays(noise(2, 3, 8, 1), [0, 1], channels_last=True).shape == (1, 3, 8)


def test_reading_never_lends_the_users_memory():
    pixels = np.full((2, 1, 4, 4), 0.5, np.float32)
    from_arrays(pixels, [0, 1]).batch(slice(None)).images.zero_()
    assert (pixels == 0.5).all()


def test_npz_needs_only_its_test_arrays_and_may_name_classes(tmp_path, noise):
    np.savez(tmp_path / "set.npz", X_test=noise(2, 4, 4), y_test=[1, 0], classes=["zèbre", "ant", "unseen"])
    images = as_image_set(tmp_path / "set.npz")
    assert (images.classes, images.labels.tolist()) == (("zèbre", "ant", "unseen"), [1, 0])
    with pytest.raises(InputError, match="none to train on"):
        load_training_sets(DataSettings(path=str(tmp_path / "set.npz")), seed=0)


def test_npz_splits_agree_on_classes_when_one_lacks_some(tmp_path, noise):
    np.savez(tmp_path / "set.npz", x_train=noise(3, 4, 4), y_train=["a", "b", "c"], x_test=noise(1, 4, 4), y_test=["c"])
    assert as_image_set(tmp_path / "set.npz").labels.tolist() == [2]


def test_bad_npz_files_are_refused(tmp_path, noise):
    path, pixels = tmp_path / "set.npz", noise(2, 4, 4)
    for arrays, cause in [
        ({"x_test": pixels, "y_test": np.array([{}, {}])}, "pickled objects"),
        ({"x_test": pixels}, "has x_test but no y_test"),
        ({"pictures": pixels}, "holds pictures"),
        ({"x_test": pixels, "y_test": [0, 2], "classes": ["a", "b"]}, "label 2 is out of range"),
        ({"x_test": pixels[:0], "y_test": []}, "empty"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(InputError, match=cause):
            as_image_set(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"cannot read .*set\.npz"):
        as_image_set(path)


def test_a_header_that_promises_terabytes_allocates_nothing(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive:
        for key in ("x_test", "y_test"):
            with archive.open(f"{key}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (10**13,)})
    with pytest.raises(InputError, match="cut off"):
        as_image_set(tmp_path / "set.npz")


def test_a_large_npz_is_mapped_and_reaches_workers_without_a_copy(tmp_path, noise):
    pixels = noise(6000, 32, 32, 3)
    np.savez(tmp_path / "set.npz", y_test=np.arange(6000) % 10, x_test=pixels)
    tracemalloc.start()
    sent = pickle.dumps(as_image_set(tmp_path / "set.npz"))
    last = pickle.loads(sent).batch(slice(-1, None)).images
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, len(sent)) < pixels.nbytes / 10
    assert torch.equal(last, torch.tensor(pixels[-1:]).permute(0, 3, 1, 2) / 255)


def test_the_digest_follows_the_pixels(noise):
    pixels = noise(300, 4, 4)
    before = from_arrays(pixels.copy(), np.zeros(300)).digest()
    assert from_arrays(pixels, np.zeros(300)).digest() == before
    pixels[-1, -1, -1] ^= 1
    assert from_arrays(pixels, np.zeros(300)).digest() != before


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: DataLoader(d, batch_size=2), lambda d: DataLoader(d, None)])
def test_datasets_and_loaders_keep_their_rows_and_class_names(wrap):
    whole = TensorDataset(torch.rand(6, 1, 4, 4), torch.tensor([0, 1, 1, 0, 1, 0]))
    whole.classes = ["0 - zero", "1 - one"]
    images = as_image_set(wrap(Subset(whole, [5, 1, 2])))
    assert (images.classes, images.labels.tolist()) == (("0", "1"), [0, 1, 1])
    assert torch.equal(images.batch(slice(None)).images, whole.tensors[0][[5, 1, 2]])


def test_a_dataset_that_normalises_is_refused():
    with pytest.raises(InputError, match="leave normalisation to the network"):
        as_image_set(TensorDataset(torch.randn(4, 3, 4, 4), torch.arange(4)))
