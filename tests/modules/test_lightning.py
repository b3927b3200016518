"""What a Lightning user expects of a module: their optimiser, their loaders, predict, and load_from_checkpoint."""

import copy
import math
import sys
from io import BytesIO

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from scipy.stats import norm
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import robustlit
from robustlit.callbacks import EvaluateCheckpoints
from robustlit.certify.lirpa_bridge import installed
from robustlit.errors import InputError
from robustlit.modules import (
    CrownIbpModule,
    GaussianNoiseModule,
    GroupCertifiedModule,
    IbpModule,
    RobustModule,
    StandardModule,
)
from robustlit.modules.restoring import SETUP_KEY
from robustlit.scenario import Scenario
from robustlit.settings.methods import METHODS, CrownIbp, GaussianNoise, Ibp, Method
from robustlit.settings.optimizer import OptimizerSettings
from robustlit.threat import Threat

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

STATED = {"mean": 0.4, "std": 0.25}


def loader(*tensors):
    return DataLoader(TensorDataset(*tensors), batch_size=8)


def as_dicts(images, labels):
    return DataLoader([{"label": y, "image": x} for x, y in zip(images, labels, strict=True)], batch_size=8)


def same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def saved(toy, module, folder):
    (trainer := toy.trainer(max_epochs=1)).fit(module, toy.data())
    trainer.save_checkpoint(folder / "run.ckpt")
    return folder / "run.ckpt"


