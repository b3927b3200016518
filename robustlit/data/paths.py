"""Finding the reader for a path."""

from functools import partial
from pathlib import Path

from robustlit.data.arrays import from_arrays
from robustlit.data.classes import CIFAR10
from robustlit.data.decoding import is_image
from robustlit.data.folders import open_folders
from robustlit.data.imageset import ImageSet, Splits
from robustlit.data.npz import array_splits, map_npy, open_npz
from robustlit.data.scale import UNSTATED, Scale
from robustlit.data.storage import Archive, Folder, reading
from robustlit.data.table import lists_images, open_table
from robustlit.errors import InputError, nearest
from robustlit.settings.catalogue import KNOWN_SETS

_TABLES = (".csv", ".tsv", ".txt")
_TABLES_IN_FOLDERS = ("labels.csv", "metadata.csv")


def open_path(path: Path, scale: Scale = UNSTATED) -> Splits:
    with reading(path):
        is_folder, exists = path.is_dir(), path.exists()
    if is_folder:
        return _open_folder(path, scale)
    if not exists:
        hint = f"; for the known set, give {str(path)!r} as the name" if str(path) in KNOWN_SETS else ""
        raise InputError(f"{path} does not exist{hint}")
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return open_npz(path, scale)
    if suffix == ".zip":
        return open_folders(Archive(path), Archive(path).names(), scale)
    if suffix in _TABLES:
        return open_table(path, scale)
    if suffix == ".npy":
        return _open_arrays(path.parent, scale, prefer=path.stem)
    raise InputError(f"{path} is no kind of set that can be read; {nearest(suffix, ['.npz', '.csv', '.zip'])}")


def _open_folder(path: Path, scale: Scale) -> Splits:
    for table in _TABLES_IN_FOLDERS:
        if lists_images(path / table):
            return open_table(path / table, scale)
    names = Folder(path).names()
    if not any(map(is_image, names)) and (arrays := [name for name in names if name.endswith(".npy")]):
        if len(folders := {Path(name).parent for name in arrays}) > 1:
            raise InputError(f"{path} holds many test sets: give it as corruptions.source, or name one of its folders")
        return _open_arrays(path / folders.pop(), scale)
    return open_folders(Folder(path), names, scale)


def _open_arrays(folder: Path, scale: Scale, *, prefer: str = "") -> Splits:
    """A folder of ``.npy`` files: CIFAR-10.1, or arrays named as in an npz, such as one corruption of MNIST-C."""
    keys = sorted(file.stem for file in folder.glob("*.npy"))
    if versions := [key.removesuffix("_data") for key in keys if key.startswith("cifar10.1") and key.endswith("_data")]:
        version = prefer.rpartition("_")[0] if prefer.startswith("cifar10.1") else versions[-1]
        return {"test": partial(_cifar10_1, folder, version)}
    if "labels" in keys and not {"images", "data"} & set(keys):
        raise InputError(f"the files in {folder} hold five severities each: give the folder as corruptions.source")
    return array_splits(folder, keys, lambda key: map_npy(folder / f"{key}.npy"), scale)


def _cifar10_1(folder: Path, version: str) -> ImageSet:
    data, labels = folder / f"{version}_data.npy", folder / f"{version}_labels.npy"
    images = from_arrays(map_npy(data), map_npy(labels), classes=CIFAR10, name=str(data))
    return images.with_origin(name=version, path=str(data), split="test")
