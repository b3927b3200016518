from types import SimpleNamespace

import pytest
import torch

from robustlit.data import from_arrays
from robustlit.data.datamodule import Filling, ImageDataModule
from robustlit.errors import InputError
from robustlit.settings.data import DataSettings

ROTATE = ({"name": "Affine", "rotate": [-40, 40], "p": 1},)


def numbered(count):
    return from_arrays(torch.rand(count, 1, 8, 8), torch.arange(count) % 5)


def datamodule(images, *, epoch=0, rank=0, ranks=1, seed=0, filling=None, **settings):
    data = ImageDataModule(DataSettings(**settings), seed=seed, sets=(images, images))
    loop = SimpleNamespace(epoch_loop=SimpleNamespace(batch_idx=-1))
    data.trainer = SimpleNamespace(current_epoch=epoch, global_rank=rank, world_size=ranks, fit_loop=loop)
    data.trainer.lightning_module = SimpleNamespace(filling=filling)
    return data


def indices(loader):
    return [index for batch in loader for index in batch.indices.tolist()]


def pixels(data):
    return torch.cat([batch.images for batch in data.train_dataloader()])


def test_an_epoch_shows_each_image_once_in_an_order_set_by_seed_and_epoch():
    images = numbered(30)
    first, again, later, reseeded = (
        indices(datamodule(images, batch_size=8, **options).train_dataloader())
        for options in ({}, {}, {"epoch": 1}, {"seed": 1})
    )
    assert sorted(first) == list(range(30))
    assert first == again and first != later and first != reseeded


def test_no_last_batch_of_one():
    loader = datamodule(numbered(17), batch_size=8).train_dataloader()
    assert [len(batch.labels) for batch in loader] == [8, 8]
    assert len(loader) == 2
    with pytest.raises(InputError, match="too few"):
        datamodule(numbered(1)).train_dataloader()


def test_ranks_take_equally_many_steps_on_different_images():
    images = numbered(35)
    first, second = (datamodule(images, rank=rank, ranks=2, batch_size=6).train_dataloader() for rank in range(2))
    assert len(list(first)) == len(list(second)) == 3
    assert len(set(indices(first) + indices(second))) == 34


@pytest.mark.parametrize("count", [1, 9, 35])
def test_validation_shows_each_image_exactly_once_and_unaugmented(count):
    images = numbered(count)
    loaders = [datamodule(images, rank=rank, ranks=2, batch_size=4, augment=ROTATE).val_dataloader() for rank in (0, 1)]
    assert len(list(loaders[0])) == len(list(loaders[1]))
    assert sorted(indices(loaders[0]) + indices(loaders[1])) == list(range(count))
    assert all(torch.equal(batch.images, images.read(batch.indices)) for batch in loaders[0])


def test_augmentation_is_new_for_every_image_worker_and_epoch():
    alike = from_arrays(torch.rand(1, 1, 8, 8).repeat(12, 1, 1, 1), torch.arange(12) % 2)
    epochs = [pixels(datamodule(alike, epoch=epoch, batch_size=3, augment=ROTATE, workers=2)) for epoch in (0, 1)]
    assert len(torch.cat(epochs).unique(dim=0)) == 24
    assert torch.equal(epochs[0], pixels(datamodule(alike, batch_size=3, augment=ROTATE, workers=0)))


def test_filling_tops_up_the_wanted_classes_and_leaves_the_batch_itself_alone():
    images = numbered(60)
    filled = list(datamodule(images, batch_size=20, filling=Filling(torch.arange(5) == 2, 0.75)).train_dataloader())
    for batch, plain in zip(filled, datamodule(images, batch_size=20).train_dataloader(), strict=True):
        assert torch.equal(batch.images, plain.images)
        assert (batch.extra_labels == 2).all()
        assert len(batch.extra_images) + (batch.labels == 2).sum() == 15
