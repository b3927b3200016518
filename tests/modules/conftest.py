from importlib.util import find_spec

import pytest
import torch
from lightning import Trainer
from pydantic import TypeAdapter
from torch import nn

from robustlit.data import from_arrays
from robustlit.data.datamodule import ImageDataModule
from robustlit.modules import build_module
from robustlit.scenario import Scenario
from robustlit.settings.certify import BoundsSettings
from robustlit.settings.data import DataSettings
from robustlit.settings.methods import MethodSettings
from robustlit.settings.optimizer import OptimizerSettings
from robustlit.threat import Threat

METHOD = TypeAdapter(MethodSettings)


class Toy:
    """Four classes, each a bright quarter of a noisy 4x4 image; class 0 and class 1 want to pass as 2 or 3."""

    threat = Threat(eps=0.1)
    game = Scenario(
        name="toy", threats=[{"sources": [0], "targets": [2, 3]}, {"sources": [1], "targets": [3]}]
    ).resolve("abcd")

    @staticmethod
    def tensors(count, seed=0):
        labels = torch.arange(count) % 4
        quarters = torch.eye(4)[labels].view(-1, 1, 2, 2).repeat_interleave(2, 2).repeat_interleave(2, 3)
        return 0.6 * quarters + 0.4 * torch.rand(count, 1, 4, 4, generator=torch.Generator().manual_seed(seed)), labels

    @staticmethod
    def network(*, norm=False, dropout=False):
        torch.manual_seed(0)
        return nn.Sequential(
            *(nn.Conv2d(1, 4, 2, 2), *([nn.BatchNorm2d(4)] if norm else []), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(16, 12), nn.ReLU(), *([nn.Dropout(0.2)] if dropout else []), nn.Linear(12, 4)),
        )

    def module(self, name, network=None, *, engine="native", threat=threat, lr=0.03, **options):
        if engine == "auto_lirpa" and not find_spec("auto_LiRPA"):
            pytest.skip("auto_LiRPA is not installed")
        return build_module(
            network or self.network(),
            METHOD.validate_python({"name": name, **options}),
            threat=threat,
            game=self.game,
            optimizer=OptimizerSettings(lr=lr),
            bounds=BoundsSettings(engine=engine),
        )

    def data(self, *, train=24, validation=11, batch_size=8, **settings):
        sets = from_arrays(*self.tensors(train)), from_arrays(*self.tensors(validation, seed=1))
        return ImageDataModule(DataSettings(batch_size=batch_size, **settings), sets=sets)

    @staticmethod
    def trainer(**options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        return Trainer(**quiet | {"enable_checkpointing": "callbacks" in options} | options)


@pytest.fixture
def toy():
    return Toy()
