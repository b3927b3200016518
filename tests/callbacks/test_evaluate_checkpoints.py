"""The callback in a user's own Trainer."""

import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import robustlit
from robustlit.callbacks import EvaluateCheckpoints
from robustlit.data import as_image_set
from robustlit.errors import InputError
from robustlit.models import Normalize
from robustlit.modules import StandardModule

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def make():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 10))


def fit(folder, data, *callbacks):
    torch.manual_seed(0)
    module, saver = StandardModule(make()), ModelCheckpoint(folder / "saved", save_top_k=-1)
    options = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(max_epochs=3, callbacks=[saver, *callbacks], logger=CSVLogger(folder), **options)
    trainer.fit(module, DataLoader(TensorDataset(*data), batch_size=50, shuffle=True))
    return trainer, module


def test_each_saved_file_is_evaluated_as_evaluate_would_and_training_is_undisturbed(tmp_path):
    images, labels, _ = as_image_set("digits").batch(slice(None))
    train, test = (images[::4], labels[::4]), (images[1::4], labels[1::4])
    options = {"threat": {"eps": 0.02}, "shifts": {"faint": (test[0] / 2, test[1])}}
    callback = EvaluateCheckpoints(test, sample=40, **options)
    trainer, module = fit(tmp_path, train, callback)

    assert [snapshot.step for snapshot in callback.history] == [5, 10, 15]
    for snapshot in callback.history:
        network = make()
        saved = torch.load(tmp_path / "saved" / snapshot.checkpoint, weights_only=True)["state_dict"]
        network.load_state_dict({name.removeprefix("network."): value for name, value in saved.items()})
        assert snapshot.metrics == robustlit.evaluate(network, test, limit=40, **options).metrics
    assert "faint/certified_accuracy" in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text()
    assert not [key for key in trainer.callback_metrics if key.startswith(("clean", "faint"))]

    _, unwatched = fit(tmp_path / "plain", train)
    torch.testing.assert_close(module.state_dict(), unwatched.state_dict(), rtol=0, atol=0)


def test_a_trainer_that_saves_nothing_is_not_watched_in_silence(tmp_path):
    data = torch.rand(20, 1, 28, 28), torch.arange(20) % 10

    def fit_with(*savers, **options):
        callbacks = [*savers, EvaluateCheckpoints(data)]
        trainer = Trainer(max_epochs=1, callbacks=callbacks, logger=False, default_root_dir=tmp_path, **options)
        trainer.fit(StandardModule(make()), DataLoader(TensorDataset(*data), batch_size=10))

    with pytest.raises(InputError, match="saves none"):
        fit_with(enable_checkpointing=False)
    with pytest.raises(InputError, match="saves none"):
        fit_with(ModelCheckpoint(save_top_k=0))
    with pytest.warns(UserWarning, match="evaluated nothing"):
        fit_with(ModelCheckpoint(every_n_epochs=5))


def test_a_stated_normalisation_is_applied_to_a_module_that_knows_nothing_of_it(tmp_path):
    class Plain(LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = make()

        def forward(self, images):
            return self.layers(images)

        def training_step(self, batch, _):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    torch.manual_seed(0)
    images, labels, _ = as_image_set("digits").batch(slice(0, None, 25))
    loader, module = DataLoader(TensorDataset((images - 0.1) / 0.3, labels), 10), Plain()
    options = {"threat": {"eps": 0.01}, "certify": "ibp"}
    callback = EvaluateCheckpoints(loader, model={"mean": 0.1, "std": 0.3}, **options)
    Trainer(max_epochs=2, callbacks=[callback], logger=False, default_root_dir=tmp_path).fit(module, loader)
    by_hand = nn.Sequential(Normalize(torch.tensor([0.1]), torch.tensor([0.3])), module.layers)
    assert callback.history[-1].metrics == robustlit.evaluate(by_hand, (images, labels), **options).metrics
