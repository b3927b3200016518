"""The robustml API, which robust-ml.org asks of defences and analyses. Its images are NumPy, channels last."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustlit.attacks.api import attack, mistakes, predict
from robustlit.attacks.outside import CustomAttack, name_of
from robustlit.data.imageset import Batch
from robustlit.errors import InputError, nearest
from robustlit.models.classifier import Classifier
from robustlit.modes import device_of
from robustlit.settings.attack import AttackSettings
from robustlit.settings.model import ModelSettings
from robustlit.threat import Ball, Threat

try:
    import robustml
except ImportError as error:
    raise InputError("this needs robustml, without its stale pins: pip install --no-deps robustml") from error

_DATASETS = {
    "mnist": robustml.dataset.MNIST,
    "fashion_mnist": robustml.dataset.FMNIST,
    "cifar10": robustml.dataset.CIFAR10,
    "gtsrb": robustml.dataset.GTS,
    "imagenet": lambda: robustml.dataset.ImageNet((224, 224, 3)),
}


@dataclass
class OtherDataset(robustml.dataset.Dataset):
    """A set that robustml has no name for. ``shape`` is (H, W) or (H, W, C), and ``labels`` the number of classes."""

    shape: tuple[int, ...] = ()
    labels: int = 0


class RobustmlModel(robustml.model.Model):
    """A network with its data set (a robustml one, or its name here) and threat. With ``sigma``, it is smoothed."""

    dataset: Any = None
    threat_model: Any = None

    def __init__(
        self, network: nn.Module, dataset: Any, threat: Threat, *, targeted: bool = False, sigma: float = 0.0
    ) -> None:
        if isinstance(dataset, str) and dataset not in _DATASETS:
            raise InputError(f"robustml has no data set called {dataset!r}; {nearest(dataset, _DATASETS)}")
        if not threat.clip:
            raise InputError("robustml's threat models keep images in [0, 1], so threat.clip must be true")
        self.network, self.threat = network, threat
        self.victim = Classifier(network, sigma)
        self.dataset = _DATASETS[dataset]() if isinstance(dataset, str) else dataset
        ball = getattr(robustml.threat_model, Ball.needed(threat, by="robustml").symbol)
        self.threat_model = ball(threat.eps, targeted=targeted)

    @classmethod
    def load(
        cls,
        source: str | Path,
        settings: ModelSettings | None = None,
        *,
        dataset: Any = None,
        threat: Threat | None = None,
        targeted: bool = False,
    ) -> RobustmlModel:
        """Any model that ``robustlit evaluate`` takes. The data set and threat default to a checkpoint's own."""
        from robustlit.models import load_model

        loaded = load_model(source, settings or ModelSettings())
        card = loaded.card
        if (threat := threat or card.threat) is None:
            raise InputError(f"{source} names no threat; pass one")
        if dataset is None:
            if card.shape is None or card.classes is None:
                raise InputError(f"{source} does not describe its data; pass dataset")
            data = card.config.get("data")
            name = data.get("name") if isinstance(data, dict) else None
            dataset = _dataset_for(card.shape, len(card.classes), [key for key in _DATASETS if key == name])
        return cls(loaded.network, dataset, threat, targeted=targeted, sigma=card.sigma or 0.0)

    def classify(self, x: np.ndarray) -> int:
        """The class; -1 if a smoothed model abstains, which robustml's ``evaluate`` scores as a mistake."""
        return int(predict(self.victim, self.batch_of(x), seed=0))

    def batch_of(self, x: np.ndarray, label: int = 0) -> Batch:
        """One robustml image as a batch on the network's device. Its bytes seed what is random about it."""
        shape = tuple(self.dataset.shape)
        if np.shape(x) != shape:
            raise InputError(f"this model takes images of shape {shape}, not {np.shape(x)}")
        pixels = np.array(np.atleast_3d(x).transpose(2, 0, 1), dtype=np.float32, order="C")
        index = int.from_bytes(blake2b(pixels.tobytes(), digest_size=7).digest())
        batch = Batch(torch.from_numpy(pixels)[None], torch.tensor([int(label)]), torch.tensor([index]))
        return batch.to(device_of(self.network))


class RobustmlAttack(robustml.attack.Attack):
    """One of our suites, ``strong`` by default, as a robustml attack. It returns the image itself where it fails."""

    def __init__(self, model: RobustmlModel, settings: AttackSettings | None = None, *, seed: int = 0) -> None:
        self.model, self.seed = model, seed
        self.settings = settings or AttackSettings(suite="strong")

    def run(self, x: np.ndarray, y: int, target: int | None) -> np.ndarray:
        batch, classes = self.model.batch_of(x, y), self.model.dataset.labels
        wins = mistakes(batch.labels, classes) if target is None else ~mistakes(torch.tensor([int(target)]), classes)
        outcome = attack(self.model.victim, batch, wins, self.model.threat, self.settings, seed=self.seed)
        return _channels_last(outcome.examples[0]).reshape(x.shape).astype(x.dtype)


def from_robustml(make: Callable[[RobustmlModel], Any] | Any) -> CustomAttack:
    """A robustml attack, or a callable that builds one from a ``RobustmlModel``, as a ``custom`` attack.

    It runs untargeted where any mistake wins, and otherwise on each target in turn until one is reached.
    """

    def run(network: nn.Module, images: Tensor, labels: Tensor, wins: Tensor, threat: Threat) -> Tensor:
        dataset = _dataset_for(tuple(images.shape[1:]), wins.shape[1], list(_DATASETS))
        examples, any_mistake = images.clone(), (wins == mistakes(labels, wins.shape[1])).all(dim=1)
        for untargeted in any_mistake.unique().tolist():
            model = RobustmlModel(network, dataset, threat.model_copy(update={"clip": True}), targeted=not untargeted)
            adversary = make if hasattr(make, "run") and not isinstance(make, type) else make(model)
            for row in (any_mistake == untargeted).nonzero()[:, 0].tolist():
                x = _channels_last(images[row]).reshape(dataset.shape)
                for target in [None] if untargeted else wins[row].nonzero()[:, 0].tolist():
                    example = adversary.run(x.copy(), int(labels[row]), target)
                    if np.shape(example) != x.shape:
                        raise InputError(f"a robustml attack must return shape {x.shape}, not {np.shape(example)}")
                    legal = model.threat_model.check(x, example)
                    won = legal and not untargeted and wins[row, model.classify(example)]
                    if won or not legal or untargeted:  # a later miss must not hide a point that is thrown out
                        examples[row] = model.batch_of(example).images[0]
                    if won:
                        break
        return examples

    run.__name__ = name_of(make)
    return run


def _channels_last(image: Tensor) -> np.ndarray:
    return image.permute(1, 2, 0).contiguous().cpu().numpy()


def _dataset_for(shape: tuple[int, ...], classes: int, candidates: list[str]) -> Any:
    """The first of the named sets that has this (C, H, W) and number of classes, or else a nameless one."""
    channels, *size = shape
    layout = (*size, channels) if channels > 1 else tuple(size)
    for name in candidates:
        dataset = robustml.dataset.ImageNet(layout) if name == "imagenet" and channels == 3 else _DATASETS[name]()
        if (dataset.shape, dataset.labels) == (layout, classes):
            return dataset
    return OtherDataset(layout, classes)
