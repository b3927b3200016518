"""What a checkpoint holds of a module beside its card and weights, and the arguments that make that module again."""

import warnings
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import nn

from robustlit.errors import InputError
from robustlit.models import Card, load_model
from robustlit.models.card import card_of
from robustlit.plugins.importing import blamed_on
from robustlit.scenario import Game
from robustlit.schema import Schema
from robustlit.settings.certify import BoundsSettings
from robustlit.settings.methods import Method
from robustlit.settings.optimizer import OptimizerSettings

SETUP_KEY = "robustlit_module"

Source = str | Path | IO[bytes]


class Setup(Schema):
    """Untrusted, like the card: ``module`` is compared with the names of classes, and never imported."""

    module: str = ""
    method: dict[str, Any] = {}
    optimizer: OptimizerSettings = OptimizerSettings()
    bounds: BoundsSettings = BoundsSettings()
    game: dict[str, Any] | None = None
    seed: int = 0
    engine: str | None = None

    def arguments(self, card: Card, settings: type[Method], given: dict[str, Any]) -> dict[str, Any]:
        """For a module with these ``settings``. What is ``given`` takes precedence."""
        with blamed_on("the checkpoint's game is damaged"):
            game = Game(**self.game) if self.game else None
        found: dict[str, Any] = {"threat": card.threat, "game": game, "bounds": self.bounds, "seed": self.seed}
        if card.model and card.model.normalisation:
            found["model"] = card.model.model_dump(include={"mean", "std"})
        if "method" not in given:
            stated = {key: value for key, value in self.method.items() if key != "name"}
            # Left open, sigma would follow the threat.
            follows = card.sigma == getattr(given.get("threat", card.threat), "eps", None)
            if "sigma" in settings.model_fields and stated.get("sigma") is None and not follows:
                stated["sigma"] = card.sigma
            method = settings.parse(stated, source="the checkpoint's method")
            found["method"] = method.model_copy(update={"name": card.method})
        if "method" not in given or given["method"].name == card.method:
            found["optimizer"] = self.optimizer
        return found | {"card": card} | given


def read_setup(source: Source, *, weights_only: bool) -> tuple[Card, Setup]:
    if isinstance(source, str | Path):
        content = TorchCheckpointIO().load_checkpoint(source, weights_only=weights_only)
    else:
        content = torch.load(source, map_location="cpu", weights_only=weights_only)
        source.seek(0)
    card = card_of(content, source=str(source))
    if card is None or card.method is None:
        raise InputError(f"{source} was not saved by a RobustModule; robustlit.load_model reads other models")
    return card, Setup.parse(content.get(SETUP_KEY) or _released_setup(card), source=str(source))


def built_in_network(source: Source, card: Card) -> nn.Module:
    if card.model is None or card.model.code:
        raise InputError(f"{source} holds a network of your own, and a checkpoint cannot import code; pass network=")
    if not isinstance(source, str | Path):
        raise InputError("give the checkpoint by its path, or pass network=")
    return load_model(source).network.train()


def _released_setup(card: Card) -> dict[str, Any]:
    """Release 0.1 saved only the card, which has the settings if the command line did the training."""
    found = {key: value for key, value in card.config.items() if key in ("method", "optimizer", "bounds", "seed")}
    if not (isinstance(method := found.get("method"), dict) and method.get("name") == card.method):
        found = {}
        warnings.warn(
            "this checkpoint holds its method's name, threat and sigma, but no other settings; "
            "those that you do not pass take their defaults",
            stacklevel=4,
        )
    if card.scenarios and card.classes:
        found["game"] = asdict(card.scenarios[0].resolve(card.classes))
    return found
