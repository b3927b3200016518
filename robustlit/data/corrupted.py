"""The published corrupted sets as they unpack: MNIST-C, CIFAR-10-C, CIFAR-100-C, ImageNet-C and ImageNet-P."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robustlit.data.arrays import array_set
from robustlit.data.classes import CIFAR10, in_order, match_classes, numbered, positions_of
from robustlit.data.decoding import is_image, read_files
from robustlit.data.downloads import locate
from robustlit.data.geometry import AS_IT_IS, Preprocessing, Shape, with_channels
from robustlit.data.identity import own_size
from robustlit.data.imageset import ImageSet, short_hash
from robustlit.data.matching import check_published_size, match_to_model
from robustlit.data.npz import map_npy
from robustlit.data.scale import Scale
from robustlit.data.storage import Folder, Listing, is_stray, reading
from robustlit.errors import InputError, nearest
from robustlit.progress import progress_bar
from robustlit.settings.catalogue import DEFAULT_ROOT, sets_for

Family = Literal["imagenet_c", "cifar_c", "mnist_c"]
Sets = dict[tuple[str, int], ImageSet]
_SEVERITIES = (1, 2, 3, 4, 5)
_WRAPPERS = 3
MAX_FRAMES = 256


class PublishedCorruptions(NamedTuple):
    family: Family
    sets: Sets
    """By corruption and severity: all that the folder has, extras included. MNIST-C's one severity is 1."""


def load_corrupted_sets(
    source: str,
    clean: ImageSet,
    *,
    root: str = DEFAULT_ROOT,
    download: bool = False,
    preprocessing: Preprocessing = AS_IT_IS,
) -> PublishedCorruptions:
    """The sets under a folder or a known name, in the classes and the shape of ``clean``. No pixel is read yet."""
    found = _published_folders(source, "corruptions", _family_of, root=root, download=download)
    family, sets = _read_layout(source, found, clean)
    to = preprocessing._replace(shape=clean.shape)
    for key, images in sets.items():
        sets[key] = replace(match_to_model(images, classes=clean.classes, preprocessing=to), competing=clean.competing)
    return PublishedCorruptions(family, sets)


def _published_folders(
    source: str, role: str, wanted: Callable[[Path], object], *, root: str, download: bool
) -> dict[str, Path]:
    """The outermost folders that are ``wanted``, by name, below a few levels of archive or category folders."""
    if not (top := Path(source).expanduser()).is_dir():
        if source not in (known := sets_for(role)):
            raise InputError(f"{source} is neither a folder nor a published set; {nearest(source, known)}")
        top = locate(source, root, download=download)
    found: dict[str, Path] = {}
    waiting = [(top, _WRAPPERS)]
    while waiting:
        folder, depth = waiting.pop(0)
        if not wanted(folder):
            waiting[:0] = [(inner, depth - 1) for inner in _subfolders(folder)] if depth else []
        elif (first := found.setdefault(folder.absolute().name, folder)) != folder:
            raise InputError(f"{first} and {folder} are both {folder.name}; give the folder of one set")
    return found


def _subfolders(folder: Path) -> list[Path]:
    with reading(folder):
        return sorted(inner for inner in folder.iterdir() if not is_stray(inner.name) and inner.is_dir())


def _read_layout(source: str, found: dict[str, Path], clean: ImageSet) -> tuple[Family, Sets]:
    families = set(map(_family_of, found.values()))
    scale = Scale(precedent=clean.depth)
    if families == {"imagenet_c"}:
        return "imagenet_c", _imagenet_c(found, scale)
    if families == {"mnist_c"} and (sets := _mnist_c(found, scale)):
        return "mnist_c", sets
    if families == {"cifar_c"} and len(found) == 1 and (sets := _cifar_c(next(iter(found.values())), clean, scale)):
        return "cifar_c", sets
    if len(found) > 1:
        raise InputError(f"{source} holds more than one corrupted set; give the folder of one")
    layouts = "NAME/1..5/CLASS/*.JPEG, NAME.npy beside labels.npy, or NAME/test_images.npy"
    raise InputError(f"{source} holds no corrupted set; expected {layouts}")


def _family_of(folder: Path) -> Family | None:
    if (folder / "test_images.npy").is_file():
        return "mnist_c"
    if (folder / "labels.npy").is_file():
        return "cifar_c"
    return "imagenet_c" if any((folder / str(severity)).is_dir() for severity in _SEVERITIES) else None


def _mnist_c(folders: dict[str, Path], scale: Scale) -> Sets:
    return {
        (name, 1): array_set(
            map_npy(folder / "test_images.npy"),
            map_npy(folder / "test_labels.npy"),
            classes=numbered(10),
            name=str(folder),
            scale=scale,
        ).with_origin(name="mnist_c", path=str(folder), split="test")
        for name, folder in folders.items()
        if name != "identity"  # the clean set
    }


@dataclass(frozen=True, eq=False)
class _Block:
    """Rows from ``start`` on, numbered from 0, so that an image has the index of its clean original."""

    whole: ImageSet
    start: int

    def __call__(self, indices: Tensor) -> Tensor:
        return self.whole.read(indices + self.start)

    def digest(self, needed: Tensor | None = None) -> str:
        return f"{self.whole.digest(None if needed is None else needed + self.start)}+{self.start}"


