"""The attacker's game: which classes try to pass as which (Lin et al., NDSS 2024)."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, StrictStr, model_validator

from robustlit.errors import InputError, nearest
from robustlit.files import read_yaml, shipped
from robustlit.schema import Schema

if TYPE_CHECKING:
    from torch import Tensor

ORDINARY_GAMES = ("targeted", "untargeted")
_NUMERAL = re.compile(r"[0-9]{1,18}")
_RANGE = re.compile(r"([0-9]{1,18}) ?- ?([0-9]{1,18})")
_CELLS_AT_ONCE = 2**24


def _listed(value: Any) -> Any:
    references = value if isinstance(value, list | tuple) else [value]
    for reference in references:
        if isinstance(reference, bool) or not isinstance(reference, int | str):
            raise ValueError(f"expected a class's index or name, not {reference!r}; put such a name in quotes")
    return references


References = Annotated[tuple[StrictInt | StrictStr, ...], BeforeValidator(_listed)]


class Impersonation(Schema):
    sources: References = Field(min_length=1)
    """The attackers' classes, by index, name or a range such as `0-49`."""
    targets: References = Field(min_length=1)
    """The classes that they win by passing as."""


class Team(Schema):
    need: int = Field(ge=1)
    """How many different targets the team must pass as at once."""
    reuse: bool = False
    """One attacker may play several targets."""
    must_include: References = ()
    """At least one of these targets must be among them."""


