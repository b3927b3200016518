"""What to mirror to Weights & Biases."""

from typing import Literal

from pydantic import Field

from robustlit.schema import Schema


class WandbSettings(Schema):
    project: str | None = Field(None, pattern=r"^[^/\\#?%:]{1,128}$")
    """The W&B project. Nothing is logged until one is named."""
    entity: str | None = None
    """The user or team that owns the project."""
    mode: Literal["online", "offline", "off", "disabled"] | None = None
    """Defaults to `WANDB_MODE`, else `online`, which becomes `offline` when there is no key or no network."""
    name: str | None = None
    """The run's display name. Defaults to the name of the run folder."""
    group: str | None = None
    """The W&B group of the run."""
    tags: tuple[str, ...] = ()
    """The run's tags."""
    id: str | None = Field(None, pattern=r"^[\w.-]{1,64}$")
    """The id of the W&B run to attach to, such as the run that trained the checkpoint."""
    images: bool = False
    """Upload the report's sample images, which come from your data."""
    checkpoints: bool = False
    """Upload checkpoints as artifacts."""
    timeout: float = Field(20, gt=0)
    """Seconds to wait for the server at the start, before going offline."""
    upload_timeout: float = Field(120, gt=0)
    """Seconds to wait for the last uploads at the end. What is left stays on disk for `wandb sync`."""
