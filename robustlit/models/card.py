"""What a checkpoint says about itself."""

from typing import Any

from pydantic import Field

from robustlit.scenario import Scenario
from robustlit.schema import Radius, Schema
from robustlit.settings.model import ModelSettings, Shape
from robustlit.threat import Threat

FORMAT = 1
CARD_KEY = "robustlit"


class Card(Schema):
    """Saved as primitives under ``checkpoint["robustlit"]``. It is untrusted: nothing that it names is ever imported."""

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
