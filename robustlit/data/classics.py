"""MNIST, Fashion-MNIST, CIFAR and GTSRB, through torchvision and in its folders, so that existing copies serve."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from robustlit.data.arrays import from_arrays
from robustlit.data.classes import numbered
from robustlit.data.downloads import ensure_folder
from robustlit.data.folders import Entry, file_set
from robustlit.data.geometry import Preprocessing
from robustlit.data.imageset import ImageSet, Splits
from robustlit.data.matching import fit
from robustlit.data.names import CIFAR10, FASHION_MNIST
from robustlit.data.stores import Folder
from robustlit.errors import InputError
from robustlit.torch_private import samples_of

_GTSRB_SHAPE = (3, 48, 48)  # as Lin et al. (2024) use it


class Classic(NamedTuple):
    loader: str
    folder: str
    classes: tuple[str, ...] | None
    """``None`` where the files name them."""


CLASSICS = {
    "mnist": Classic("MNIST", "MNIST", numbered(10)),
    "fashion_mnist": Classic("FashionMNIST", "FashionMNIST", FASHION_MNIST),
    "cifar10": Classic("CIFAR10", "cifar-10-batches-py", CIFAR10),
    "cifar100": Classic("CIFAR100", "cifar-100-python", None),
    "gtsrb": Classic("GTSRB", "gtsrb", numbered(43)),
}


def open_classic(name: str, root: str, *, download: bool) -> Splits:
    def fill(draft: Path) -> None:
        for split in ("train", "test"):
            _torchvision_set(name, draft, split, download=True)

    folder = ensure_folder(name, Path(root).expanduser() / CLASSICS[name].folder, fill, download=download)
    return {split: partial(_open_split, name, folder, split) for split in ("train", "test")}


def _open_split(name: str, folder: Path, split: str) -> ImageSet:
    try:
        dataset = _torchvision_set(name, folder.parent, split, download=False)
    except (RuntimeError, OSError, ValueError, AssertionError) as error:
        raise InputError(f"{folder} is incomplete or damaged; remove it, and set download=true") from error
    classes = CLASSICS[name].classes or tuple(dataset.classes)
    if name == "gtsrb":
        entries = [Entry(Path(file).relative_to(folder).as_posix(), str(label)) for file, label in samples_of(dataset)]
        images = fit(file_set(Folder(folder), {split: entries}, classes, split), Preprocessing(_GTSRB_SHAPE))
    else:
        images = from_arrays(dataset.data, dataset.targets, classes=classes, name=name)
    return images.with_origin(name=name, path=str(folder), split=split)


def _torchvision_set(name: str, root: Path, split: str, *, download: bool) -> Any:
    from torchvision import datasets

    which = {"split": split} if name == "gtsrb" else {"train": split == "train"}
    return getattr(datasets, CLASSICS[name].loader)(str(root), download=download, **which)
