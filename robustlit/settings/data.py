"""Where images come from."""

from typing import Any

from pydantic import Field

from robustlit.schema import Schema, Share


class SourceSettings(Schema):
    name: str | None = None
    """A known set; `robustlit list` shows them."""
    root: str = "~/.cache/robustlit"
    """Where known sets are kept."""
    download: bool = False
    """Fetch a known set that is not under `root` yet."""
    path: str | None = None
    """Your own set: an `.npz`, folders of classes, or a CSV of labels."""
    limit: int | None = Field(None, ge=1)
    """Evaluate a seeded sample of this size."""


class DataSettings(SourceSettings):
    batch_size: int = Field(128, ge=1)
    """Training images in a step, on each device."""
    validation: Share = 0.1
    """The share of the training images that is held out to choose the checkpoint."""
    workers: int = Field(0, ge=0)
    """Loader processes for training."""
    augment: tuple[dict[str, Any], ...] = ()
    """An albumentations pipeline for training, such as `[{name: HorizontalFlip, p: 0.5}]`."""


class ShiftSettings(SourceSettings):
    """With neither `name` nor `path`, the shift starts from the clean test set."""

    augment: tuple[dict[str, Any], ...] = ()
    """An albumentations pipeline that is applied to each image."""
    frequencies: dict[str, float] | None = None
    """Relative class frequencies, by class name."""
