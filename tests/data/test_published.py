"""The readers of published sets, on small files that are laid out as the real ones are."""

import gc
import tracemalloc

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from robustlit.data import (
    Preprocessing,
    as_image_set,
    from_arrays,
    load_corrupted_sets,
    load_perturbations,
    load_shift,
    load_test_set,
    load_training_sets,
    numbered,
    pin_splits,
)
from robustlit.data.classes import CIFAR10
from robustlit.errors import InputError
from robustlit.settings.catalogue import wnids
from robustlit.settings.data import DataSettings, ShiftSettings


def clean_set(classes, shape):
    return from_arrays(torch.zeros(1, *shape), [0], classes=classes)


@pytest.mark.parametrize("classes", [CIFAR10, CIFAR10[::-1], numbered(10)])
def test_cifar_c_is_five_blocks_and_a_limit_applies_within_each(tmp_path, classes):
    folder = tmp_path / "CIFAR-10-C"
    folder.mkdir()
    np.save(folder / "labels.npy", np.tile(np.arange(10, dtype=np.uint8), 5))
    np.save(folder / "fog.npy", np.arange(50, dtype=np.uint8).reshape(50, 1, 1, 1) * np.ones((32, 32, 3), np.uint8))
    for source in (str(tmp_path), str(folder), "cifar10_c"):
        family, sets = load_corrupted_sets(source, clean_set(classes, (3, 32, 32)), root=str(tmp_path))
        assert (family, list(sets)) == ("cifar_c", [("fog", severity) for severity in range(1, 6)])
    for (_, severity), images in sets.items():
        batch = images.sample(4, seed=0).batch(slice(None))
        assert batch.images[:, 0, 0, 0].mul(255).round().tolist() == (batch.indices + 10 * (severity - 1)).tolist()
        assert torch.equal(batch.labels, 9 - batch.indices if classes[0] == "truck" else batch.indices)
    assert len({images.digest() for images in sets.values()}) == 5
    for path in (folder, folder / "fog.npy"):
        with pytest.raises(InputError, match=r"five severities.*corruptions\.source"):
            as_image_set(path)
    np.save(folder / "labels.npy", np.arange(50) // 5)
    with pytest.raises(InputError, match="not five equal blocks"):
        load_corrupted_sets(str(folder), clean_set(classes, (3, 32, 32)))


def test_cifar_100_c_is_mapped_and_in_alphabetical_order(tmp_path, noise):
    np.save(tmp_path / "labels.npy", np.tile(np.arange(1000) % 100, 5))
    np.save(tmp_path / "snow.npy", noise(5000, 32, 32, 3))
    clean = clean_set([f"class {number:02}" for number in reversed(range(100))], (3, 32, 32))
    gc.collect()
    tracemalloc.start()
    images = load_corrupted_sets(str(tmp_path), clean).sets["snow", 5]
    assert sum(len(batch.images) for batch in images.batches(20)) == 1000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "snow.npy").stat().st_size / 10
    assert images.labels[:2].tolist() == [99, 98]


def test_mnist_c_leaves_out_identity(tmp_path, noise):
    pixels = noise(3, 28, 28, 1)
    for name in ("identity", "zigzag"):
        (tmp_path / "mnist_c" / name).mkdir(parents=True)
        np.save(tmp_path / "mnist_c" / name / "test_images.npy", pixels)
        np.save(tmp_path / "mnist_c" / name / "test_labels.npy", [7, 2, 1])
    family, sets = load_corrupted_sets(str(tmp_path), as_image_set("digits"))
    assert (family, list(sets)) == ("mnist_c", [("zigzag", 1)])
    for images in (sets["zigzag", 1], as_image_set(tmp_path / "mnist_c" / "zigzag")):
        assert images.labels.tolist() == [7, 2, 1]
        assert torch.equal(images.batch(slice(None)).images, torch.tensor(pixels).permute(0, 3, 1, 2) / 255)


