"""Whatever a Python user holds their images in, as an ImageSet."""

import os
import re
from collections.abc import Iterator
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from robustlit.data.arrays import array_set, as_array
from robustlit.data.imageset import ImageSet, images_and_labels
from robustlit.data.loading import open_test_split
from robustlit.data.masks import apply_mask
from robustlit.data.ordering import with_order
from robustlit.data.pictures import plain_image
from robustlit.data.scale import Scale
from robustlit.data.screening import screen
from robustlit.errors import InputError
from robustlit.settings.data import KNOWN_SETS, HeldOut, Order, SourceSettings


def as_image_set(
    data: Any,
    *,
    held_out: HeldOut | None = None,
    white: int | None = None,
    order: Order | None = None,
    like: ImageSet | None = None,
) -> ImageSet:
    """An ImageSet, ``(images, labels)``, a torch Dataset or DataLoader, or the test split of a path or known name.

    The images that ``held_out``'s training used are left out. ``white`` and ``order`` are the config's keys.
    Pixels that fill as many bits as those of ``like`` take its scale.
    """
    stated, precedent = {"white": white, "order": order}, like.depth if like else None
    if isinstance(data, str | os.PathLike):
        place = {"name": data} if isinstance(data, str) and data in KNOWN_SETS else {"path": os.fspath(data)}
        return open_test_split(SourceSettings.parse(stated | place), held_out, precedent)
    source = SourceSettings.parse(stated)
    images = _in_memory(data, Scale(source.white, (held_out and held_out.depth) or precedent))
    return with_order(screen(images, held_out), source.order)


def _in_memory(data: Any, scale: Scale) -> ImageSet:
    if isinstance(data, ImageSet):
        if scale.stated and not (data.depth and data.depth.white == scale.stated):
            raise InputError("an ImageSet has its scale already: give white where the set is made")
        return data
    if isinstance(data, DataLoader | Dataset):
        return apply_mask(_spooled(data, scale), "auto")
    if isinstance(data, tuple | list) and len(data) == 2:
        images, labels = data
        return array_set(_stacked(images), labels, scale=scale)
    kinds = "(images, labels), a Dataset, a DataLoader, a path or the name of a known set"
    raise InputError(f"cannot read images from a {type(data).__name__}; give {kinds}")


def _stacked(images: Any) -> Any:
    if isinstance(images, tuple | list) and images and isinstance(images[0], Image.Image):
        return [_values(plain_image(image)) for image in images]
    return images


def _values(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    # Pillow holds some 16-bit files in 32 bits.
    return values.astype(np.uint16) if image.mode == "I" and 0 <= values.min() <= values.max() < 2**16 else values


def _spooled(data: DataLoader | Dataset, scale: Scale) -> ImageSet:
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
    return array_set(images, np.concatenate(labels), classes=_class_names(source), name=name, scale=scale)


def _batches(data: Any) -> Iterator[tuple[Any, Any]]:
    batched = isinstance(data, DataLoader) and data.batch_sampler is not None
    for item in data if isinstance(data, DataLoader | IterableDataset) else (data[row] for row in range(len(data))):
        image, label = images_and_labels(item)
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
