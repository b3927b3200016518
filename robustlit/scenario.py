"""The attacker's game: which classes try to pass as which (Lin et al., NDSS 2024)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, StrictInt, StrictStr

from robustlit.errors import InputError, nearest
from robustlit.schema import Schema

if TYPE_CHECKING:
    from torch import Tensor

Classes = Annotated[tuple[StrictInt | StrictStr, ...], Field(min_length=1)]


class Impersonation(Schema):
    sources: Classes
    """The attackers' classes, by index or name."""
    targets: Classes
    """The classes that they win by passing as."""


class Team(Schema):
    need: int = Field(ge=1)
    """How many different targets the team must pass as at once."""
    reuse: bool = False
    """One attacker may play several targets."""
    must_include: tuple[StrictInt | StrictStr, ...] = ()
    """At least one of these targets must be among them."""


class Scenario(Schema):
    """A game as users write it. ``targeted`` and ``untargeted`` need no threats."""

    name: str = Field(pattern=r"^[^/]+$")
    threats: tuple[Impersonation, ...] = ()
    team: Team | None = None

    def resolve(self, classes: Sequence[str]) -> Game:
        """The game over these classes."""
        import torch

        pairs = torch.zeros(len(classes), len(classes), dtype=torch.bool)
        for threat in self.threats:
            targets = [self._index(target, classes) for target in threat.targets]
            for source in threat.sources:
                pairs[self._index(source, classes), targets] = True
        if not self.threats:
            pairs = ~torch.eye(len(classes), dtype=torch.bool)
        team = self.team
        return Game(
            name=self.name,
            pairs=pairs,
            need=team.need if team else None,
            reuse=team.reuse if team else False,
            must_include=tuple(self._index(target, classes) for target in team.must_include) if team else (),
            draws_target=not self.threats and self.name == "targeted",
        )

    def _index(self, reference: int | str, classes: Sequence[str]) -> int:
        if isinstance(reference, int):
            return reference
        if reference not in classes:
            raise InputError(f"scenario {self.name}: no class is called {reference!r}; {nearest(reference, classes)}")
        return classes.index(reference)


@dataclass(frozen=True, eq=False)
class Game:
    """A scenario whose classes are the indices of one model's logits."""

    name: str
    pairs: Tensor
    """(K, K) bool: source ``s`` wins by being classified as ``t``."""
    need: int | None = None
    """The size of the matching that a team needs; None for a lone attacker."""
    reuse: bool = False
    must_include: tuple[int, ...] = ()
    draws_target: bool = False
    """Each image has only one of its targets, drawn at random: ordinary targeted robustness."""

    @property
    def sources(self) -> Tensor:
        return self.pairs.any(dim=1)

    @property
    def targets(self) -> Tensor:
        return self.pairs.any(dim=0)

    def targets_of(self, labels: Tensor, indices: Tensor, *, seed: int) -> Tensor:
        """(N, K) bool: the classes that each image wins by reaching; none if it is not of a source class."""
        import torch

        from robustlit.seeding import Draws

        targets = self.pairs.to(labels.device)[labels]
        if not self.draws_target:
            return targets
        scores = Draws.of(indices, seed, "target", device=torch.device("cpu")).uniform(len(self.pairs))
        drawn = scores.to(labels.device).masked_fill(~targets, -1).argmax(dim=1, keepdim=True)
        return torch.zeros_like(targets).scatter(1, drawn, True) & targets
