import shutil

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from robustlit.data import Preprocessing, as_image_set, from_arrays, load_shift, load_test_set, pin_splits
from robustlit.errors import InputError
from robustlit.settings.data import DataSettings, ShiftSettings

LABELS = np.arange(4) // 2


def values(white, dtype="u2", channels=1):
    return np.random.default_rng(white).integers(white + 1, size=(4, 6, 5, channels)).astype(dtype)


def read(images):
    return images.batch(slice(None)).images.permute(0, 2, 3, 1).numpy()


def files(folder, pixels, suffix="png"):
    for row, image in enumerate(pixels):
        (folder / str(LABELS[row])).mkdir(parents=True, exist_ok=True)
        assert cv2.imwrite(str(folder / str(LABELS[row]) / f"{row}.{suffix}"), image[..., ::-1])
    return folder


def table(folder, pixels):
    files(folder, pixels)
    (folder / "t.csv").write_text("file,label\n" + "".join(f"{y}/{row}.png,{y}\n" for row, y in enumerate(LABELS)))
    return folder / "t.csv"


def npz(folder, pixels):
    np.savez(folder / "set.npz", x=pixels, y=LABELS)
    return folder / "set.npz"


READERS = {
    "npz": npz,
    "png": files,
    "tiff": lambda folder, pixels: files(folder, pixels, "tiff"),
    "pnm": lambda folder, pixels: files(folder, pixels, "pnm"),
    "zip": lambda folder, pixels: shutil.make_archive(folder / "set", "zip", files(folder / "set", pixels)),
    "csv": table,
    "tensor": lambda _, pixels: (torch.from_numpy(pixels), LABELS),
    "dataset": lambda _, pixels: TensorDataset(torch.from_numpy(pixels), torch.from_numpy(LABELS)),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("white", "dtype", "channels"), [(1023, "u2", 1), (4095, "u2", 3), (16383, "u2", 1), (1, "u1", 1)]
)
def test_an_unclear_scale_stops_and_its_key_settles_it(tmp_path, reader, white, dtype, channels):
    data = READERS[reader](tmp_path, pixels := values(white, dtype, channels))
    with pytest.raises(InputError, match=rf"data\.white.* {white}\b"):
        as_image_set(data)
    np.testing.assert_allclose(read(as_image_set(data, white=white)), pixels / white, atol=1e-7)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("channels", [1, 3])
def test_full_sixteen_bits_need_no_key(tmp_path, reader, channels):
    data = READERS[reader](tmp_path, pixels := values(65535, channels=channels))
    np.testing.assert_allclose(read(as_image_set(data)), pixels / 65535, atol=1e-7)


@pytest.mark.parametrize(("reader", "dtype"), [("npz", "f4"), ("tiff", "f4"), ("png", "u2"), ("tiff", "i4")])
def test_eight_bits_in_floats_or_deep_files_need_the_key(tmp_path, reader, dtype):
    data = READERS[reader](tmp_path, pixels := values(255, dtype))
    with pytest.raises(InputError, match=r"data\.white"):
        as_image_set(data)
    np.testing.assert_allclose(read(as_image_set(data, white=255)), pixels / 255, atol=1e-7)


def test_pillow_images_follow_the_same_rule():
    data = [Image.fromarray(image[..., 0]) for image in values(4095)], LABELS
    with pytest.raises(InputError, match="12-bit"):
        as_image_set(data)
    np.testing.assert_allclose(read(as_image_set(data, white=4095)), values(4095) / 4095, atol=1e-7)


def test_a_white_below_the_brightest_pixel_is_refused():
    for pixels, white in ((values(4095), 1023), (values(255, "u1"), 16)):
        with pytest.raises(InputError, match=rf"outside \[0, {white}\]"):
            from_arrays(pixels, LABELS, white=white)


@pytest.mark.parametrize("dark", [255, 4095])
def test_a_dark_split_takes_the_scale_of_its_set(tmp_path, dark):
    np.savez(tmp_path / "set.npz", x_train=values(65535), y_train=LABELS, x_test=values(dark), y_test=LABELS)
    files(tmp_path / "set" / "train", values(65535))
    files(tmp_path / "set" / "test", values(dark))
    for path in ("set.npz", "set"):
        np.testing.assert_allclose(read(as_image_set(tmp_path / path)), values(dark) / 65535, atol=1e-7)


def test_a_scale_passes_to_related_sets_only_where_they_fill_as_many_bits(tmp_path):
    np.savez(tmp_path / "set.npz", x_train=values(4095), y_train=LABELS, x_test=values(2000), y_test=LABELS)
    pinned = pin_splits(DataSettings(path=str(tmp_path / "set.npz"), white=4095), seed=0)
    for pixels, white in ((values(4000), 4095), (values(2000), 4095), (values(255, "u1"), 255)):
        images = as_image_set((pixels, LABELS), held_out=pinned.held_out)
        np.testing.assert_allclose(read(images), pixels / white, atol=1e-7)
    shift = ShiftSettings(path=str(npz(tmp_path, values(1023))))
    clean = from_arrays(values(4095), LABELS, white=4095)
    with pytest.raises(InputError, match=r"shifts\.NAME\.white"):
        load_shift(shift, clean, seed=0)
    shifted = load_shift(shift.model_copy(update={"white": 1023}), clean, seed=0)
    np.testing.assert_allclose(read(shifted), values(1023) / 1023, atol=1e-7)


def test_deep_colour_is_resized_as_eight_bits_are(tmp_path):
    shallow = values(255, "u1", 3) // 2 + 64
    sets = files(tmp_path / "8", shallow), files(tmp_path / "16", shallow.astype("u2") * 257)
    first, second = (
        load_test_set(DataSettings(path=str(path)), preprocessing=Preprocessing((3, 3, 3))) for path in sets
    )
    np.testing.assert_allclose(read(first), read(second), atol=1.01 / 255)
