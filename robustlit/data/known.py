"""Opening the sets of the catalogue: those inside the package, those that torchvision reads, and plain files."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from robustlit.data.arrays import from_arrays
from robustlit.data.classes import numbered
from robustlit.data.datasets import class_names
from robustlit.data.downloads import locate
from robustlit.data.folders import LabelledFile, file_set
from robustlit.data.geometry import Preprocessing
from robustlit.data.imageset import ImageSet, Splits
from robustlit.data.matching import fit
from robustlit.data.paths import open_path
from robustlit.data.splits import split_off
from robustlit.data.storage import Folder
from robustlit.errors import InputError
from robustlit.seeding import derive_seed
from robustlit.settings.catalogue import CATALOGUE
from robustlit.torch_private import samples_of

_GTSRB_SHAPE = (3, 48, 48)  # as Lin et al. (2024) use it
_BADGES = tuple(f"{number:02}" for number in range(60))
_BADGES_A_CLASS = {"train": 200, "validation": 15, "test": 25}


def open_known(name: str, root: str, *, download: bool) -> Splits:
    splits = _splits_of(name, root, download=download)
    if CATALOGUE[name].role == "shift" and "all" in splits:
        splits = {"test": splits["all"]}
    complete = splits.keys() & {"test", "validation"}  # of any other copy, training holds a part out

    def opened(split: str) -> ImageSet:
        images = splits[split]().with_origin(name=name, split=split)
        return replace(images, published=True, naming="listed") if complete else images

    return {split: partial(opened, split) for split in splits}


def _splits_of(name: str, root: str, *, download: bool) -> Splits:
    def each(open_split: Callable[[str], ImageSet], *splits: str) -> Splits:
        return {split: partial(open_split, split) for split in splits}

    def fetch_with_torchvision(draft: Path) -> None:
        for split in ("train", "test"):
            _torchvision_set(name, draft, split, download=True)

    if name == "digits":
        return each(_digits, "train", "test")
    if name == "badges":
        return each(_badges, *_BADGES_A_CLASS)
    if name == "imagenet":
        return _imagenet(Path(root).expanduser() / name)
    if CATALOGUE[name].torchvision:
        folder = locate(name, root, download=download, fill=fetch_with_torchvision)
        return each(partial(_through_torchvision, name, folder), "train", "test")
    return open_path(locate(name, root, download=download))


def _imagenet(folder: Path) -> Splits:
    """Each split is listed only when it is needed, since one of them has over a million files."""
    if not (folder / "val").is_dir():
        raise InputError(f"ImageNet cannot be downloaded: put its validation images in {folder / 'val'}/WNID/")
    places = {"train": folder / "train", "test": folder / "val"}
    return {split: partial(_all_of, place) for split, place in places.items() if place.is_dir()}


def _all_of(folder: Path) -> ImageSet:
    return next(iter(open_path(folder).values()))()


def _through_torchvision(name: str, folder: Path, split: str) -> ImageSet:
    try:
        dataset = _torchvision_set(name, folder.parent, split, download=False)
    except (RuntimeError, OSError, ValueError, AssertionError) as error:
        raise InputError(f"{folder} is incomplete or damaged; remove it, and set download=true") from error
    if name == "gtsrb":
        files = [
            LabelledFile(Path(file).relative_to(folder).as_posix(), str(label)) for file, label in samples_of(dataset)
        ]
        return fit(file_set(Folder(folder), {split: files}, numbered(43), split), Preprocessing(_GTSRB_SHAPE))
    return from_arrays(dataset.data, dataset.targets, classes=class_names(dataset), name=name).with_origin(
        path=str(folder)
    )


def _torchvision_set(name: str, root: Path, split: str, *, download: bool) -> Any:
    from torchvision import datasets

    which = {"split": split} if name == "gtsrb" else {"train": split == "train"}
    return getattr(datasets, str(CATALOGUE[name].torchvision))(str(root), download=download, **which)


def _digits(split: str) -> ImageSet:
    return open_path(Path(__file__).parent / "assets" / "digits.npz")[split]().with_origin(path=None)


def _badges(split: str) -> ImageSet:
    """Two digits side by side. No handwritten digit appears in more than one split."""
    if split == "test":
        source = _digits("test")
    else:
        parts = split_off(_digits("train"), 0.15, seed=0)
        source = parts.rest if split == "train" else parts.held
    # MNIST's outer two pixels are all but blank, and at 16 pixels a digit is as legible for a third of the work.
    small = F.interpolate(source.read(source.indices)[..., 2:26, 2:26], 16, mode="bilinear", antialias=True)
    small = small.mul(255).round().byte()
    labels = torch.arange(len(_BADGES)).repeat(_BADGES_A_CLASS[split])
    wanted = torch.stack([labels // 10, labels % 10])
    rows = torch.empty_like(wanted)
    for digit in range(10):
        pool, places = (source.labels == digit).nonzero()[:, 0].tolist(), wanted == digit
        # Dealt like a deck that is reshuffled when it runs out, by hashes, which no library version changes.
        deals = range(-(-int(places.sum()) // len(pool)))
        dealt = [row for deal in deals for row in sorted(pool, key=partial(derive_seed, "badges", deal))]
        rows[places] = torch.tensor(dealt[: int(places.sum())])
    images = from_arrays(torch.cat([small[rows[0]], small[rows[1]]], dim=3), labels, classes=_BADGES, name="badges")
    reuse = f"{len(labels):,} badges share {len(source):,} handwritten digits, so intervals are somewhat too narrow"
    return images.noting(reuse)