@pytest.mark.parametrize("category", ["", "weather"])
def test_imagenet_c_reaches_the_model_pixel_for_pixel(tmp_path, noise, category):
    for severity in (1, 3):
        file = tmp_path / category / "fog" / str(severity) / "n01498041" / "ILSVRC2012_val_00000001.JPEG"
        file.parent.mkdir(parents=True)
        Image.fromarray(noise(224, 224, 3)).save(file, quality=85)
    clean, to = clean_set(wnids(), (3, 224, 224)), Preprocessing((3, 224, 224), 256)
    family, sets = load_corrupted_sets(str(tmp_path), clean, preprocessing=to)
    assert (family, list(sets)) == ("imagenet_c", [("fog", 1), ("fog", 3)])
    assert sets["fog", 1].read.names is sets["fog", 3].read.names
    shift = ShiftSettings(path=str(file.parents[1]))
    for images in (sets["fog", 3], load_shift(shift, clean, preprocessing=to, seed=0)):
        batch = images.batch(slice(None))
        assert (batch.labels.tolist(), images.competing) == ([6], None)
        assert torch.equal(batch.images[0], torch.tensor(np.asarray(Image.open(file))).permute(2, 0, 1) / 255)
    larger = clean_set(wnids(), (3, 288, 288))
    for load in (lambda: load_corrupted_sets(str(tmp_path), larger), lambda: load_shift(shift, larger, seed=0)):
        with pytest.raises(InputError, match="224x224 images but the model takes 288x288"):
            load()
    with pytest.raises(InputError, match=r"corruptions\.source"):
        as_image_set(tmp_path)


def test_imagenet_p_gives_rgb_frames_in_order(tmp_path):
    file = tmp_path / "digital" / "tilt" / "n01443537" / "a.mp4"
    file.parent.mkdir(parents=True)
    video = cv2.VideoWriter(str(file), cv2.VideoWriter_fourcc(*"mp4v"), 10, (32, 32))
    for frame in range(31):
        video.write(np.full((32, 32, 3), (0, 100, 8 * frame), np.uint8))
    video.release()
    clean = clean_set(numbered(1000), (3, 32, 32))
    ((name, sequences),) = load_perturbations(str(tmp_path), clean).items()
    assert (name, len(sequences), sequences.labels.tolist()) == ("tilt", 1, [1])
    wanted = torch.tensor([[8.0 * frame, 100, 0] for frame in range(31)])
    torch.testing.assert_close(sequences.frames(0).mean((2, 3)) * 255, wanted, atol=7, rtol=0)
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(InputError, match=r"cannot read .*a\.mp4"):
        sequences.frames(0)


@pytest.mark.parametrize(
    ("folder", "mask", "count", "first"),
    [("imagenet-a", "imagenet_a", 2, (6, 11)), ("imagenet-r", "imagenet_r", 1, (1, 2)), ("x", "imagenet_r", 9, (1, 2))],
)
def test_a_partial_copy_gets_the_whole_official_mask(tmp_path, write, folder, mask, count, first):
    for wnid in wnids(mask)[:count]:
        write(tmp_path / folder / wnid / "art_0.jpg")
    sources = [{"path": str(tmp_path / folder)}] + [{"name": mask, "root": str(tmp_path)}] * (folder != "x")
    for source in sources:
        for classes in (None, wnids(), numbered(1000)):
            images = load_test_set(DataSettings(**source), classes=classes)
            assert (len(images.classes), len(images.competing), images.competing[:2]) == (1000, 200, first)
            assert images.labels.tolist() == list(images.competing[:count])
    assert load_test_set(DataSettings(**sources[0]), classes=numbered(200)).labels.tolist() == list(range(count))
    assert load_test_set(DataSettings(**sources[0], mask="none")).competing is None


