"""From the batches of anyone's loader to images in [0, 1], the unit of every radius."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from robustlit.data.datamodule import FilledBatch
from robustlit.data.imageset import Batch, images_and_labels, images_of
from robustlit.data.normalised import Denormaliser
from robustlit.errors import InputError
from robustlit.settings.model import ModelSettings

_STATEMENT = 'model={"mean": ..., "std": ...}'


class BatchReader:
    """Reads one loader. Its first batch shows whether it normalises as ``model`` states, and all are held to that."""

    def __init__(self, model: ModelSettings | None, normalised: bool | None, *, rank: int, ranks: int) -> None:
        self.rank, self.ranks, self.seen, self.checked = rank, ranks, 0, False
        stated = model.normalisation if model else None
        if normalised and not stated:
            raise InputError(f"normalised=True needs {_STATEMENT}")
        self.denormalise = Denormaliser(stated.mean, stated.std, normalised=normalised) if stated else None

    def images(self, batch: Any) -> Tensor:
        images = images_of(batch)
        if not (isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point()):
            raise InputError("the images of a batch must be a tensor of (N, C, H, W) floats")
        if isinstance(batch, Batch | FilledBatch):
            # Ours are never normalised, and each look costs a wait for the device.
            if self.checked:
                return images
        elif self.denormalise:
            return self.denormalise(images).to(images.dtype)
        self.checked = True
        low, high = torch.stack(images.aminmax()).tolist() if len(images) else (0, 1)
        if low < 0 or high > 1:
            raise InputError(
                f"pixels run from {low:g} to {high:g}, but must be in [0, 1], the unit of eps and sigma; "
                f"if the loader normalises them, give the module {_STATEMENT}"
            )
        return images

    def labelled(self, batch: Any) -> Sequence[Tensor]:
        """Images, labels, and whatever else a tuple holds."""
        images, labels = self.images(batch), images_and_labels(batch)[1]
        if isinstance(batch, Sequence):
            return batch if images is batch[0] else (images, *batch[1:])
        return images, labels

    def places(self, images: Tensor) -> Tensor:
        """Where the next batch's images are in the whole set, if the ranks take them in turn."""
        self.seen += len(images)
        return torch.arange(self.seen - len(images), self.seen, device=images.device) * self.ranks + self.rank


def unpadded_length(loaders: Any, index: int) -> float:
    """Where the repeats begin with which a distributed sampler evens out the ranks."""
    loader = loaders[index] if isinstance(loaders, Sequence) else loaders
    sampler = getattr(loader, "sampler", None)
    return len(sampler.dataset) if isinstance(sampler, DistributedSampler) else math.inf  # type: ignore[arg-type]
