"""A trained model, and what is known about it."""

from dataclasses import dataclass

from torch import nn

from robustlit.models.card import Card
from robustlit.settings.model import Frame, Interpolation


@dataclass(frozen=True, eq=False)
class LoadedModel:
    network: nn.Module
    """From [0, 1] images to logits: float32, on the CPU and in eval mode."""
    card: Card
    """With the class names and input shape, wherever the source or the settings give them."""
    sha256: str
    """Of the bytes that were loaded, or of the weights where a library fetched them."""
    step: int | None = None
    resize: int | None = None
    """The shorter side of a clean image before the centre crop."""
    interpolation: Interpolation | None = None
    source: str = ""
    """What was loaded, in full: ``torchvision:resnet50/IMAGENET1K_V2`` for ``torchvision:resnet50``."""
    notes: tuple[str, ...] = ()
    """Choices made in loading that the user should see."""
    frame: Frame | None = None
    """Takes the place of ``resize`` for a model that is not validated with a plain centre crop."""
