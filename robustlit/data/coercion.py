"""Whatever a Python user holds their images in, as an ImageSet."""

import os
import re
from collections.abc import Iterator, Mapping
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from robustlit.data.arrays import as_array, from_arrays
from robustlit.data.decoding import plain_image
from robustlit.data.imageset import ImageSet
from robustlit.data.loading import load_test_set
from robustlit.data.masks import apply_mask
from robustlit.errors import InputError
from robustlit.settings.data import KNOWN_SETS, DataSettings, HeldOut


def as_image_set(data: Any, *, held_out: HeldOut | None = None) -> ImageSet:
    """An ImageSet, ``(images, labels)``, a torch Dataset or DataLoader, or the test split of a path or known name.

    If the path holds the set that ``held_out`` was made for, its test split is the part that was held out.
    """
    if isinstance(data, ImageSet):
        return data
    if isinstance(data, str) and data in KNOWN_SETS:
        return load_test_set(DataSettings(name=data))
    if isinstance(data, str | os.PathLike):
        return load_test_set(DataSettings(path=os.fspath(data), held_out=held_out))
    if isinstance(data, DataLoader | Dataset):
        return apply_mask(_spooled(data), "auto")
    if isinstance(data, tuple | list) and len(data) == 2:
        images, labels = data
        return from_arrays(_stacked(images), labels)
    kinds = "(images, labels), a Dataset, a DataLoader, a path or the name of a known set"
    raise InputError(f"cannot read images from a {type(data).__name__}; give {kinds}")


def _stacked(images: Any) -> Any:
    if isinstance(images, tuple | list) and images and isinstance(images[0], Image.Image):
        return [np.asarray(plain_image(image)) for image in images]
    return images


def _spooled(data: DataLoader | Dataset) -> ImageSet:
    """Read once into a temporary file: memory stays flat, and random transforms cannot differ between measures."""
    source = data.dataset if isinstance(data, DataLoader) else data
    name, labels, layout, tensors = type(source).__name__, [], None, False
    with TemporaryFile() as file:
        for images, targets in _batches(data):
            pixels, tensors = as_array(images, f"{name}: the images"), isinstance(images, torch.Tensor)
            layout = layout or (pixels.shape[1:], pixels.dtype)
            if layout != (pixels.shape[1:], pixels.dtype):
                raise InputError(f"{name}: the images differ in shape or type; resize them, or give the folder's path")
            file.write(pixels.tobytes())
            labels.append(as_array(targets, f"{name}: the labels"))
        if layout is None or not file.tell():
            raise InputError(f"{name} is empty: it holds no images")
        file.flush()
        mapped = np.memmap(file, layout[1], "c").reshape(-1, *layout[0])
    images = torch.from_numpy(mapped) if tensors else np.asarray(mapped)
    return from_arrays(images, np.concatenate(labels), classes=_class_names(source), name=name)


def _batches(data: Any) -> Iterator[tuple[Any, Any]]:
    batched = isinstance(data, DataLoader) and data.batch_sampler is not None
    for item in data if isinstance(data, DataLoader | IterableDataset) else (data[row] for row in range(len(data))):
        if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
            item = item["image"], item["label"]
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise InputError(f"a data set must give (image, label), but this one gives a {type(item).__name__}")
        image, label = item[:2]
        if batched:
            yield image, label
        else:
            yield image[None] if isinstance(image, torch.Tensor) else _stacked([image]), as_array(label, "labels")[None]


def _class_names(dataset: Any) -> list[str] | None:
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):  # a Subset
        dataset = dataset.dataset
    if getattr(dataset, "classes", None) is None or getattr(dataset, "target_transform", None):
        return None
    # torchvision's ImageNet has lists of words for classes, and its MNIST has "0 - zero".
    return [re.sub(r"^(\d) - [a-z]+$", r"\1", str(name)) for name in getattr(dataset, "wnids", dataset.classes)]
