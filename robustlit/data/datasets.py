"""Sets from Python objects: arrays, tensors, Datasets and DataLoaders, and the user's code that gives them."""

import inspect
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Literal, get_args, get_origin

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from robustlit.data.arrays import array_set, as_array, has_channels_last
from robustlit.data.imageset import ImageSet, Splits, images_and_labels
from robustlit.data.normalised import Denormaliser
from robustlit.data.pictures import plain_image
from robustlit.data.scale import Scale
from robustlit.data.splits import split_named
from robustlit.errors import InputError, about
from robustlit.modes import seeded_globally
from robustlit.plugins.importing import blamed_on, import_function
from robustlit.plugins.registry import type_hints
from robustlit.seeding import derive_seed
from robustlit.settings.data import SourceSettings

_VALUES_AT_ONCE = 2**23
_BEYOND_NORMALISED = 16


def open_code(source: SourceSettings, scale: Scale, key: str) -> Splits:
    """The sets that a user's class or function gives. This imports it, so ``source`` must be the user's own word."""
    maker = import_function(reference := str(source.code))
    offers = {"root": str(Path(source.root).expanduser()), "download": source.download}
    arguments = source.arguments(key, offers, later=("split", "train"))
    parameters, stated = inspect.signature(maker).parameters, source.normalisation

    def open_split(split: str, word: str) -> ImageSet:
        which = {name: value for name, value in (("split", word), ("train", split == "train")) if name in parameters}
        restore = Denormaliser(stated.mean, stated.std, normalised=source.normalised) if stated else None
        if source.normalised and not stated:
            raise InputError(f"{key}.normalised needs the normalisation: set model.mean and model.std")
        # Seeded, so that code which draws its images gives the same set to every command.
        with blamed_on(f"{key} {reference} failed"), seeded_globally(derive_seed("set", split), torch.device("cpu")):
            images = from_python(maker(**arguments, **which), scale, restore, name=reference)
        return images.with_origin(name=source.title, split=split)

    # Code that tells only training from the rest would give its test images for validation, so that is not asked.
    words: tuple[str, ...] = ("train", "test") if parameters.keys() & {"split", "train"} else ("all",)
    if get_origin(hint := type_hints(maker).get("split")) is Literal:
        words = tuple(filter(split_named, map(str, get_args(hint)))) or words
    return {(split := split_named(word) or word): partial(open_split, split, word) for word in words}


def from_python(data: Any, scale: Scale, restore: Denormaliser | None, *, name: str | None = None) -> ImageSet:
    """A Dataset is read once: memory stays flat, and random transforms cannot differ between measures."""
    if isinstance(data, ImageSet):
        if scale.stated and not (data.depth and data.depth.white == scale.stated):
            raise InputError("an ImageSet has its scale already: give white where the set is made")
        return data
    if isinstance(data, DataLoader | Dataset):
        dataset = data.dataset if isinstance(data, DataLoader) else data
        name, classes = name or type(dataset).__name__, class_names(dataset)
        images, labels = _spooled(_batches(data), name)
    elif isinstance(data, tuple | list) and len(data) == 2:
        name, classes = name or "arrays", None
        images, labels = _stacked(data[0]), data[1]
    else:
        kinds = "(images, labels), a Dataset or a DataLoader" + ("" if name else ", a path or the name of a known set")
        raise InputError(f"{f'{name}: ' if name else ''}cannot read images from a {type(data).__name__}; give {kinds}")
    notes = []
    if restore and not scale.stated and (restored := _denormalised(images, restore, name)) is not None:
        images, notes = restored, [f"the images were normalised with {restore.constants}, and brought back to [0, 1]"]
    found = array_set(images, labels, classes=classes, name=name, scale=scale)
    return found.noting(*notes) if notes else found


def class_names(dataset: Any) -> list[str] | None:
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):  # a Subset
        dataset = dataset.dataset
    if not isinstance(getattr(dataset, "classes", None), Iterable) or getattr(dataset, "target_transform", None):
        return None
    # torchvision's ImageNet has lists of words for classes, and its MNIST has "0 - zero".
    return [re.sub(r"^(\d) - [a-z]+$", r"\1", str(name)) for name in getattr(dataset, "wnids", dataset.classes)]


def _denormalised(images: Any, restore: Denormaliser, name: str) -> Tensor | None:
    """None unless they were normalised. Images from all over the set decide that, and the rest are checked."""
    pixels = as_array(images, f"{name}: the images")
    if pixels.dtype.kind != "f" or not pixels.size:
        return None
    last = has_channels_last(pixels.shape, name, is_tensor=isinstance(images, Tensor))
    step = max(_VALUES_AT_ONCE // pixels[0].size, 1)

    def part(rows: slice) -> Tensor:
        chosen = torch.from_numpy(pixels[rows].astype(pixels.dtype.newbyteorder("=")))
        return chosen[:, None] if chosen.ndim == 3 else chosen.permute(0, 3, 1, 2) if last else chosen

    sample = part(slice(None, None, -(-len(pixels) // step)))
    if not sample.isfinite().all() or (sample.min() >= 0 and sample.max() > _BEYOND_NORMALISED):
        return None  # the scale says what is wrong with these
    with about(name):
        parts = ((restore(part(slice(start, start + step))), ()) for start in range(0, len(pixels), step))
        return _spooled(parts, name)[0] if restore.decide(sample) else None


def _spooled(batches: Iterable[tuple[Any, Any]], name: str) -> tuple[Any, np.ndarray]:
    """The batches joined, with the images in a temporary file."""
    labels, layout, tensors = [], None, False
    with TemporaryFile() as file:
        for images, targets in batches:
            pixels, tensors = as_array(images, f"{name}: the images"), isinstance(images, Tensor)
            layout = layout or (pixels.shape[1:], pixels.dtype)
            if layout != (pixels.shape[1:], pixels.dtype):
                raise InputError(f"{name}: the images differ in shape or type; resize them, or give the folder's path")
            file.write(pixels.tobytes())
            labels.append(as_array(targets, f"{name}: the labels"))
        if layout is None or not file.tell():
            raise InputError(f"{name} is empty: it holds no images")
        file.flush()
        mapped = np.memmap(file, layout[1], "c").reshape(-1, *layout[0])
    return torch.from_numpy(mapped) if tensors else np.asarray(mapped), np.concatenate(labels)


def _batches(data: Any) -> Iterator[tuple[Any, Any]]:
    batched = isinstance(data, DataLoader) and data.batch_sampler is not None
    for item in data if isinstance(data, DataLoader | IterableDataset) else (data[row] for row in range(len(data))):
        image, label = images_and_labels(item)
        if batched:
            yield image, label
        else:
            yield image[None] if isinstance(image, Tensor) else _stacked([image]), as_array(label, "labels")[None]


def _stacked(images: Any) -> Any:
    if isinstance(images, tuple | list) and images and isinstance(images[0], Image.Image):
        return [_values(plain_image(image)) for image in images]
    return images


def _values(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    # Pillow holds some 16-bit files in 32 bits.
    return values.astype(np.uint16) if image.mode == "I" and 0 <= values.min() <= values.max() < 2**16 else values
