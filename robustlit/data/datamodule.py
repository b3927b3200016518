"""Training and validation batches that depend on the seed, the epoch and the rank alone, so resuming is exact."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from robustlit.data.augment import Augmentation
from robustlit.data.imageset import Batch, ImageSet
from robustlit.errors import InputError
from robustlit.seeding import derive_seed, generator_for
from robustlit.settings.data import DataSettings


class Filling(NamedTuple):
    """Top up each training batch with images of some classes."""

    classes: Tensor
    """(K,) bool."""
    share: float
    """How many images of those classes a batch should have, as a share of its size."""


class FilledBatch(NamedTuple):
    """A batch, and the images that fill it. They are kept apart so that they do not shift the class prior."""

    images: Tensor
    labels: Tensor
    extra_images: Tensor
    extra_labels: Tensor


class ImageDataModule(LightningDataModule):
    """Reads whole batches from the sets, in this process or in ``settings.workers`` others.

    An epoch shows each training image once, on one rank. Fewer images than there are ranks may sit an epoch out, and
    so may a last batch of one, which batch norm cannot take. Validation shows each image exactly once.
    """

    def __init__(
        self, sets: tuple[ImageSet, ImageSet], settings: DataSettings, *, seed: int = 0, filling: Filling | None = None
    ) -> None:
        super().__init__()
        self.train, self.validation = sets
        self.settings = settings
        self.seed = seed
        self.filling = filling
        self.augmentation = Augmentation(settings.augment)

    def train_dataloader(self) -> _Loader:
        if not (count := len(self._training_rows(epoch=0))):
            raise InputError(f"{len(self.train)} training images are too few for {self._world_size} device(s)")
        return _Loader(count, self._training_batches)

    def val_dataloader(self) -> _Loader | list[_Loader]:
        if not len(self.validation):
            return []
        # Every rank takes the same number of steps, even if a batch is then empty.
        count = ceil(len(self.validation) / (self._world_size * self.settings.batch_size))
        rows = torch.arange(len(self.validation))[self._rank :: self._world_size].tensor_split(count)
        return _Loader(count, lambda: self._read(_Batches(self.validation, list(rows))))

    @property
    def _rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def _world_size(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    def _training_rows(self, epoch: int) -> list[Tensor]:
        order = torch.randperm(len(self.train), generator=generator_for(self.seed, "order", epoch))
        mine = order[: len(order) - len(order) % self._world_size][self._rank :: self._world_size]
        return [rows for rows in mine.split(self.settings.batch_size) if len(rows) >= min(2, self.settings.batch_size)]

    def _training_batches(self) -> Iterator[Batch | FilledBatch]:
        epoch = self.trainer.current_epoch if self.trainer else 0
        done = self.trainer.fit_loop.epoch_loop.batch_idx + 1 if self.trainer else 0  # above 0 on a mid-epoch resume
        seed = derive_seed(self.seed, "epoch", epoch, self._rank)
        batches = _TrainingBatches(self.train, self._training_rows(epoch), self.augmentation, self.filling, seed)
        return self._read(batches, start=done)

    def _read(self, batches: _Batches, *, start: int = 0) -> Iterator[Batch | FilledBatch]:
        steps = range(start, len(batches.rows))
        if not self.settings.workers:
            return (batches[step] for step in steps)
        return iter(DataLoader(batches, batch_size=None, sampler=steps, num_workers=self.settings.workers))


@dataclass
class _Loader:
    """Not a DataLoader, whose sampler Lightning would replace with one that repeats images."""

    length: int
    batches: Callable[[], Iterator[Batch | FilledBatch]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch | FilledBatch]:
        # A generator, so that it asks for the epoch late: Lightning calls iter() before it restores its counters.
        yield from self.batches()


@dataclass
class _Batches(Dataset):
    images: ImageSet
    rows: list[Tensor]

    def __getitem__(self, step: int) -> Batch | FilledBatch:
        rows = self.rows[step]
        return self.images.batch(rows) if len(rows) else Batch(torch.empty(0, *self.images.shape), rows, rows)


@dataclass
class _TrainingBatches(_Batches):
    augmentation: Augmentation
    filling: Filling | None
    seed: int

    def __getitem__(self, step: int) -> Batch | FilledBatch:
        rows = self.rows[step]
        generator = generator_for(self.seed, step)
        extra = self._extra_rows(rows, generator)
        images, labels, indices = self.images.batch(torch.cat([rows, extra]))
        images = self.augmentation(images, torch.randint(2**62, (len(images),), generator=generator).tolist())
        if self.filling is None:
            return Batch(images, labels, indices)
        return FilledBatch(images[: len(rows)], labels[: len(rows)], images[len(rows) :], labels[len(rows) :])

    def _extra_rows(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        if self.filling is None:
            return rows[:0]
        wanted = self.filling.classes[self.images.labels]
        missing = ceil(self.filling.share * len(rows)) - int(wanted[rows].sum())
        pool = wanted.nonzero().flatten()
        if missing <= 0 or not len(pool):
            return rows[:0]
        return pool[torch.randint(len(pool), (missing,), generator=generator)]
