"""How hard to attack."""

from typing import Literal

from pydantic import Field

from robustlit.plugins import Named
from robustlit.schema import Radius, Schema

TeamStrategy = Literal["random", "prior", "md_before", "md_after", "prior_md_before", "prior_md_after"]


class AttackSettings(Schema):
    suite: Literal["none", "fgsm", "pgd", "strong", "autoattack"] = "pgd"
    """`strong` is the worst case, image by image, of APGD, targeted APGD and the gradient-free Square attack.
    `autoattack` is the official AutoAttack, from the extra of that name."""
    eps: Radius | None = None
    """A radius other than `threat.eps`, to stress a model past its guarantee."""
    steps: int | None = Field(None, ge=1, le=100_000)
    """Gradient steps in one search: 30 for `pgd` and 100 for `strong` unless set."""
    restarts: int = Field(1, ge=1, le=10_000)
    """How many times the gradient searches run, each from new random starts, on what is still standing."""
    queries: int | None = Field(None, ge=0, le=10_000_000)
    """The most queries of the Square attack for an image: 1,000 for `pgd` and 5,000 for `strong` unless set."""
    draws: int = Field(8, ge=1, le=1024)
    """Draws of noise behind each gradient of a smoothed or otherwise random model."""
    escalate: bool = True
    """With `pgd`, try stronger searches on a sample of the survivors, and `strong` on all if enough of it falls."""
    custom: tuple[str | Named, ...] = ()
    """Your own attacks, each `file.py:Name`, or a group of that `name` and its settings. They join the worst case."""
    teams: tuple[TeamStrategy, ...] = ()
    """Orders in which a team may try its pairs. Each gives a figure: the attempts that a win takes."""
    save: bool = False
    """Save the adversarial examples in the run folder."""
