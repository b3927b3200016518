import os
import pickle
import shutil
import struct
import unicodedata
import zipfile
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from robustlit.data import Preprocessing, as_image_set, load_test_set, load_training_sets, match_to_model
from robustlit.errors import InputError
from robustlit.settings.data import DataSettings


def test_every_kind_of_image_gives_the_same_pixels(tmp_path, write, contents):
    kinds = {"a.png": "L", "b.PNG": "RGBA", "c.gif": "P", "d.JPG": "RGB", "e.tif": "CMYK", "f.png": "LA", "g.bmp": "P"}
    for side, (name, mode) in enumerate(kinds.items(), start=8):
        write(tmp_path / "x" / name, 100, mode=mode, size=(side, 2 * side))
    for name in ("h.png", "i.pgm", "j.tiff"):
        Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)).save(tmp_path / "x" / name)
    write(tmp_path / "x" / "really a png.jpeg", 100, format="PNG")
    images = as_image_set(tmp_path)
    assert images.shape[0] == 3
    assert contents(images) == [("x", 100)] * 11
    assert "mixed sizes" in images.origin["notes"][0]


def test_sixteen_bit_images_keep_their_depth(tmp_path):
    (tmp_path / "x").mkdir()
    values = np.arange(16, dtype=np.uint16).reshape(4, 4) * 4001
    Image.fromarray(values).save(tmp_path / "x" / "a.png")
    np.testing.assert_allclose(as_image_set(tmp_path).batch(slice(1)).images[0, 0], values / 65535, atol=1e-7)


def test_transparency_lies_on_white(tmp_path, contents):
    (tmp_path / "x").mkdir()
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / "x" / "a.png")
    assert contents(as_image_set(tmp_path)) == [("x", 255)]


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
def test_exif_rotation_is_undone(tmp_path, noise, suffix):
    (tmp_path / "x").mkdir()
    upright, exif = noise(6, 4, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "x" / f"a.{suffix}", exif=exif, lossless=True)
    assert torch.equal(as_image_set(tmp_path).batch(slice(1)).images[0], torch.tensor(upright).permute(2, 0, 1) / 255)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_messy_folder_or_its_zip(tmp_path, write, contents, zipped):
    root = tmp_path / "set" / "wrapper"
    for split, name, level in [("Train", "2", 1), ("Train", "10", 2), ("Train", "1", 3), ("Test", "10", 4)]:
        write(root / split / name / "shot" / "é.png", level)
    write(root / "Test" / ".ipynb_checkpoints" / "a.png")
    write(root / "preview.png")
    for stray in ("Test/10/._a.png", "Test/10/Thumbs.db", "Test/.DS_Store", "../__MACOSX/a/b.png", "Test/notes/a.txt"):
        (root / stray).parent.mkdir(parents=True, exist_ok=True)
        (root / stray).write_text("not an image")
    images = as_image_set(shutil.make_archive(tmp_path / "set", "zip", root.parent) if zipped else root.parent)
    assert (images.classes, contents(images)) == (("1", "2", "10"), [("10", 4)])
    assert images.origin["notes"] == ["ignored 1 image files outside the class folders", "ignored 1 other files (.txt)"]
    assert contents(pickle.loads(pickle.dumps(images))) == [("10", 4)]


def test_a_split_may_be_wrapped_in_its_own_name(tmp_path, write):
    for name in ("seg_train/seg_train/a", "seg_train/seg_train/b", "seg_test/seg_test/b"):
        write(tmp_path / name / "1.png")
    assert as_image_set(tmp_path).labels.tolist() == [1]


def test_class_names(tmp_path, write):
    for name in (unicodedata.normalize("NFD", "café"), "train", "猫", "Zebra"):
        write(tmp_path / name / "a.png")
    (tmp_path / "empty").mkdir()
    assert as_image_set(tmp_path).classes == ("Zebra", "café", "empty", "train", "猫")


def test_a_validation_folder_is_the_test_set_only_where_there_is_no_other(tmp_path, write, contents):
    for split, level in (("train", 1), ("val", 2)):
        for name in ("a/1.png", "a/2.png", "b/1.png", "b/2.png"):
            write(tmp_path / split / name, level)
    data = DataSettings(path=str(tmp_path))

    def levels():
        return [contents(images)[0][1] for images in (*load_training_sets(data, seed=0), load_test_set(data))]

    assert levels() == [1, 1, 2]
    write(tmp_path / "test" / "a" / "1.png", 3)
    assert levels() == [1, 2, 3]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "empty"),
        (["a.png"], "no class folders"),
        (["train/a.png", "test/b.png"], "no class folders"),
        (["images/a.png", "answers.csv"], "answers.csv holds the labels"),
        (["train/cat/a.png", "val/images/a.png"], "shares no class"),
        (["train/cat/a.png", "train/dog/a.png", "test/Cat/a.png"], "'cat' is spelled 'Cat'"),
        (["val/a/a.png", "valid/a/a.png"], "two folders for one split"),
        (["cat/a.png", "cat/b.HEIC"], r"b\.HEIC: convert"),
        (["a/" * 20 + "a.png"], "nested deeper"),
    ],
)
def test_folders_that_would_be_misread_are_refused(tmp_path, write, files, cause):
    for name in files:
        write(tmp_path / name, format="PNG")
    with pytest.raises(InputError, match=cause):
        as_image_set(tmp_path)


def _claiming_size(png, side):
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda png: b"", "not an image"),
        (lambda png: b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (lambda png: png[: len(png) // 2], "truncated"),
        (lambda png: _claiming_size(png, 10_000), "80 megapixels"),
        (lambda png: _claiming_size(png, 60_000), "80 megapixels"),
    ],
)
def test_an_unreadable_image_is_named(tmp_path, noise, damage, cause):
    path = tmp_path / "x" / "broken.png"
    path.parent.mkdir()
    Image.fromarray(noise(16, 16)).save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=rf"broken\.png.*{cause}"):
        as_image_set(tmp_path).batch(slice(None))


def test_the_digest_changes_with_content_even_if_size_and_time_are_put_back(tmp_path, write):
    path = write(tmp_path / "x" / "a.bmp", 1)
    images, status = as_image_set(tmp_path), path.stat()
    before = images.digest()
    assert as_image_set(tmp_path).digest() == before
    assert match_to_model(images, preprocessing=Preprocessing((1, 4, 4))).digest() != before
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        os.utime(write(path, 2), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert as_image_set(tmp_path).digest() != before


@pytest.mark.parametrize(("resize", "mode"), [(None, "bilinear"), (235, "bicubic")])
def test_imagenet_images_follow_torchvisions_preprocessing(real_data, monkeypatch, resize, mode):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    path = real_data / "imagenet-sample.zip"
    images = load_test_set(DataSettings(path=str(path)), preprocessing=Preprocessing((3, 224, 224), resize, mode))
    reference = v2.Compose([v2.Resize(resize or 256, v2.InterpolationMode(mode)), v2.CenterCrop(224), v2.PILToTensor()])
    with zipfile.ZipFile(path) as archive:
        wanted = [reference(Image.open(archive.open(name)).convert("RGB")) for name in sorted(archive.namelist())[:30]]
    with torch.inference_mode():
        difference = (images.batch(slice(30)).images * 255 - torch.stack(wanted)).abs()
    assert images.competing is None
    assert difference.max() < 0.01
