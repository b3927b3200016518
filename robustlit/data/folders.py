"""Sets kept as image files: folders of classes, with or without splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import PurePosixPath
from typing import NamedTuple

from robustlit.data.classes import are_wnids, composed, find_names, in_order, positions_of
from robustlit.data.decoding import is_image, read_files
from robustlit.data.geometry import Preprocessing
from robustlit.data.imageset import ImageSet, Splits
from robustlit.data.matching import fit
from robustlit.data.scale import UNSTATED, Scale
from robustlit.data.splits import split_named
from robustlit.data.storage import Store
from robustlit.errors import InputError

_UNDECODABLE = (".heic", ".heif", ".jxl", ".jp2", ".dcm", ".svg", ".dng", ".cr2", ".nef", ".arw")
_FROM_CIFAR = re.compile(r"(^|/)cifar-?10-(train|test)-\d+\.\w+$")
_FROM_IMAGENET = re.compile(r"(^|/)n\d{8}_\d+\.\w+$")
_GTSRB_SHOT, _GTSRB_TRACK = re.compile(r"(^|/)(\d{5}_){1,2}00000\.(ppm|png)$"), 30
_SEVERITY_FOLDER = re.compile(r"(^|/)[1-5]/n\d{8}/")


class LabelledFile(NamedTuple):
    file: str
    """Relative to the store."""
    label: str


def open_folders(store: Store, names: list[str], scale: Scale) -> Splits:
    """``[split/]class/**/image``, below any number of folders that only wrap it."""
    images = [name for name in names if is_image(name)]
    if odd := next((name for name in names if name.lower().endswith(_UNDECODABLE)), None):
        raise InputError(f"cannot read {store.path / odd}: convert it to PNG or JPEG, or move it out of the set")
    if not images:
        raise InputError(f"{store.path} is empty: it holds no images")
    if _SEVERITY_FOLDER.search(images[0]):
        raise InputError(f"{store.path} holds one test set for each severity: give it as corruptions.source")
    prefixes = _find_splits(store, images)
    entries = {split: _entries(images, prefix) for split, prefix in prefixes.items()}
    _check_classes(store, entries, names)
    classes = {entry.label for listed in entries.values() for entry in listed}
    # An empty folder still takes its place among the classes, as it does in the model's outputs.
    folders, other_files = [name for name in names if name.endswith("/")], list(filter(_is_other_file, names))
    for prefix in prefixes.values():
        classes |= {e.label for e in _entries(folders, prefix)} - {e.label for e in _entries(other_files, prefix)}
    notes = []
    if unplaced := len(images) - sum(map(len, entries.values())):
        notes.append(f"ignored {unplaced:,} image files outside the class folders")
    if others := Counter(PurePosixPath(name).suffix or "no suffix" for name in other_files):
        notes.append(f"ignored {others.total():,} other files ({', '.join(sorted(others)[:5])})")
    ordered = in_order(map(composed, classes))
    return {split: partial(file_set, store, entries, ordered, split, notes, scale) for split in entries}


def file_set(
    store: Store,
    splits: Mapping[str, Sequence[LabelledFile]],
    classes: tuple[str, ...],
    split: str,
    notes: Sequence[str] = (),
    scale: Scale = UNSTATED,
) -> ImageSet:
    """A set over one split's files, ordered by class and then by name."""
    entries = splits[split]
    if _is_cinic(store, entries):
        kept = [entry for entry in entries if not _FROM_CIFAR.search(entry.file)]
        notes = [*notes, f"dropped {len(entries) - len(kept):,} images that CINIC-10 took from CIFAR-10"]
        if not (entries := kept):
            raise InputError(f"{store.path} is empty once the images that CINIC-10 took from CIFAR-10 are dropped")
    entries = sorted(entries)
    labels, order = positions_of([entry.label for entry in entries], classes, str(store.path))[0].sort(stable=True)
    names = tuple(entries[row].file for row in order.tolist())
    labelling = sha256(ascii((classes, labels.tolist())).encode()).hexdigest()
    others = [[entry.file for entry in listed] for other, listed in splits.items() if other != split and listed]
    images = read_files(store, names, labels, classes, scale, other_splits=others, labelling=labelling)
    images = replace(images, naming="sorted").with_origin(name=store.path.stem, split=split).noting(*notes)
    if are_wnids(classes) and re.fullmatch("[1-5]", store.path.name):  # one severity of ImageNet-C
        images = images.with_origin(pixel_for_pixel=True)
    if _GTSRB_SHOT.search(names[0]):
        images = images.with_origin(block=_GTSRB_TRACK)
    return fit(images, Preprocessing(images.shape))


