"""How the weights are updated."""

from typing import Literal

from pydantic import Field

from robustlit.schema import Schema


class OptimizerSettings(Schema):
    """A field that is left at None takes the training method's own default."""

    kind: Literal["adam", "adamw", "sgd"] | None = None
    """`adam` by default."""
    lr: float | None = Field(None, gt=0)
    """The highest learning rate."""
    momentum: float | None = Field(None, ge=0, lt=1)
    """The momentum of `sgd`, or Adam's first beta; 0.9 by default."""
    weight_decay: float | None = Field(None, ge=0)
    """Decoupled under `adamw`, and else an L2 penalty."""
    schedule: Literal["constant", "cosine", "late_cosine", "step"] | None = None
    """`late_cosine` holds the rate until the radius is full; `step` divides it by 5 at 75% and 90% of the run."""
    clip: float | None = Field(None, ge=0)
    """The largest L2 norm of the gradient; 0 for no limit."""
