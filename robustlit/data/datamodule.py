"""Batches that depend on the seed, the epoch and the rank alone, so resuming is exact."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import ceil
from typing import NamedTuple

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from robustlit.data.augment import Augmentation
from robustlit.data.geometry import Preprocessing
from robustlit.data.imageset import Batch, ImageSet
from robustlit.data.loading import TrainingSets, load_test_set, load_training_sets, pin_splits
from robustlit.errors import InputError
from robustlit.seeding import derive_seed, generator_for
from robustlit.settings.data import DataSettings


class Filling(NamedTuple):
    """A module's wish to have each training batch topped up with images of some classes."""

    classes: Tensor
    """(K,) bool."""
    share: float
    """How many images of those classes a batch should have, as a share of its size."""

    def extra_rows(self, labels: Tensor, rows: Tensor, generator: torch.Generator) -> Tensor:
        wanted = self.classes[labels]
        missing, pool = ceil(self.share * len(rows)) - int(wanted[rows].sum()), wanted.nonzero().flatten()
        if missing <= 0 or not len(pool):
            return rows[:0]
        return pool[torch.randint(len(pool), (missing,), generator=generator)]


class FilledBatch(NamedTuple):
    """A batch, and the images that fill it. They are kept apart so that they do not shift the class prior."""

    images: Tensor
    labels: Tensor
    extra_images: Tensor
    extra_labels: Tensor


class ImageDataModule(LightningDataModule):
    """Reads whole batches from the sets, in this process or in ``settings.workers`` others.

    An epoch shows each training image once, on one rank. Fewer images than there are ranks may sit an epoch out, and
    so may a last batch of one, which batch norm cannot take. The other loaders show each image exactly once.
    The splits are those of ``robustlit train`` at this seed, unless ``sets`` gives training and validation images.
    """

    def __init__(self, settings: DataSettings, *, seed: int = 0, sets: tuple[ImageSet, ImageSet] | None = None) -> None:
        super().__init__()
        self.settings, self.seed = settings, seed
        self.augmentation = Augmentation(settings.augment)
        if sets:
            self.sets = TrainingSets(*sets)

    @cached_property
    def sets(self) -> TrainingSets:
        return load_training_sets(self._pinned, seed=self.seed)

    @cached_property
    def test_set(self) -> ImageSet:
        train = self.sets.train
        whole = load_test_set(self._pinned, classes=train.classes, preprocessing=Preprocessing(train.shape))
        return whole.sample(self.settings.limit, seed=self.seed)

    def setup(self, stage: str) -> None:
        _ = self.sets if stage in ("fit", "validate") else self.test_set

    def train_dataloader(self) -> _Loader:
        if not (count := len(self._training_rows(epoch=0))):
            raise InputError(f"{len(self.sets.train)} training images are too few for {self._world_size} device(s)")
        return _Loader(count, self._training_batches)

    def val_dataloader(self) -> _Loader | list[_Loader]:
        return self._each_once(self.sets.validation) if len(self.sets.validation) else []

    def test_dataloader(self) -> _Loader:
        return self._each_once(self.test_set)

    predict_dataloader = test_dataloader

    @cached_property
    def _pinned(self) -> DataSettings:
        return self.settings if self.settings.held_out else pin_splits(self.settings, seed=self.seed)

    @property
    def _rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def _world_size(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    def _each_once(self, images: ImageSet) -> _Loader:
        # Every rank takes the same number of steps, even if a batch is then empty.
        count = ceil(len(images) / (self._world_size * self.settings.batch_size))
        rows = torch.arange(len(images))[self._rank :: self._world_size].tensor_split(count)
        return _Loader(count, lambda: self._read(partial(_plain_batch, images, rows), range(count)))

    def _training_rows(self, epoch: int) -> list[Tensor]:
        order = torch.randperm(len(self.sets.train), generator=generator_for(self.seed, "order", epoch))
        mine = order[: len(order) - len(order) % self._world_size][self._rank :: self._world_size]
        return [rows for rows in mine.split(self.settings.batch_size) if len(rows) >= min(2, self.settings.batch_size)]

    def _training_batches(self) -> Iterator[Batch | FilledBatch]:
        epoch = self.trainer.current_epoch if self.trainer else 0
        done = self.trainer.fit_loop.epoch_loop.batch_idx + 1 if self.trainer else 0  # above 0 on a mid-epoch resume
        seed = derive_seed(self.seed, "epoch", epoch, self._rank)
        filling = getattr(self.trainer.lightning_module, "filling", None) if self.trainer else None
        rows = self._training_rows(epoch)
        batch_at = partial(_training_batch, self.sets.train, rows, self.augmentation, filling, seed)
        return self._read(batch_at, range(done, len(rows)))

    def _read(self, batch_at: Callable[[int], Batch | FilledBatch], steps: range) -> Iterator[Batch | FilledBatch]:
        if not self.settings.workers:
            return map(batch_at, steps)
        # Each step is one item, which a worker turns into its batch.
        loader = DataLoader(steps, batch_size=None, collate_fn=batch_at, num_workers=self.settings.workers)  # type: ignore[arg-type, var-annotated]
        return iter(loader)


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


def _plain_batch(images: ImageSet, rows: Sequence[Tensor], step: int) -> Batch:
    return images.batch(rows[step]) if len(rows[step]) else Batch(torch.empty(0, *images.shape), rows[step], rows[step])


def _training_batch(
    whole: ImageSet, epoch: list[Tensor], augmentation: Augmentation, filling: Filling | None, seed: int, step: int
) -> Batch | FilledBatch:
    rows, generator = epoch[step], generator_for(seed, step)
    extra = filling.extra_rows(whole.labels, rows, generator) if filling else rows[:0]
    images, labels, indices = whole.batch(torch.cat([rows, extra]))
    images = augmentation(images, torch.randint(2**62, (len(images),), generator=generator).tolist())
    if filling is None:
        return Batch(images, labels, indices)
    return FilledBatch(images[: len(rows)], labels[: len(rows)], images[len(rows) :], labels[len(rows) :])
