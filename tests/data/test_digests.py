import shutil
import time

import numpy as np
import pytest
import torch
from torch import nn

import robustlit
from robustlit.data import arrays, as_image_set, from_arrays, storage
from robustlit.data.storage import Folder


@pytest.fixture
def folder(tmp_path, write):
    for level in range(12):
        write(tmp_path / "set" / "ab"[level // 6] / f"{level:02}.bmp", 10 + level)
    return tmp_path / "set"


def test_a_copy_or_a_zip_is_the_same_set_and_a_move_between_classes_is_not(folder, tmp_path):
    before = as_image_set(folder).digest()
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "set")
    assert as_image_set(copy).digest() == as_image_set(archive).digest() == before
    (folder / "a" / "05.bmp").rename(folder / "b" / "05.bmp")
    assert as_image_set(folder).digest() != before


def test_a_mapped_array_has_the_digest_of_its_pixels(tmp_path, noise):
    pixels = noise(20, 4, 4)
    np.save(tmp_path / "y_test.npy", np.zeros(20))
    for _ in range(2):
        np.save(tmp_path / "x_test.npy", pixels)
        time.sleep(0.03)  # or nothing is remembered
        assert as_image_set(tmp_path).digest() == from_arrays(pixels, np.zeros(20)).digest()
        pixels[-1, -1, -1] ^= 1


def test_a_file_is_hashed_once(folder, monkeypatch):
    time.sleep(0.03)
    first, second = as_image_set(folder), as_image_set(folder)
    before = first.digest()
    monkeypatch.delattr(Folder, "read")
    assert second.digest() == before


@pytest.mark.parametrize("mapped", [False, True])
def test_a_sample_of_a_large_set_is_covered_and_the_rest_is_not_read(folder, write, monkeypatch, mapped):
    monkeypatch.setattr(storage, "LARGE_FILES", 10)
    monkeypatch.setattr(arrays, "LARGE_BYTES", 10)
    monkeypatch.setattr(storage, "_SPREAD", 1)
    network, path = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), folder.parent / "arrays" if mapped else folder

    def details(edited=None, limit=3):
        levels = np.arange(10, 22, dtype=np.uint8) + (np.arange(12) == edited).astype(np.uint8) * 100
        for row, level in enumerate(levels.tolist()):
            write(folder / "ab"[row // 6] / f"{row:02}.bmp", level)
        if mapped:
            path.mkdir(exist_ok=True)
            np.save(path / "x.npy", np.tile(levels[:, None, None], (8, 8)))
            np.save(path / "y.npy", np.arange(12) // 6)
        return robustlit.evaluate(network, path, limit=limit).sets["clean"], as_image_set(path).digest()

    before, whole = details()
    sampled = as_image_set(path).sample(3, seed=0).indices
    assert details(limit=5)[0].digest == before.digest
    assert details(int(sampled[-1]))[0].fingerprint != before.fingerprint
    elsewhere, edited = details(next(row for row in range(1, 12) if not torch.isin(row, sampled)))
    assert (elsewhere.fingerprint, edited == whole) == (before.fingerprint, False)