class Scenario(Schema):
    """A game as users write it. ``targeted`` and ``untargeted`` need no threats."""

    name: str = Field(pattern=r"^[^/]+$")
    description: str = ""
    numbers: Literal["index", "name", "name_or_index"] | None = None
    """What unquoted numbers mean. `name_or_index`: names if each of them names a class, and else indices."""
    threats: tuple[Impersonation, ...] = ()
    team: Team | None = None

    @model_validator(mode="after")
    def _has_threats(self) -> Self:
        if not self.threats and (self.team or self.name not in ORDINARY_GAMES):
            raise ValueError("there are no threats; list some, such as threats: [{sources: [0], targets: [1, 2]}]")
        return self

    def resolve(self, classes: Sequence[str]) -> Game:
        """The game over these classes. One that names them wrongly, or cannot be won, is refused."""
        import torch

        try:
            finder = _ClassFinder(self, classes)
            pairs = torch.full((len(classes), len(classes)), not self.threats).fill_diagonal_(False)
            for threat in self.threats:
                sources, targets = finder.find(threat.sources), finder.find(threat.targets)
                if both := set(sources) & set(targets):
                    raise InputError(f"source {classes[min(both)]!r} is among its own targets")
                pairs[torch.tensor(sources)[:, None], torch.tensor(targets)] = True
            game = Game(
                name=self.name,
                pairs=pairs,
                need=self.team.need if self.team else None,
                reuse=self.team.reuse if self.team else False,
                must_include=tuple(finder.find(self.team.must_include)) if self.team else (),
                draws_target=not self.threats and self.name == "targeted",
                classes=tuple(classes),
            )
            _refuse_unwinnable(game)
        except InputError as error:
            raise InputError(f"scenario {self.name}: {error}") from None
        return game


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
    classes: tuple[str, ...] = ()
    """Their names, for messages."""

    @property
    def sources(self) -> Tensor:
        return self.pairs.any(dim=1)

    @property
    def targets(self) -> Tensor:
        return self.pairs.any(dim=0)

    def check(self, labels: Tensor) -> None:
        """Refuse a test set that lacks a source class, since the figure would be that of an easier game.

        The ordinary games, in which every class attacks every other, take whichever classes there are.
        """
        missing = self.sources.cpu().index_fill(0, labels.cpu().long(), False).nonzero().flatten().tolist()
        ordinary = self.need is None and int(self.pairs.sum()) == len(self.pairs) * (len(self.pairs) - 1)
        if missing and not (ordinary and len(labels)):
            names = ", ".join(repr(self.classes[source] if self.classes else source) for source in missing[:5])
            more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
            raise InputError(
                f"scenario {self.name}: source {names}{more} has no test image among the {len(labels):,} evaluated"
            )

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

    def team_wins(self, reached: Tensor, teams: Tensor) -> Tensor:
        """(T,) bool on the CPU: which teams win.

        ``reached`` is (N, K) bool, the targets of its own that each image can pass as; ``teams`` is (T, S), rows of it.
        """
        import torch

        reached, teams, need = reached.cpu(), teams.cpu(), self.need or 1
        wins = torch.ones(len(teams), dtype=torch.bool)
        if self.must_include:
            # Any one reached target extends to a largest matching, so this condition stands on its own.
            wins = reached[:, list(self.must_include)].any(dim=1)[teams].any(dim=1)
        reached = reached[:, reached.any(dim=0)]
        if reached.shape[1] < need:
            return torch.zeros_like(wins)
        # An attacker with `need` targets always finds a free one, so further ones change nothing.
        reached = reached & (reached.cumsum(dim=1) <= need)
        parts = teams.split(max(1, _CELLS_AT_ONCE // (teams.shape[1] * reached.shape[1])))
        played = [
            reached[part].any(dim=1).sum(dim=1) if self.reuse else _matching_sizes(reached, part) for part in parts
        ]
        return wins & (torch.cat(played) >= need)


def _matching_sizes(reached: Tensor, teams: Tensor) -> Tensor:
    """The largest matching of each team, from one Hopcroft-Karp run on all their graphs side by side."""
    import numpy as np
    import torch
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_bipartite_matching

    (count, size), width = teams.shape, reached.shape[1]
    edges = csr_array(reached.numpy())[teams.flatten().numpy()]
    offsets = np.repeat(np.arange(count, dtype=np.int32) * width, np.diff(edges.indptr[::size]))
    graph = csr_array((edges.data, edges.indices + offsets, edges.indptr), shape=(count * size, count * width))
    return torch.from_numpy(maximum_bipartite_matching(graph, perm_type="column") >= 0).view(count, size).sum(dim=1)


def _refuse_unwinnable(game: Game) -> None:
    if not game.pairs.any():
        raise InputError("it cannot be won with fewer than two classes")
    if game.need is None:
        return
    for target in game.must_include:
        if not game.targets[target]:
            raise InputError(f"must_include lists {game.classes[target]!r}, which is nobody's target")
    team = game.sources.nonzero().T
    most = int(game.targets.sum() if game.reuse else _matching_sizes(game.pairs, team))
    if most < game.need:
        how = "" if game.reuse else ", one each,"
        raise InputError(f"it cannot be won: need is {game.need}, but the sources{how} can play only {most} targets")


class _ClassFinder:
    """Turns what a user wrote into indices, and never guesses between two classes."""

    def __init__(self, scenario: Scenario, classes: Sequence[str]) -> None:
        self.classes = classes
        # YAML reads 007 as 7, so a class named by a numeral is also listed under its value.
        self.named: dict[int | str, list[int]] = defaultdict(list)
        for index, name in enumerate(classes):
            self.named[name].append(index)
            if _NUMERAL.fullmatch(name):
                self.named[int(name)].append(index)
        self.numbers = scenario.numbers
        if self.numbers == "name_or_index":
            written = [item for threat in scenario.threats for item in self._expand(threat.sources + threat.targets)]
            self.numbers = "name" if all(item in self.named for item in written) else "index"

    def find(self, references: Sequence[int | str]) -> list[int]:
        return sorted({self._index(reference) for reference in self._expand(references)})

    def _expand(self, references: Sequence[int | str]) -> list[int | str]:
        expanded: list[int | str] = []
        for reference in dict.fromkeys(references):
            if isinstance(reference, int) or reference in self.named or not (ends := _RANGE.fullmatch(reference)):
                expanded.append(reference)
            elif span := range(int(ends[1]), int(ends[2]) + 1):
                # A longer range than this is sure to hold an unknown class, which is then named.
                expanded.extend(span[: 2 * len(self.classes) + 1])
            else:
                raise InputError(f"the range {reference} runs backwards")
        return expanded

    def _index(self, reference: int | str) -> int:
        named = self.named.get(reference, [])
        if isinstance(reference, int) and self.numbers != "name":
            if 0 <= reference < len(self.classes):
                if self.numbers is None and named and reference not in named:
                    raise InputError(
                        f"{reference} is both the index of class {self.classes[reference]!r} and the name of another; "
                        f'write "{self.classes[named[0]]}" in quotes for the name, or add the line '
                        "'numbers: index' or 'numbers: name' to the scenario"
                    )
                return reference
            if self.numbers == "index" or not named:
                raise InputError(f"there is no class {reference}; the indices run from 0 to {len(self.classes) - 1}")
        if not named:
            raise InputError(f"no class is called {str(reference)!r}; {nearest(str(reference), self.classes)}")
        if len(named) > 1:
            raise InputError(f"classes {named[0]} and {named[1]} are both called {reference!r}; give the index")
        return named[0]


def builtin_scenarios() -> dict[str, str]:
    """The name of each built-in scenario, with a line that describes it."""
    return {name: load_scenario(name).description for name in _builtin_files()}


def load_scenario(name_or_path: str | Path) -> Scenario:
    """A built-in scenario, or the one in a YAML file, whose name defaults to the file's."""
    builtin = _builtin_files()
    path = builtin.get(name_or_path) if isinstance(name_or_path, str) else None
    if path is None:
        path = Path(name_or_path).expanduser()
        if not path.suffix and len(path.parts) <= 1 and not path.is_file():
            word = str(name_or_path)
            raise InputError(f"scenario {word!r} is neither built in nor a file; {nearest(word, builtin)}")
    return Scenario.parse({"name": path.stem, **read_yaml(path)}, source=f"scenario {name_or_path}")


def _builtin_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("scenarios").glob("*.yaml"))}
