"""What a checkpoint says about itself."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field
from torch import nn

from robustlit.errors import InputError
from robustlit.models.building import behind, normalisation
from robustlit.models.layers import Normalize
from robustlit.models.normalising import NORMALISES_ALREADY, leading_normalisation
from robustlit.scenario import Scenario
from robustlit.schema import Radius, Schema
from robustlit.settings.model import ModelSettings, Shape
from robustlit.threat import Threat

FORMAT = 1
CARD_KEY = "robustlit"
MAX_CARD_VALUES = 500_000
MAX_CARD_DEPTH = 20


class Card(Schema):
    """Saved as primitives under ``checkpoint["robustlit"]``. It is untrusted: nothing it names is ever imported."""

    format: int = FORMAT
    method: str | None = None
    """How the network was trained."""
    threat: Threat | None = None
    sigma: Radius | None = None
    """The noise that it was trained under."""
    scenarios: tuple[Scenario, ...] = ()
    classes: tuple[str, ...] | None = None
    """In the order of the logits."""
    shape: Shape | None = None
    model: ModelSettings | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    """The resolved config of the training run."""


def network_and_card(module: nn.Module) -> tuple[nn.Module, Card]:
    """One of our LightningModules gives its plain network and its card. Any other module is the network."""
    card = getattr(module, "full_card", None)
    return (module.get_submodule("network"), card) if isinstance(card, Card) else (module, Card())


def with_normalisation(
    network: nn.Module, card: Card, model: ModelSettings | Mapping[str, Any] | None
) -> tuple[nn.Module, Card]:
    """From a network that expects the normalisation in ``model`` to one that takes [0, 1], and a card that says so."""
    settings = ModelSettings.parse(model or {}, source="model")
    stated = settings.model_dump(exclude_defaults=True)
    if others := stated.keys() - {"mean", "std"}:
        raise InputError(f"model.{min(others)} does not apply to a network that is already built; give mean and std")
    if not stated:
        return network, card
    # The command line saves a value for each channel. A user's module is made before it has seen any image.
    wanted = normalisation(settings.mean, settings.std, channels=card.shape[0] if card.config and card.shape else None)
    known = card.model or ModelSettings(factory=f"{type(network).__module__}:{type(network).__name__}")
    first = getattr(network, "normalize", None)
    if not (leading_normalisation(network) or (isinstance(first, Normalize) and type(network) is nn.Sequential)):
        network = behind(wanted, network)
    elif not (isinstance(first, Normalize) and wanted.agrees_with(first.mean, first.std)):
        raise InputError(NORMALISES_ALREADY)
    return network, card.model_copy(update={"model": known.model_copy(update=stated)})


def card_of(content: Any, *, source: str) -> Card | None:
    """The card in the content of a file; None if robustlit did not write it."""
    if not isinstance(content, dict) or CARD_KEY not in content:
        return None
    tree = content[CARD_KEY]
    version = tree.get("format") if isinstance(tree, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{source} is damaged: its card has no format version")
    if version > FORMAT:
        raise InputError(
            f"{source} has checkpoint format {version}, and this robustlit reads up to {FORMAT}; upgrade robustlit"
        )
    _refuse_all_but_plain_values(tree, source)
    return Card.parse(tree, source=source)


def _refuse_all_but_plain_values(tree: dict[Any, Any], source: str) -> None:
    """A few pickled bytes can hold a cycle, or one list a billion times over."""
    level: list[Any] = [tree]
    seen = 0
    for _ in range(MAX_CARD_DEPTH):
        below: list[Any] = []
        for node in level:
            if isinstance(node, dict | list | tuple):
                if (seen := seen + len(node)) > MAX_CARD_VALUES:
                    raise InputError(f"the card in {source} has more than the limit of {MAX_CARD_VALUES:,} values")
                below += [*node, *node.values()] if isinstance(node, dict) else node
            elif not isinstance(node, str | int | float | None):
                raise InputError(f"{source} is damaged: its card holds something other than text and numbers")
        if not (level := below):
            return
    raise InputError(f"the card in {source} is nested deeper than the limit of {MAX_CARD_DEPTH} levels")
