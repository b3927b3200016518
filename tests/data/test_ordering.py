import numpy as np
import pytest
import torch
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, Grayscale, ToTensor

import robustlit
from robustlit.errors import InputError

TWELVE = [str(number) for number in range(12)]


class Nearest(nn.Module):
    """Output k answers to the grey level 20 k + 10."""

    def __init__(self, outputs):
        super().__init__()
        self.register_buffer("levels", (20 * torch.arange(outputs) + 10) / 255)

    def forward(self, images):
        return -(images.flatten(1).mean(1, keepdim=True) - self.levels).abs()


@pytest.fixture
def folders(tmp_path, write):
    def make(outputs, present=None):
        for place, name in enumerate(outputs):
            if name in (present or outputs):
                write(tmp_path / "set" / name / "a.png", 20 * place + 10)
        return tmp_path / "set"

    return make


def accuracy(data, outputs, key="clean", **options):
    return robustlit.evaluate(Nearest(outputs), data, **options).metrics[f"{key}/accuracy"].value


@pytest.mark.parametrize(
    ("outputs", "order"),
    [
        (sorted(TWELVE), "text"),
        (TWELVE, "number"),
        (sorted(map(str, range(1, 11))), "text"),
        (["s2", "s10", "s11"], "number"),
        (["Zebra", "ant"], "text"),
        (["ant", "Zebra"], "caseless"),
    ],
)
def test_an_open_order_stops_and_its_key_or_the_classes_settle_it(folders, outputs, order):
    path = folders(outputs)
    with pytest.raises(InputError, match=r"data\.order"):
        accuracy(path, len(outputs))
    assert accuracy(path, len(outputs), order=order) == accuracy(path, len(outputs), classes=outputs) == 1


@pytest.mark.parametrize("outputs", [TWELVE[:10], [name.zfill(2) for name in TWELVE], ["Ant", "Zebra"]])
def test_a_plain_order_needs_no_key(folders, outputs):
    assert accuracy(folders(outputs), len(outputs)) == 1


def test_tables_and_some_of_the_folders_are_as_open_but_a_list_of_classes_is_not(folders):
    path = folders(sorted(TWELVE), present=["0", "2", "11"])
    (path / "t.csv").write_text("file,label\n0/a.png,0\n2/a.png,2\n11/a.png,11\n")
    for data in (path, path / "t.csv"):
        with pytest.raises(InputError, match=r"data\.order"):
            accuracy(data, 12)
        assert accuracy(data, 12, order="text") == 1
    assert accuracy(ImageFolder(folders(sorted(TWELVE)), Compose([Grayscale(), ToTensor()])), 12) == 1


def test_numbers_in_a_table_of_loose_files_are_labels(folders):
    path = folders(TWELVE)
    for name in TWELVE:
        (path / name / "a.png").rename(path / f"{name}.png")
    (path / "t.csv").write_text("file,label\n" + "".join(f"{name}.png,{name}\n" for name in TWELVE))
    assert accuracy(path / "t.csv", 12) == 1


def test_a_shift_in_folders_is_open_beside_labels_that_are_mere_positions(folders):
    path = folders(sorted(TWELVE))
    arrays = np.tile((20 * np.arange(12, dtype=np.uint8) + 10)[:, None, None], (8, 8)), np.arange(12)
    assert accuracy(arrays, 12) == 1
    for shift in (path, {"path": str(path)}):
        with pytest.raises(InputError, match=r"shifts\.NAME\.order"):
            accuracy(arrays, 12, shifts={"s": shift})
        assert accuracy(arrays, 12, "s", shifts={"s": shift}, order="text") == 1
    assert accuracy(arrays, 12, "s", shifts={"s": {"path": str(path), "order": "text"}}) == 1