def rates_of(toy, module, *callbacks, ckpt_path=None, **options):
    """Those of each group at each optimiser step."""
    rates = []

    class Watcher(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            rates.append([group["lr"] for group in optimizer.param_groups])

    trainer = toy.trainer(callbacks=[Watcher(), *callbacks], enable_checkpointing=bool(callbacks), **options)
    trainer.fit(module, toy.data(train=32), ckpt_path=ckpt_path)
    return torch.tensor(rates, dtype=torch.float64)


def cosine(steps):
    return torch.tensor([[0.03 * (1 + math.cos(math.pi * step / steps)) / 2] for step in range(steps)], dtype=float)


class TestOptimisers:
    @pytest.mark.parametrize("accumulated", [1, 2])
    def test_each_step_gets_the_rate_of_its_share_of_the_run(self, toy, accumulated):
        rates = rates_of(toy, toy.module("standard"), max_epochs=3, accumulate_grad_batches=accumulated)
        torch.testing.assert_close(rates, cosine(12 // accumulated))

    @pytest.mark.parametrize("released", [False, True])
    def test_a_run_that_is_resumed_for_longer_joins_the_longer_schedule(self, toy, tmp_path, released):
        rates_of(toy, toy.module("standard"), ModelCheckpoint(tmp_path, filename="run"), max_epochs=1)
        if released:
            content = torch.load(tmp_path / "run.ckpt") | {"lr_schedulers": []}
            del content["optimizer_states"][0]["param_groups"][0]["initial_lr"], content[SETUP_KEY]
            torch.save(content, tmp_path / "run.ckpt")
        rates = rates_of(toy, toy.module("standard"), max_epochs=3, ckpt_path=tmp_path / "run.ckpt")
        torch.testing.assert_close(rates, cosine(12)[4:])

    def test_a_users_groups_and_scheduler_are_left_alone(self, toy):
        class Mine(StandardModule):
            def configure_optimizers(self):
                groups = [{"params": self.network[0].parameters(), "lr": 0}, {"params": self.network[3:].parameters()}]
                optimizer = torch.optim.SGD(groups, lr=0.5)
                return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]

        module = Mine(toy.network())
        assert rates_of(toy, module, max_epochs=2).tolist() == [[0, 0.5]] * 4 + [[0, 0.25]] * 4
        same_weights(module.network[0], toy.network()[0])

    def test_momentum_reaches_the_optimiser(self, toy):
        def defaults(**settings):
            module = StandardModule(toy.network(), optimizer=OptimizerSettings(**settings))
            return module.configure_optimizers()["optimizer"].defaults

        assert [defaults(kind="sgd")["momentum"], defaults(kind="sgd", momentum=0)["momentum"]] == [0.9, 0]
        assert defaults(momentum=0.5)["betas"] == (0.5, 0.999)


class TestLoading:
    @pytest.mark.parametrize("name", METHODS)
    def test_every_method_comes_back_as_it_was(self, toy, tmp_path, name):
        changed = {"sigma": 0.5, "eps_factor": 1.2, "weight": 0.7}
        module = toy.module(name, **{key: changed[key] for key in changed if key in METHODS[name].model_fields})
        module.seed = 7
        loaded = RobustModule.load_from_checkpoint(saved(toy, module, tmp_path), network=toy.network())
        assert type(loaded) is type(module)
        for part in ("method", "threat", "optimizer_settings", "bounds", "seed", "full_card"):
            assert getattr(loaded, part) == getattr(module, part)
        assert torch.equal(loaded.game.pairs, toy.game.pairs)
        same_weights(loaded, module)

    def test_a_class_that_sets_its_own_threat_does_not_come_back_at_its_default(self, toy, tmp_path):
        class Own(IbpModule):
            def __init__(self, eps=0.1):
                super().__init__(toy.network(), threat=Threat(eps=eps))

        path = saved(toy, Own(0.2), tmp_path)
        assert Own.load_from_checkpoint(path, eps=0.2).threat.eps == 0.2
        with pytest.raises(InputError, match="sets its own threat"):
            Own.load_from_checkpoint(path)

    def test_sigma_does_not_follow_another_threat(self, toy, tmp_path):
        file = BytesIO(saved(toy, toy.module("gaussian_noise"), tmp_path).read_bytes())
        loaded = GaussianNoiseModule.load_from_checkpoint(file, network=toy.network(), threat=Threat(eps=0.3))
        assert (loaded.sigma, loaded.threat.eps) == (0.1, 0.3)

    @pytest.mark.parametrize("threat", [None, Threat(eps=0.1)])
    def test_a_released_checkpoint_from_a_users_trainer_keeps_its_sigma(self, toy, tmp_path, threat):
        path = saved(toy, toy.module("gaussian_noise", threat=threat, sigma=0.5), tmp_path)
        torch.save({key: value for key, value in torch.load(path).items() if key != SETUP_KEY}, path)
        with pytest.warns(UserWarning, match="no other settings"):
            loaded = RobustModule.load_from_checkpoint(path, network=toy.network())
        assert (loaded.method, loaded.threat) == (GaussianNoise(sigma=0.5), threat)

    def test_the_wrong_class_is_refused_unless_it_brings_its_method(self, toy, tmp_path):
        path = saved(toy, trained := toy.module("gaussian_noise"), tmp_path)
        with pytest.raises(InputError, match="trained by GaussianNoiseModule, not IbpModule"):
            IbpModule.load_from_checkpoint(path, network=toy.network())
        with pytest.raises(InputError, match="must be a method's settings"):
            GaussianNoiseModule.load_from_checkpoint(path, network=toy.network(), method=None)
        with pytest.raises(InputError, match="pass network="):
            GaussianNoiseModule.load_from_checkpoint(path)
        tuned = IbpModule.load_from_checkpoint(
            path, network=toy.network(), method=Ibp(), optimizer=OptimizerSettings(lr=1e-9)
        )
        toy.trainer(max_epochs=1).fit(tuned, toy.data())
        assert tuned.full_card.sigma is None
        torch.testing.assert_close(tuned.state_dict(), trained.state_dict())  # and not initialised anew

    def test_a_users_method_needs_its_class_and_nothing_is_imported(self, toy, tmp_path, monkeypatch):
        class Scale(Method):
            factor: float = 1

        class Scaled(RobustModule[Scale]):
            def loss(self, images, labels):
                return self.method.factor * nn.functional.cross_entropy(self.network(images), labels)

        path = saved(toy, Scaled(toy.network(), method=Scale(factor=3)), tmp_path)
        (tmp_path / "named.py").write_text("def make(): ...")
        monkeypatch.syspath_prepend(tmp_path)
        torch.save(torch.load(path) | {"hyper_parameters": {"_instantiator": "named.make"}}, path)
        assert Scaled.load_from_checkpoint(path, network=toy.network()).method == Scale(name="Scaled", factor=3)
        assert "named" not in sys.modules
        with pytest.raises(InputError, match="trained by Scaled, not RobustModule"):
            RobustModule.load_from_checkpoint(path, network=toy.network())


class TestBatches:
    def test_dicts_train_and_score_as_tuples_do(self, toy):
        modules, scores = [toy.module("crown_ibp_decoys", decoys=[{"name": "VerticalFlip"}]) for _ in range(2)], []
        for module, kind in zip(modules, (loader, as_dicts), strict=True):
            data, trainer = kind(*toy.tensors(40)), toy.trainer(max_epochs=2)
            trainer.fit(module, data, data)
            scores.append([run(module, data, verbose=False) for run in (trainer.validate, trainer.test)])
        same_weights(*modules)
        assert scores[0] == scores[1]

    def test_predict_gives_logits_with_or_without_labels(self, toy):
        module, (images, labels) = toy.module("ibp"), toy.tensors(20)
        unlabelled = [DataLoader(data, 8) for data in (images, [{"pixel_values": image} for image in images])]
        for data in (loader(images, labels), loader(images), as_dicts(images, labels), *unlabelled):
            torch.testing.assert_close(torch.cat(toy.trainer().predict(module, data)), module.network(images))

    def test_a_noise_trained_module_predicts_the_smoothed_classifiers_votes(self, toy):
        network = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
        module, (images, _) = toy.module("gaussian_noise", network, sigma=0.3), toy.tensors(40)
        votes, regrouped = (torch.cat(toy.trainer().predict(module, DataLoader(images, size))) for size in (40, 7))
        distances = network(images).diff()[:, 0] / network[1].weight.diff(dim=0).norm()
        assert votes[:, 1].numpy() == pytest.approx(norm.cdf(distances.detach() / 0.3), abs=0.17)
        assert torch.equal(votes, regrouped) and torch.allclose(votes.sum(dim=1), torch.tensor(1.0))


class TestNormalisedLoaders:
    @pytest.fixture
    def data(self, toy):
        images, labels = toy.tensors(48)
        images = (images * 255).round() / 255
        return images, (images - 0.4) / 0.25, labels

    def test_they_train_score_and_load_as_plain_ones_do(self, toy, data, tmp_path):
        plain, normalised, labels = data
        modules, figures = [IbpModule(toy.network(), threat=toy.threat, model=STATED) for _ in range(2)], []
        for module, first, second in zip(modules, (plain, normalised), (normalised, plain), strict=True):
            (trainer := toy.trainer(max_epochs=3)).fit(module, loader(first, labels), loader(second, labels))
            figures.append(trainer.callback_metrics)
        same_weights(*modules)
        assert figures[0] == figures[1]

        trainer.save_checkpoint(tmp_path / "run.ckpt")
        expected = module.network.body(normalised)
        for network in (toy.network(), module.network):
            loaded = IbpModule.load_from_checkpoint(tmp_path / "run.ckpt", network=network)
            torch.testing.assert_close(torch.cat(toy.trainer().predict(loaded, loader(normalised))), expected)

    def test_a_checkpoint_is_not_read_under_another_normalisation(self, toy, tmp_path):
        path, other = saved(toy, StandardModule(toy.network(), model=STATED), tmp_path), {"mean": 0.4, "std": 0.5}
        with pytest.raises(InputError, match="another normalisation"):
            RobustModule.load_from_checkpoint(path, network=toy.network(), model=other)
        with pytest.raises(InputError, match="another normalisation"):
            toy.trainer(max_epochs=2).fit(StandardModule(toy.network(), model=other), toy.data(), ckpt_path=path)

    def test_one_number_for_three_channels_loads_again(self, toy, data, tmp_path):
        network, colour = nn.Sequential(nn.Flatten(), nn.Linear(48, 4)), data[1].repeat(1, 3, 1, 1)
        (trainer := toy.trainer(max_epochs=1)).fit(StandardModule(network, model=STATED), loader(colour, data[2]))
        trainer.save_checkpoint(tmp_path / "run.ckpt")
        loaded = RobustModule.load_from_checkpoint(tmp_path / "run.ckpt", network=network)
        torch.testing.assert_close(loaded(colour * 0.25 + 0.4), network(colour))

    def test_evaluations_know_the_normalisation_from_the_module(self, toy, data, tmp_path):
        (plain, normalised, labels), options = data, {"attack": "fgsm", "threat": {"eps": 0.15}}
        module = StandardModule(toy.network(), model=STATED, optimizer=OptimizerSettings(lr=0.03))
        curves = EvaluateCheckpoints(data[1:], **options)
        trainer = toy.trainer(max_epochs=4, callbacks=[curves, ModelCheckpoint(tmp_path)])
        trainer.fit(module, loader(normalised, labels))
        expected = robustlit.evaluate(module.network, (plain, labels), **options).metrics
        assert 0 < expected["clean/certified_accuracy"].value < 1
        assert robustlit.evaluate(module, loader(normalised, labels), **options).metrics == expected
        assert curves.history[-1].metrics["clean/certified_accuracy"] == expected["clean/certified_accuracy"]
        with pytest.raises(InputError, match="normalised=True or False"):
            robustlit.evaluate(module, (0.2 + 0.6 * torch.rand(8, 1, 4, 4), labels[:8]))

    def test_one_that_is_not_stated_is_refused_at_any_batch_with_the_way_out(self, toy, data):
        plain, normalised, labels = data
        late = loader(torch.cat([plain, normalised]), labels.repeat(2))
        with pytest.raises(InputError, match=r'model=\{"mean"'):
            toy.trainer(max_epochs=1).fit(StandardModule(toy.network()), late)
        with pytest.raises(InputError, match="taken to be in"):
            toy.trainer(max_epochs=1).fit(StandardModule(toy.network(), model=STATED), late)

    def test_one_that_could_be_either_must_be_stated(self, toy):
        images, network = 0.2 + 0.6 * torch.rand(8, 1, 4, 4), toy.network()
        with pytest.raises(InputError, match="normalised=True or False"):
            toy.trainer().predict(StandardModule(network, model=STATED), loader(images))
        for normalised, inputs in ((True, images), (False, (images - 0.4) / 0.25)):
            module = StandardModule(network, model=STATED, normalised=normalised)
            torch.testing.assert_close(toy.trainer().predict(module, loader(images))[0], network(inputs))

    def test_a_network_is_never_normalised_twice(self, toy):
        network = StandardModule(toy.network(), model=STATED).network
        assert StandardModule(network, model=STATED).network is network
        with pytest.raises(InputError, match="normalises already"):
            StandardModule(network, model={"mean": 0.5, "std": 0.25})
        (hidden := toy.network()).register_forward_pre_hook(lambda _, inputs: (inputs[0] - 0.4) / 0.25)
        with pytest.raises(InputError, match="normalises already"):
            toy.trainer(max_epochs=1).fit(StandardModule(hidden, model=STATED), toy.data())
        for stage in (toy.trainer().validate, toy.trainer().predict, robustlit.evaluate):
            with pytest.raises(InputError, match="normalises already"):
                stage(StandardModule(hidden, model=STATED), loader(torch.rand(8, 1, 4, 4).round(), torch.arange(8) % 4))
        with pytest.raises(InputError, match=r"model\.resize does not apply"):
            StandardModule(toy.network(), model={"resize": 4})


class TestValidationFigures:
    @pytest.fixture
    def linear(self, toy):
        """A linear model, its images, and the least margins z[i] - z[j] over the ball, which are exact."""
        network, images = nn.Sequential(nn.Flatten(), nn.Linear(16, 4)), 0.1 + 0.8 * torch.rand(60, 1, 4, 4)
        with torch.no_grad():
            network[1].bias -= network(images).mean(dim=0)
            logits, weight = network(images), network[1].weight
            least = logits[:, :, None] - logits[:, None] - 0.02 * (weight[:, None] - weight).abs().sum(dim=-1)
        return network, images, logits, least + torch.eye(4)

    def test_counts_stay_exact_in_a_trainer_of_sixteen_bits(self, toy):
        network = nn.Sequential(nn.Flatten(), nn.Linear(1, 2))
        network[1].bias.data = torch.tensor([9.0, 0.0])
        images = DataLoader(TensorDataset(torch.zeros(1000, 1, 1, 1), (torch.arange(1000) % 10 < 3).long()), 7)
        (found,) = toy.trainer(precision="bf16-true").validate(StandardModule(network), images, verbose=False)
        assert found["val/accuracy"] == pytest.approx(0.7)

    def test_labels_that_would_broadcast_are_refused(self, toy):
        images, labels = toy.tensors(8)
        with pytest.raises(InputError, match=r"needs \(N,\) labels"):
            toy.trainer().validate(StandardModule(toy.network()), loader(images, labels[:, None]))

    @pytest.mark.parametrize(
        ("members", "message"),
        [
            ({"measures": ("sure",), "measure": lambda _, batch, correct: {"sure": correct}}, "'accuracy' is missing"),
            ({"measures": ("sure",)}, "'sure' is missing"),
            ({"scored_by": ("sure",)}, "scored_by names 'sure'"),
        ],
    )
    def test_a_users_measures_must_be_the_ones_that_it_names(self, toy, members, message):
        with pytest.raises(InputError, match=message):
            toy.trainer().validate(type("Own", (StandardModule,), members)(toy.network()), toy.data())

    def test_the_four_cells_are_about_the_networks_own_prediction(self, toy, linear):
        (network, images, logits, least), labels = linear, torch.arange(60) % 4
        module = CrownIbpModule(network, threat=Threat(eps=0.02), bounds=toy.module("ibp").bounds)
        (found,) = toy.trainer().validate(module, loader(images, labels), verbose=False)
        right, proved = logits.argmax(dim=1) == labels, (least > 0).all(dim=2).any(dim=1)
        for row, correct in (("correct", right), ("incorrect", ~right)):
            for column, certified in (("certified", proved), ("uncertified", ~proved)):
                assert 0 < found[f"val/confusion/{row}_{column}"] == (correct & certified).float().mean()
        assert found["val/certified_accuracy"] == found["val/score"] == (right & proved).float().mean()

    def test_a_game_counts_the_images_of_every_loader_against_a_lone_attacker(self, toy, linear):
        network, images, logits, least = linear
        game = Scenario(name="pair", threats=[{"sources": [0, 1], "targets": [2, 3]}], team={"need": 2}).resolve("abcd")
        module = GroupCertifiedModule(network, threat=Threat(eps=0.02), game=game)
        halves = [loader(half, torch.zeros(30, dtype=torch.long)) for half in images.split(30)]
        found = toy.trainer().validate(module, halves, verbose=False)[0]
        held = (least[torch.arange(60), logits[:, :2].argmax(dim=1), 2:] > 0).all(dim=1)
        assert 0 < found["val/group_certified"] == held.float().mean() < 1


@pytest.mark.parametrize("name", [name for name in METHODS if "ibp" in name or name in ("dual", "sabr")])
def test_only_crown_ibp_trains_through_auto_lirpa_by_default(toy, name):
    if not installed():
        pytest.skip("auto_LiRPA is not installed")
    engine = toy.module(name, engine="auto").engine(torch.rand(2, 1, 4, 4))
    assert engine.name == ("auto_lirpa" if name == CrownIbp().name else "native")


def test_a_trained_module_can_be_copied_and_the_copy_trains_its_own_weights(toy):
    toy.trainer(max_epochs=1).fit(module := toy.module("ibp"), toy.data())
    twin = copy.deepcopy(module)
    for one in (twin, module):
        toy.trainer(max_epochs=1).fit(one, toy.data())
    same_weights(twin, module)
