"""The measures of one evaluation, with every default decided."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustlit.attacks.outside import AUTOATTACK, name_of
from robustlit.errors import InputError
from robustlit.models import import_function
from robustlit.scenario import Game, load_scenario
from robustlit.settings.evaluation import EvaluationSettings
from robustlit.threat import Threat

UNTARGETED = "untargeted"
ORDINARY_GAMES = ("targeted", UNTARGETED)
MAX_PLAYERS = 10**8
"""Over all the trials of a team game, which are held in memory together."""


@dataclass(frozen=True)
class Plan:
    settings: EvaluationSettings
    games: tuple[Game, ...]
    custom_attacks: tuple[Callable[..., Tensor], ...]

    @classmethod
    def of(cls, settings: EvaluationSettings, classes: Sequence[str], attacks: Sequence[Callable[..., Tensor]]) -> Plan:
        if settings.certify.method == "smoothing" and settings.certify.sigma is None:
            raise InputError("certify.method=smoothing needs certify.sigma, as this model does not state its noise")
        scenarios = {scenario.name: scenario for scenario in settings.scenario}
        if scenarios:
            # A group figure says little without the ordinary ones beside it.
            for name in ORDINARY_GAMES:
                if scenarios.setdefault(name, load_scenario(name)).threats:
                    raise InputError(f"scenario: {name!r} is the name of a built-in game; give yours another `name`")
        games = tuple(scenario.resolve(classes) for scenario in scenarios.values())
        for game in games:
            if game.need and (trials := settings.evaluation.trials) > (most := MAX_PLAYERS // int(game.sources.sum())):
                raise InputError(f"evaluation.trials={trials} is past the limit of {most:,} for {game.name}'s team")
        return cls(settings, games, (*map(import_function, settings.attack.custom), *attacks))

    def among(self, competing: Sequence[int] | None) -> Plan:
        """For a set on which only these classes can be answered, so that no other is drawn as a target."""
        if competing is None:
            return self
        games = [
            replace(game, pairs=game.pairs & torch.isin(torch.arange(len(game.pairs)), torch.tensor(competing)))
            if game.draws_target
            else game
            for game in self.games
        ]
        return replace(self, games=tuple(games))

    @property
    def sigma(self) -> float | None:
        return self.settings.sigma

    @property
    def certified_threat(self) -> Threat | None:
        return None if self.settings.certify.method == "none" else self.settings.threat

    @property
    def attacked_threat(self) -> Threat | None:
        threat, attack = self.settings.threat, self.settings.attack
        if threat is None or (attack.suite == "none" and not self.custom_attacks):
            return None
        return threat if attack.eps is None else threat.at(attack.eps)

    @property
    def outside_attacks(self) -> list[str]:
        """The names of the attacks whose points may be thrown out."""
        official = [AUTOATTACK] * (self.settings.attack.suite == AUTOATTACK)
        return list(dict.fromkeys([*official, *map(name_of, self.custom_attacks)]))

    @property
    def measures(self) -> bool:
        """Whether there is more to find than accuracy."""
        return bool(self.certified_threat or self.attacked_threat)

    @property
    def named_games(self) -> tuple[Game, ...]:
        return tuple(game for game in self.games if game.name not in ORDINARY_GAMES)
