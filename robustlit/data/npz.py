"""Sets in NumPy's files. Nothing is unpickled, and arrays that are not compressed are mapped, not loaded."""

import math
import struct
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from zipfile import ZIP_STORED, ZipFile

import numpy as np
from numpy.lib import format as npy

from robustlit.data.arrays import are_names, array_set, levels_of, read_labels
from robustlit.data.classes import check_names, in_order
from robustlit.data.imageset import ImageSet, Splits
from robustlit.data.scale import UNSTATED, Levels, Scale
from robustlit.data.splits import SPLIT_WORDS
from robustlit.data.storage import reading
from robustlit.errors import InputError

MAX_UNPACKED_BYTES = 8 * 2**30
_PAIRS = (("x", "y"), ("images", "labels"), ("data", "labels"))
_NAME_KEYS = ("classes", "class_names", "label_names")


def open_npz(path: Path, scale: Scale = UNSTATED) -> Splits:
    with reading(path), ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    return array_splits(path, keys, partial(_member, path), scale)


def map_npy(path: Path) -> np.ndarray:
    with reading(path):
        return npy.open_memmap(path, mode="r")


def array_splits(path: Path, keys: Collection[str], load: Callable[[str], np.ndarray], scale: Scale) -> Splits:
    """The splits among arrays called ``x_test`` and ``y_test``, ``test_images`` and ``test_labels``, and so on."""
    spelled = {key.lower(): key for key in keys}
    pairs = {}
    for split, words in {**SPLIT_WORDS, "all": ("",)}.items():
        forms = [form.strip("_") for word in words for form in (f"{{}}_{word}", f"{word}_{{}}")]
        for x, y in ((form.format(x), form.format(y)) for form in forms for x, y in _PAIRS):
            if x in spelled and y in spelled:
                pairs[split] = (spelled[x], spelled[y])
            elif "x" in x.split("_") and x in spelled:
                raise InputError(f"{path} has {spelled[x]} but no {y}")
    if not pairs:
        raise InputError(f"{path} needs the arrays x_test and y_test, but holds {', '.join(list(keys)[:8]) or 'none'}")
    names_key = next((spelled[key] for key in _NAME_KEYS if key in spelled), None)
    classes = None if names_key is None else check_names(load(names_key).ravel().tolist(), str(path))
    by_name = False
    if classes is None:  # a class may be missing from one split
        labels = {y: load(y) for _, y in pairs.values()}
        found = [read_labels(values, None, f"{path} ({y})")[1] for y, values in labels.items() if values.size]
        classes = in_order(name for names in found for name in names)
        by_name = any(map(are_names, labels.values()))

    def levels_beside(split: str) -> Iterator[Levels]:
        others = (load(x) for other, (x, _) in pairs.items() if other != split)
        return (levels_of(pixels, scale, str(path)) for pixels in others if pixels.size)

    def open_split(split: str) -> ImageSet:
        x, y = pairs[split]
        name, others = f"{path} ({x}, {y})", partial(levels_beside, split)
        images = array_set(load(x), load(y), classes=classes, name=name, scale=scale, other_splits=others)
        images = replace(images, naming="sorted" if by_name else "listed")
        return images.with_origin(name=path.stem, path=str(path), split=split)

    return {split: partial(open_split, split) for split in pairs}


def _member(path: Path, key: str) -> np.ndarray:
    with reading(path), ZipFile(path) as archive:
        if f"{key}.npy" not in archive.namelist():
            raise InputError(f"{path}: {key} is not a NumPy array")
        member = archive.getinfo(f"{key}.npy")
        with archive.open(member) as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, fortran, dtype = read_header(file)
            start, size = file.tell(), math.prod(shape) * dtype.itemsize
            if dtype.hasobject:
                raise InputError(f"{path}: {key} holds pickled objects, which are never loaded; save numbers or text")
            if start + size > member.file_size:
                raise InputError(f"{path}: {key} is cut off")
            if member.compress_type != ZIP_STORED or size < 2**24:
                if size > MAX_UNPACKED_BYTES:
                    limit = f"the limit of {MAX_UNPACKED_BYTES // 2**30} GiB"
                    raise InputError(f"{path}: {key} unpacks past {limit}; numpy.savez, uncompressed, has no limit")
                file.seek(0)
                return npy.read_array(file, allow_pickle=False)
        with path.open("rb") as raw:  # a member's local header is 30 bytes, and ends in the lengths of two more fields
            raw.seek(member.header_offset + 26)
            start += member.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
        return np.memmap(path, dtype, "r", start, shape, "F" if fortran else "C")
