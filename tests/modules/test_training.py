"""What every method owes to its user, whatever its loss."""

import logging

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from robustlit.errors import InputError, RobustlitError
from robustlit.metrics.confusion import CELLS
from robustlit.models import Card
from robustlit.modules import CrownIbpModule, GaussianNoiseModule, GroupAdversarialModule, StandardModule
from robustlit.settings.methods import METHODS, Standard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

NAMES = list(METHODS)


def loader(images, labels):
    return DataLoader(TensorDataset(images, labels), batch_size=16)


def weights(module):
    return torch.cat([value.flatten().double() for value in module.state_dict().values()])


def figures(metrics):
    return {key.partition("/")[2]: float(value) for key, value in metrics.items() if not key.startswith("train/")}


@pytest.mark.parametrize(("name", "engine"), [*((name, "native") for name in NAMES), ("crown_ibp", "auto_lirpa")])
def test_it_learns_in_a_users_trainer_and_fit_validate_and_test_agree(toy, name, engine):
    module, held_out = toy.module(name, engine=engine), loader(*toy.tensors(21, seed=1))
    (untrained,) = toy.trainer().validate(module, held_out, verbose=False)
    trainer = toy.trainer(max_epochs=2, num_sanity_val_steps=0)
    trainer.fit(module, loader(*toy.tensors(400)), held_out)
    fitted = figures(trainer.callback_metrics)
    assert untrained["val/score"] < 0.5 < 0.8 < fitted["score"]
    assert figures(toy.trainer().validate(module, held_out, verbose=False)[0]) == fitted
    assert figures(toy.trainer().test(module, held_out, verbose=False)[0]) == fitted


def interrupted_and_whole(toy, folder, build, *, step, **data):
    """The weights after four epochs of three steps, with and without a restart from a checkpoint."""
    when = {"every_n_epochs": 1} if step % 3 == 0 else {"every_n_train_steps": step}
    whole, resumed = build(), build()
    saver = ModelCheckpoint(folder, filename="{step}", save_top_k=-1, **when)
    toy.trainer(max_epochs=4, callbacks=[saver]).fit(whole, toy.data(**data))
    torch.manual_seed(99)
    trainer = toy.trainer(max_epochs=4)
    trainer.fit(resumed, toy.data(**data), ckpt_path=folder / f"step={step}.ckpt", weights_only=True)
    assert trainer.global_step == 12
    return weights(resumed), weights(whole)


@pytest.mark.parametrize(("name", "engine"), [*((name, "native") for name in NAMES), ("sabr", "auto_lirpa")])
def test_two_plus_two_epochs_equal_four(toy, tmp_path, name, engine):
    def build():
        return toy.module(name, toy.network(norm=True), engine=engine)

    assert torch.equal(*interrupted_and_whole(toy, tmp_path, build, step=6))


@pytest.mark.parametrize("step", [3, 4, 5])
def test_resuming_is_exact_at_any_step_with_dropout_and_augmentation(toy, tmp_path, step):
    def build():
        return toy.module("gaussian_noise", toy.network(dropout=True))

    assert torch.equal(*interrupted_and_whole(toy, tmp_path, build, step=step, augment=[{"name": "GaussNoise"}]))


def test_a_checkpoint_holds_the_plain_network_and_its_card(toy, tmp_path, caplog):
    for name, sigma in (("crown_ibp", None), ("gaussian_noise", 0.1)):
        module, trainer = toy.module(name), toy.trainer(max_epochs=1)
        with caplog.at_level(logging.INFO, "robustlit"):
            trainer.fit(module, toy.data())
        trainer.save_checkpoint(tmp_path / "run.ckpt")
        checkpoint = torch.load(tmp_path / "run.ckpt", weights_only=True)
        assert list(checkpoint["state_dict"]) == [f"network.{key}" for key in toy.network().state_dict()]
        card = Card.model_validate(checkpoint["robustlit"])
        assert (card.method, card.threat, card.sigma, card.shape) == (name, toy.threat, sigma, (1, 4, 4))
    assert "native engine" in caplog.text


@pytest.mark.parametrize("cause", ["loss", "gradient"])
def test_nan_stops_training_before_it_reaches_the_weights(toy, cause):
    class Diverging(StandardModule):
        def loss(self, images, labels):
            loss = super().loss(images, labels)
            if self.global_step < 4:
                return loss
            self.good = weights(self)
            return loss + torch.nan if cause == "loss" else (loss - loss.detach()).sqrt()

    module = Diverging(toy.network())
    with pytest.raises(RobustlitError, match=f"{cause} is NaN or infinite at step 4"):
        toy.trainer(max_epochs=3).fit(module, toy.data())
    assert torch.equal(weights(module), module.good)


def test_the_score_is_measured_at_the_full_radius_from_the_start(toy):
    module = toy.module("crown_ibp", threat=toy.threat.at(0.7), warmup=0.99, ramp=0)
    trainer = toy.trainer(max_epochs=1)
    trainer.fit(module, toy.data(train=200))
    assert module.step_threat.eps == 0
    assert figures(trainer.callback_metrics) == {"accuracy": 1, "certified_accuracy": 0, "score": 0} | {
        f"confusion/{cell}": cell == "correct_uncertified" for cell in CELLS
    }


@pytest.mark.parametrize("name", ["group_adversarial", "group_certified"])
def test_a_network_that_never_predicts_a_target_scores_nothing(toy, name):
    module = toy.module(name)
    with torch.no_grad():
        module.network[-1].bias[2:] = -100
    (shares,) = toy.trainer().validate(module, toy.data(), verbose=False)
    assert shares[f"val/{module.scored_by[-1]}"] == 1
    assert shares["val/score"] == 0


def test_training_leaves_the_global_generator_alone_and_wakes_a_loaded_network(toy):
    module = toy.module("gaussian_noise", toy.network(norm=True).eval())
    data, state = toy.data(validation=4), torch.get_rng_state()
    toy.trainer(max_epochs=1).fit(module, data)
    assert torch.equal(torch.get_rng_state(), state)
    assert module.network[1].num_batches_tracked == 3


def test_training_needs_no_validation_images(toy):
    module, trainer = toy.module("standard"), toy.trainer(max_epochs=1)
    data = toy.data()
    data.sets = data.sets._replace(validation=data.sets.validation.subset(slice(0)))
    trainer.fit(module, data)
    assert trainer.global_step == 3 and "val/score" not in trainer.callback_metrics


def test_what_cannot_train_is_refused(toy):
    images, labels = toy.tensors(8)
    with pytest.raises(InputError, match="needs a threat"):
        CrownIbpModule(toy.network())
    with pytest.raises(InputError, match="needs a noise level"):
        GaussianNoiseModule(toy.network())
    with pytest.raises(InputError, match="needs a scenario"):
        GroupAdversarialModule(toy.network(), threat=toy.threat)
    with pytest.raises(InputError, match="takes CrownIbp settings"):
        CrownIbpModule(toy.network(), threat=toy.threat, method=Standard())
    with pytest.raises(InputError, match=r"in \[0, 1\]"):
        toy.trainer(max_epochs=1).fit(toy.module("standard"), loader((images - 0.5) / 0.3, labels))
    with pytest.raises(InputError, match="needs an end"):
        toy.trainer(max_epochs=-1).fit(toy.module("standard"), loader(images, labels))
