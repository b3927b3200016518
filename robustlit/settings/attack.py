"""How hard to attack."""

from typing import Literal

from robustlit.schema import Radius, Schema


class AttackSettings(Schema):
    suite: Literal["none", "fgsm", "pgd", "strong"] = "pgd"
    """`strong` is the worst case, image by image, of APGD, targeted APGD and the gradient-free Square attack."""
    eps: Radius | None = None
    """A radius other than `threat.eps`, to stress a model past its guarantee."""