def test_a_mask_is_never_guessed(tmp_path, write):
    for wnid in sorted(set(wnids("imagenet_a")) & set(wnids("imagenet_r")))[:6]:
        write(tmp_path / "both" / wnid / "a.jpg")
        write(tmp_path / "sketch" / wnid / "sketch_0.JPEG", format="PNG")
        write(tmp_path / "imagenet" / "val" / wnid / "ILSVRC2012_val_00000001.JPEG")
    for name in ("imagenet", "imagenet_sketch"):
        images = load_test_set(DataSettings(name=name, root=str(tmp_path)), classes=wnids())
        assert (len(images), images.competing, images.origin["name"]) == (6, None, name)
    with pytest.raises(InputError, match="ImageNet-A or -R"):
        as_image_set(tmp_path / "both")
    assert load_test_set(DataSettings(path=str(tmp_path / "both"), mask="imagenet_a")).competing[0] == 6


def test_the_class_lists_agree_with_timms():
    timm_data = pytest.importorskip("timm.data")
    assert list(wnids()) == timm_data.ImageNetInfo("imagenet-1k").label_names()
    assert [len(wnids(name)) for name in ("imagenet_a", "imagenet_r")] == [200, 200]


def test_cinic_loses_its_cifar_images_by_name_and_by_path(tmp_path, write, contents):
    for split in ("train", "valid", "test"):
        for name in ("cat", "dog"):
            for level, file in enumerate(("n02121808_7", "cifar10-train-10008", "cifar-10-test-3")):
                write(tmp_path / "CINIC-10" / split / name / f"{file}.png", level)
    named = DataSettings(name="cinic10", root=str(tmp_path))
    sets = [load_test_set(named), *load_training_sets(named, seed=0)]
    moved = (tmp_path / "CINIC-10" / "test").rename(tmp_path / "elsewhere")
    assert contents(as_image_set(moved)) == [("cat", 0), ("dog", 0)]
    moved.rename(tmp_path / "CINIC-10" / "test")
    for images in sets:
        assert contents(images) == [("cat", 0), ("dog", 0)]
        assert "dropped 4 images" in images.origin["notes"][0]


def test_cifar_10_1_prefers_v6(tmp_path, noise):
    folder = tmp_path / "CIFAR-10.1"
    folder.mkdir()
    for version, count in (("v4", 3), ("v6", 2)):
        np.save(folder / f"cifar10.1_{version}_data.npy", noise(count, 32, 32, 3))
        np.save(folder / f"cifar10.1_{version}_labels.npy", np.arange(count, dtype=np.int32))
    images = load_test_set(DataSettings(name="cifar10_1", root=str(tmp_path)))
    assert (len(images), images.classes) == (2, CIFAR10)
    assert len(as_image_set(folder / "cifar10.1_v4_data.npy")) == 3


def test_gtsrb_keeps_each_track_on_one_side(tmp_path, write):
    folder = tmp_path / "gtsrb"
    for label in (0, 1):
        for shot in range(90):
            name = f"GTSRB/Training/{label:05}/{shot // 30:05}_{shot % 30:05}.ppm"
            write(folder / name, label * 3 + shot // 30, mode="RGB", size=(30 + shot % 7, 31))
    write(folder / "GTSRB/Final_Test/Images/00000.ppm", mode="RGB")
    (folder / "GT-final_test.csv").write_text("Filename;Width;ClassId\n00000.ppm;8;42\n")
    data = DataSettings(name="gtsrb", root=str(tmp_path))
    train, validation = (set(s.batch(slice(None)).images.unique().tolist()) for s in load_training_sets(data, seed=0))
    assert (len(train), len(validation), train & validation) == (4, 2, set())
    by_path = load_test_set(pin_splits(DataSettings(path=str(folder / "GTSRB" / "Training")), seed=0))
    assert (len(by_path), len(by_path.batch(slice(None)).images.unique())) == (60, 2)
    test = load_test_set(data)
    assert (test.labels.tolist(), test.shape, test.classes) == ([42], (3, 48, 48), numbered(43))