def _check_classes(store: Store, entries: dict[str, list[LabelledFile]], names: list[str]) -> None:
    """Refuse folders that would pass for classes and are not."""
    classes = {split: {composed(entry.label) for entry in listed} for split, listed in entries.items()}
    table = next((name for name in names if name.lower().endswith((".csv", ".tsv"))), None)
    if table and len(set().union(*classes.values())) == 1:
        raise InputError(f"{store.path} has no class folders; if {table} holds the labels, give that file as the path")
    trained = sorted(classes.get("train", ()))
    for split, own in classes.items():
        new = sorted(own.difference(trained)) if trained else []
        for name, at in zip(new, find_names(new, trained), strict=True):
            if at >= 0 and trained[at] not in own:
                raise InputError(f"{store.path}: the class {trained[at]!r} is spelled {name!r} in the {split} split")
        if len(new) == len(own):
            raise InputError(f"{store.path}: the {split} split ({new[0]!r}, ...) shares no class with the train split")


def _find_splits(store: Store, images: list[str]) -> dict[str, str]:
    """The folder that holds each split's class folders."""
    prefix = _unwrapped(images, "", lambda folder: not split_named(folder))
    holds_classes: dict[str, bool] = defaultdict(bool)
    for file, folder in _entries(images, prefix):
        holds_classes[folder] |= file.count("/") > prefix.count("/") + 1
    # CIFAR-100 has a class called "train": a split is told from it by the folders inside.
    found = [(split, folder) for folder, nested in holds_classes.items() if nested and (split := split_named(folder))]
    if not found and all(map(split_named, holds_classes)):
        raise InputError(f"{store.path} has no class folders: sort the images into them, or give a CSV of labels")
    if not found:
        return {"all": prefix}
    if len(dict(found)) < len(found):
        raise InputError(f"{store.path} has two folders for one split, among {', '.join(sorted(holds_classes))}")
    if len(found) == 1 and sum(holds_classes.values()) > 2:  # classes with subfolders, one of them called "train"
        return {"all": prefix}
    return {split: _unwrapped(images, f"{prefix}{folder}/", _is_wrapper_in_split) for split, folder in found}


def _unwrapped(images: list[str], prefix: str, may_wrap: Callable[[str], bool]) -> str:
    """Go down through each folder that stands alone and holds further folders, as archives often have."""
    while True:
        inside = _entries(images, prefix)
        folders = {entry.label for entry in inside}
        if len(folders) != 1 or not may_wrap(folder := folders.pop()):
            return prefix
        if all(entry.file.count("/") == prefix.count("/") + 1 for entry in inside):
            return prefix
        prefix += f"{folder}/"


def _is_wrapper_in_split(folder: str) -> bool:
    """Any other lone folder is a class, in a split that lacks the rest."""
    return bool(split_named(folder)) or folder.lower() in ("images", "data")


def _entries(names: Iterable[str], prefix: str) -> list[LabelledFile]:
    """Whatever lies in a folder below ``prefix``, labelled with that folder."""
    start = len(prefix)
    below = ((name, name.find("/", start)) for name in names if name.startswith(prefix))
    return [LabelledFile(name, name[start:end]) for name, end in below if end > 0]


def _is_other_file(name: str) -> bool:
    return not (is_image(name) or name.endswith("/"))


def _is_cinic(store: Store, entries: Sequence[LabelledFile]) -> bool:
    if not any(_FROM_CIFAR.search(entry.file) for entry in entries):
        return False
    return "cinic" in str(store.path / entries[0].file).lower() or any(_FROM_IMAGENET.search(e.file) for e in entries)
