"""A labelled set of images that is read on demand, wherever it is kept."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, Literal, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from robustlit.errors import InputError
from robustlit.seeding import generator_for
from robustlit.settings.data import Depth, HeldOut, Order

_USUAL_KEYS = {
    "images": ("image", "images", "img", "imgs", "pixel_values", "x", "input", "inputs", "data"),
    "labels": ("label", "labels", "target", "targets", "y", "class", "cls"),
}


class Batch(NamedTuple):
    images: Tensor
    """(N, C, H, W) float32 in [0, 1]."""
    labels: Tensor
    indices: Tensor
    """Each image's place in the whole set, which seeds whatever is random about it."""

    def to(self, device: torch.device) -> Batch:
        return Batch(self.images.to(device), self.labels.to(device), self.indices.to(device))

    def rows(self, rows: Tensor | slice) -> Batch:
        return Batch(self.images[rows], self.labels[rows], self.indices[rows])


def images_and_labels(batch: Any) -> tuple[Any, Any]:
    """The first two parts of a tuple, list or ``Batch``, or a dict's values under the usual keys. Also of one item."""
    if isinstance(batch, Mapping):
        return _usual_value(batch, "images"), _usual_value(batch, "labels")
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        given = f"{type(batch).__name__}{f' of {len(batch)}' if isinstance(batch, tuple | list) else ''}"
        raise InputError(f"a data set must give (image, label) or a dict of them, but this one gives a {given}")
    return batch[0], batch[1]


def images_of(batch: Any) -> Any:
    """The images of a batch that may have no labels."""
    if isinstance(batch, Mapping):
        return _usual_value(batch, "images")
    return batch[0] if isinstance(batch, tuple | list) and batch else batch


def _usual_value(batch: Mapping[Any, Any], part: str) -> Any:
    found = [key for key in batch if str(key).lower() in _USUAL_KEYS[part]]
    if len(found) == 1:
        return batch[found[0]]
    cure = f"keep only one of {', '.join(found)}" if found else f"call them {' or '.join(_USUAL_KEYS[part][:2])}"
    raise InputError(f"cannot tell which are the {part} in a dict with the keys {', '.join(map(str, batch))}; {cure}")


class Reader(Protocol):
    """Picklable, for loader workers."""

    def __call__(self, indices: Tensor) -> Tensor:
        """(N, C, H, W) float32 images in [0, 1]."""

    def digest(self, needed: Tensor | None = None) -> str:
        """Changes whenever the images do, and not with where or when they were stored.

        Given the indices that are ``needed``, a large set on disk reads few others.
        """


def short_hash(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()


@dataclass(frozen=True, eq=False)
class ImageSet:
    read: Reader
    labels: Tensor
    """Positions in ``classes``."""
    indices: Tensor
    classes: tuple[str, ...]
    shape: tuple[int, int, int]
    origin: Mapping[str, Any] = field(default_factory=dict)
    """For the report, as JSON values: ``name``, ``path``, ``split``, and ``notes`` on what was adapted or dropped."""
    competing: tuple[int, ...] | None = None
    """The only classes whose logits compete, where the set's protocol says so (ImageNet-A and -R)."""
    naming: Literal["listed", "sorted", "outputs"] = "listed"
    """The order of ``classes`` was given; was made by sorting names; or stands in for a model that states none."""
    order: Order | None = None
    """How the user says that names sort."""
    depth: Depth | None = None
    published: bool = False
    """A known set, whose splits stay whole."""
    held_out: HeldOut | None = None
    """The record of the training whose images have been left out. Shifts follow it."""

    def __len__(self) -> int:
        return len(self.labels)

    def digest(self, needed: Tensor | None = None) -> str:
        return self.read.digest(needed)

    def batch(self, rows: Tensor | slice) -> Batch:
        return Batch(self.read(self.indices[rows]), self.labels[rows], self.indices[rows])

    def batches(self, size: int) -> Iterator[Batch]:
        return (self.batch(slice(start, start + size)) for start in range(0, len(self), size))

    def subset(self, rows: Tensor | slice) -> Self:
        return replace(self, labels=self.labels[rows], indices=self.indices[rows])

    def with_origin(self, **origin: Any) -> Self:
        return replace(self, origin={**self.origin, **origin})

    def noting(self, *notes: str) -> Self:
        """The same set, with more for the report to say about it."""
        return self.with_origin(notes=[*self.origin.get("notes", ()), *notes])

    @property
    def title(self) -> str:
        """What messages call the set."""
        return str(self.origin.get("path") or self.origin.get("name") or "the set")

    def sample(self, limit: int | None, *, seed: int) -> Self:
        """A seeded sample in the set's own order. A smaller sample lies inside a larger one."""
        if limit is None or limit >= len(self):
            return self
        return self.subset(torch.randperm(len(self), generator=generator_for(seed, "sample"))[:limit].sort().values)


Splits = dict[str, Callable[[], ImageSet]]
"""A source's parts, each opened on demand: ``train``, ``validation``, ``test``, or ``all`` where it has no split."""
