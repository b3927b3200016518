import numpy as np
import pytest
import torch
from torch import nn

robustml = pytest.importorskip("robustml")

from robustlit.attacks import Victim, attack  # noqa: E402
from robustlit.attacks.robustml import OtherDataset, RobustmlAttack, RobustmlModel, from_robustml  # noqa: E402
from robustlit.errors import InputError  # noqa: E402
from robustlit.models import Card, build_network  # noqa: E402
from robustlit.settings.attack import AttackSettings  # noqa: E402
from robustlit.settings.model import ModelSettings  # noqa: E402
from robustlit.threat import Threat  # noqa: E402

THREAT = Threat(eps=0.05)


class Provider(robustml.provider.Provider):
    def __init__(self, batch):
        self.batch = batch

    def provides(self, dataset):
        return dataset.shape == (4, 4)

    def __len__(self):
        return len(self.batch.labels)

    def __getitem__(self, index):
        return self.batch.images[index, 0].double().numpy(), int(self.batch.labels[index])


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("threat", [THREAT, Threat(norm="l2", eps=0.17)], ids=str)
def test_robustml_scores_our_attack_at_the_exact_rate(linear, worst_margin, threat, targeted):
    problem = linear(2, count=12, spread=0.6)
    model = RobustmlModel(problem.network, OtherDataset((4, 4), 2), threat, targeted=targeted)
    adversary = RobustmlAttack(model, AttackSettings(steps=10))
    rate = robustml.evaluate.evaluate(model, adversary, Provider(problem.batch), 0, 12, deterministic=True)
    assert 0 < rate < 1
    assert rate == pytest.approx((worst_margin(problem, threat) < 0).float().mean())


def test_colour_images_are_channels_last():
    brightest_channel = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = RobustmlModel(brightest_channel, OtherDataset((2, 5, 3), 3), Threat(eps=0.1), targeted=True)
    image = np.broadcast_to([0.5, 0.4, 0.55], (2, 5, 3))
    assert model.classify(image) == 2
    assert RobustmlAttack(model).run(image, 2, 1).mean(axis=(0, 1)).argmax() == 1
    with pytest.raises(InputError, match="shape"):
        model.classify(image.transpose(2, 0, 1))


def test_a_checkpoint_brings_its_data_set_and_threat(tmp_path):
    settings, shape = ModelSettings(name="mlp"), (1, 28, 28)
    network = build_network(settings, shape=shape, classes=10).eval()
    card = Card(
        threat=THREAT, classes=tuple("0123456789"), shape=shape, model=settings, config={"data": {"name": "mnist"}}
    )
    weights = {f"network.{name}": value for name, value in network.state_dict().items()}
    torch.save({"state_dict": weights, "robustlit": card.model_dump(mode="json")}, tmp_path / "model.ckpt")
    model, image = RobustmlModel.load(tmp_path / "model.ckpt"), torch.rand(1, *shape)
    assert isinstance(model.dataset, robustml.dataset.MNIST)
    assert (model.threat_model.p, model.threat_model.epsilon) == (np.inf, 0.05)
    assert model.classify(image[0, 0].numpy()) == network(image).argmax()


class Corner(robustml.attack.Attack):
    """The exact attack on one pair of classes of a linear model."""

    def __init__(self, model):
        self.weight, self.eps = model.network[1].weight.detach().numpy(), model.threat_model.epsilon

    def run(self, x, y, target):
        slope = self.weight[1 - y if target is None else target] - self.weight[y]
        return np.clip(x + self.eps * np.sign(slope).reshape(4, 4), 0, 1)


def run(problem, adversary, wins):
    victim, settings = Victim(problem.network), AttackSettings(suite="none")
    return attack(victim, problem.batch, wins, THREAT, settings, seed=0, custom=[from_robustml(adversary)])


def test_a_robustml_attack_joins_the_worst_case(linear, worst_margin):
    problem = linear(2)
    for adversary in (Corner, Corner(RobustmlModel(problem.network, OtherDataset((4, 4), 2), THREAT))):
        outcome = run(problem, adversary, problem.wins)
        assert torch.equal(outcome.won, worst_margin(problem, THREAT) < 0)
        assert set(outcome.by) == {"", "Corner"}


def test_a_robustml_attack_gets_a_groups_targets_one_by_one(linear):
    problem = linear(5)
    wins = problem.wins & (torch.arange(5) < 3)
    outcome = run(problem, Corner, wins)
    assert len(outcome.prediction[outcome.won].unique()) == 3
    assert wins[outcome.won, outcome.prediction[outcome.won]].all()


@pytest.mark.parametrize("group", [False, True])
def test_a_robustml_attack_that_leaves_the_ball_is_refused(linear, group):
    class Wild(Corner):
        def run(self, x, y, target):
            return x if target == 2 else 1 - x

    problem = linear(5)
    with pytest.raises(InputError, match="Wild gave points"):
        run(problem, Wild, problem.wins & (torch.arange(5) < 3) if group else problem.wins)