def _cifar_c(folder: Path, clean: ImageSet, scale: Scale) -> Sets:
    labels = map_npy(folder / "labels.npy")
    blocks = labels.reshape(5, -1) if labels.size and labels.size % 5 == 0 else None
    if blocks is None or (blocks != blocks[0]).any():
        raise InputError(f"{folder / 'labels.npy'} is not five equal blocks of labels, one for each severity")
    name, classes = "cifar10_c", CIFAR10
    if labels.max() >= 10 or "100" in folder.name:
        # CIFAR-100 numbers its classes in alphabetical order.
        name, classes = "cifar100_c", in_order(clean.classes) if len(clean.classes) == 100 else numbered(100)
    sets, count = {}, blocks.shape[1]
    for file in sorted(folder.glob("*.npy")):
        if file.stem == "labels" or is_stray(file.name):
            continue
        whole = array_set(map_npy(file), labels, classes=classes, name=str(file), scale=scale)
        first = whole.subset(slice(count)).with_origin(name=name, path=str(file), split="test")
        for severity in _SEVERITIES:
            sets[file.stem, severity] = replace(first, read=_Block(whole, (severity - 1) * count))
    return sets


def _imagenet_c(folders: dict[str, Path], scale: Scale) -> Sets:
    places = {(name, level): folder / str(level) for name, folder in folders.items() for level in _SEVERITIES}
    places = {key: place for key, place in places.items() if place.is_dir()}
    sets = {}
    with progress_bar("listing corrupted sets", total=len(places), unit="set") as bar:
        for key, place in places.items():
            images = read_files(Folder(place), *_files_in_classes(place, is_image), scale, surveyed=8)
            if own_size(images) is None:
                raise InputError(f"{place} has images of mixed sizes, which no published corrupted set has")
            sets[key] = images.with_origin(name="imagenet_c", split="test", pixel_for_pixel=True)
            bar.update()
    return sets


def _files_in_classes(place: Path, wanted: Callable[[str], bool]) -> tuple[tuple[str, ...], Tensor, tuple[str, ...]]:
    """The files in a folder of classes, their labels, and the classes."""
    if not (files := tuple(name for name in Folder(place).names() if wanted(name) and "/" in name)):
        raise InputError(f"{place} is empty: it holds no class folders with images")
    return _labelled(files)


@lru_cache(maxsize=1)  # every set lists the same 50,000 names, which are kept once
def _labelled(files: tuple[str, ...]) -> tuple[tuple[str, ...], Tensor, tuple[str, ...]]:
    labels, classes = positions_of([file.partition("/")[0] for file in files], None, "")
    labels, order = labels.sort(stable=True)
    return tuple(files[row] for row in order.tolist()), labels, classes


@dataclass(frozen=True, eq=False)
class _VideoReader:
    folder: Folder
    names: tuple[str, ...]
    shape: Shape

    def __call__(self, indices: Tensor) -> Tensor:
        """The first frames."""
        return torch.stack([self.frames(index)[0] for index in indices.tolist()])

    def frames(self, index: int) -> Tensor:
        import cv2

        path = self.folder.path / self.names[index]
        frames: list[np.ndarray] = []
        video = cv2.VideoCapture(str(path))
        try:
            promised = int(video.get(cv2.CAP_PROP_FRAME_COUNT))
            while len(frames) <= MAX_FRAMES and (frame := video.read()[1]) is not None:
                check_published_size(str(path), frame.shape[:2], self.shape[1:])
                frames.append(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
        finally:
            video.release()
        if len(frames) > MAX_FRAMES:
            raise InputError(f"{path} is longer than the limit of {MAX_FRAMES} frames")
        if len(frames) < max(promised, 2):
            raise InputError(f"cannot read {path}: only {len(frames)} of its frames could be decoded")
        pixels = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2).contiguous()
        return with_channels(pixels / 255, self.shape[0])

    def digest(self, needed: Tensor | None = None) -> str:
        return short_hash(self.shape, Listing(self.folder, self.names).digest(needed))


@dataclass(frozen=True, eq=False)
class SequenceSet(ImageSet):
    """Its images are the first frames."""

    read: _VideoReader

    def frames(self, row: int) -> Tensor:
        """(F, C, H, W) float32 in [0, 1], decoded now."""
        return self.read.frames(int(self.indices[row]))


def load_perturbations(
    source: str, clean: ImageSet, *, root: str = DEFAULT_ROOT, download: bool = False
) -> dict[str, SequenceSet]:
    """Every ``NAME/CLASS/*.mp4`` below a folder or ``imagenet_p``, harder noise (``NAME_2``, ``NAME_3``) included."""
    if not (found := _published_folders(source, "perturbations", _holds_videos, root=root, download=download)):
        raise InputError(f"{source} holds no perturbation sequences; expected NAME/CLASS/*.mp4")
    sets = {}
    for name, place in found.items():
        files, labels, classes = _files_in_classes(place, lambda file: file.endswith(".mp4"))
        reader = _VideoReader(Folder(place), files, clean.shape)
        origin = {"name": "imagenet_p", "path": str(place), "split": "test"}
        videos = SequenceSet(reader, labels, torch.arange(len(files)), classes, clean.shape, origin)
        sets[name] = match_classes(videos, clean.classes)
        sets[name].frames(0)  # the wrong size is refused before any work
    return sets


def _holds_videos(folder: Path) -> bool:
    return any(next(inner.glob("[!.]*.mp4"), None) for inner in _subfolders(folder))
