"""The measures of one evaluation, with every default decided."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustlit.analysis import Guarded, Stage
from robustlit.attacks.outside import AUTOATTACK, name_of
from robustlit.attacks.stages import Attack
from robustlit.attacks.teams import TeamLosses
from robustlit.errors import InputError
from robustlit.evaluation.results import Verdicts
from robustlit.evaluation.stages import SMOOTHING, Planned, planned_stages
from robustlit.scenario import Game, load_scenario
from robustlit.settings.evaluation import EvaluationSettings
from robustlit.threat import Ball, Threat

UNTARGETED = "untargeted"
ORDINARY_GAMES = ("targeted", UNTARGETED)
MAX_PLAYERS = 10**8
"""Over all the trials of a team game, which are held in memory together."""


@dataclass(frozen=True)
class Plan:
    settings: EvaluationSettings
    games: tuple[Game, ...] = ()
    stages: tuple[Planned, ...] = ()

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
        plan = cls(settings, games, planned_stages(settings, attacks))
        if settings.attack.teams and not (any(game.need for game in games) and plan.attacks):
            raise InputError("attack.teams needs an attack, and a scenario with a team")
        if plan.attacked_threat and plan.outside_attacks:
            Ball.needed(plan.attacked_threat, by=f"attack {plan.outside_attacks[0]}")
        return plan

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
    def provers(self) -> list[Planned]:
        return [stage for stage in self.stages if isinstance(stage, str) or stage.proves]

    @property
    def attacks(self) -> list[Stage]:
        built = (stage for stage in self.stages if isinstance(stage, Stage))
        return [stage for stage in built if not (stage.proves or isinstance(stage, TeamLosses))]

    @property
    def certified_threat(self) -> Threat | None:
        return self.settings.threat if self.provers else None

    @property
    def attacked_threat(self) -> Threat | None:
        threat, eps = self.settings.threat, self.settings.attack.eps
        if threat is None or not self.attacks:
            return None
        return threat if eps is None else threat.at(eps)

    @property
    def is_one_bracket(self) -> bool:
        """Whether proofs and attacks are about the same threat, so that each image is proved, broken or open."""
        return self.certified_threat is not None and self.certified_threat == self.attacked_threat

    def unsettled(self, found: Verdicts) -> NDArray[np.bool_]:
        """Which images are open."""
        return ~found.certified & ~found.broken & self.is_one_bracket

    @property
    def certifier(self) -> str:
        """What proves, in words."""
        if self.sigma or not self.settings.evaluation.stages:
            return SMOOTHING if self.sigma else self.settings.certify.method
        return " + ".join(getattr(stage, "name", str(stage)) for stage in self.provers)

    @property
    def custom_attacks(self) -> list[Callable[..., Tensor]]:
        return [function for stage in self.attacks if isinstance(stage, Attack) for function in stage.custom]

    @property
    def outside_attacks(self) -> list[str]:
        """The names of the attacks whose points may be thrown out."""
        official = [AUTOATTACK for stage in self.attacks if isinstance(stage, Attack) and stage.suite == AUTOATTACK]
        return list(dict.fromkeys([*official, *map(name_of, self.custom_attacks)]))

    @property
    def runs_users_code(self) -> bool:
        return bool(self.custom_attacks) or any(isinstance(stage, Guarded) for stage in self.stages)

    @property
    def measures(self) -> bool:
        """Whether there is more to find than accuracy."""
        return bool(self.certified_threat or self.attacked_threat)

    @property
    def named_games(self) -> tuple[Game, ...]:
        return tuple(game for game in self.games if game.name not in ORDINARY_GAMES)
