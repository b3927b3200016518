"""Searches as stages. Each function here is a name in ``evaluation.stages``, and its parameters are the settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt

from robustlit.analysis import Record, Stage
from robustlit.attacks import gradient, losses
from robustlit.attacks.ledger import Ledger
from robustlit.attacks.outside import AUTOATTACK, CustomAttack, name_of, run_autoattack, run_custom
from robustlit.attacks.suites import descend, one_by_one, run_fgsm, run_pgd, run_square, run_strong, run_trial
from robustlit.seeding import Draws
from robustlit.settings.attack import AttackSettings

SearchName = Literal["fgsm", "pgd", "apgd"]
LossName = Literal["ce", "dlr", "margin", "md", "mdmax", "mdmul"]

SUITES: dict[str, Callable[[Ledger, AttackSettings], None]] = {
    "none": lambda ledger, settings: None,
    "fgsm": run_fgsm,
    "pgd": run_pgd,
    "strong": run_strong,
    "autoattack": run_autoattack,
}


@dataclass(frozen=True)
class Attack(Stage):
    """Follows a plan of searches for each goal in turn."""

    title: str
    plan: Callable[[Ledger], None]
    draws: int = 8
    suite: str = ""
    custom: Sequence[CustomAttack] = ()

    @property
    def name(self) -> str:
        return self.title

    @property
    def is_outside(self) -> bool:
        return self.suite == AUTOATTACK if self.suite else bool(self.custom)

    def run(self, record: Record) -> None:
        for goal in record.goals:
            if goal.every_pair:  # an image that nothing has moved so far is not searched pair by pair
                goal = goal._replace(classes=goal.classes & record.moved[:, None])
            if (record.unmet(goal) & ~record.ruled_out).any():
                self.pursue(Ledger(record, goal, draws=self.draws))

    def pursue(self, ledger: Ledger) -> None:
        ledger.try_images()
        if ledger.threat.eps > 0:
            self.plan(ledger)
        ledger.close()


def suite(settings: AttackSettings, custom: Sequence[CustomAttack] = ()) -> Attack:
    """``settings.suite``, and then the user's own attacks."""
    plan = partial(_run_suite, settings, custom)  # no closure, since ddp_spawn pickles it
    return Attack(settings.suite, plan, settings.draws, settings.suite, custom)


def _run_suite(settings: AttackSettings, custom: Sequence[CustomAttack], ledger: Ledger) -> None:
    SUITES[settings.suite](ledger, settings)
    run_custom(ledger, custom, settings)


def customs(settings: AttackSettings, custom: Sequence[CustomAttack]) -> Attack:
    """The user's own attacks alone."""
    title = " + ".join(f"custom {name_of(function)}" for function in custom)
    return Attack(title, lambda ledger: run_custom(ledger, custom, settings), settings.draws, custom=custom)


def trial(settings: AttackSettings) -> Attack:
    """A taste of ``strong``, for images that ``pgd`` has left standing."""
    return Attack("trial", lambda ledger: run_trial(ledger, settings), settings.draws)


def square(*, queries: NonNegativeInt = 5000) -> Attack:
    """The gradient-free Square attack."""
    return Attack("square", lambda ledger: run_square(ledger, torch.ones_like(ledger.blind), queries))


def one_search(*, loss: LossName = "ce", search: SearchName = "apgd", steps: PositiveInt = 100) -> Attack:
    """One search for each image towards all of a goal's targets at once."""

    def plan(ledger: Ledger) -> None:
        for targets in one_by_one(ledger, ledger.open) if ledger.every_pair else [ledger.open]:
            descend(ledger, getattr(gradient, search), _loss(loss), targets, steps=steps)

    return Attack(f"{search}-{loss}", plan)


def every_target(*, search: SearchName = "apgd", steps: PositiveInt = 100) -> Attack:
    """The "best guess" of Lin et al. (NDSS 2024): an MD search for each target in turn, nearest first."""

    def plan(ledger: Ledger) -> None:
        for target in one_by_one(ledger, ledger.open):
            descend(ledger, getattr(gradient, search), losses.md, target, steps=steps)

    return Attack("every_target", plan)


def random_target(*, search: SearchName = "apgd", steps: PositiveInt = 100) -> Attack:
    """Their "average guess": one MD search, for a target drawn at random for each image."""

    def plan(ledger: Ledger) -> None:
        draws = Draws.of(ledger.batch.indices, ledger.record.seed, "random target", device=ledger.wins.device)
        drawn = draws.uniform(ledger.wins.shape[1]).masked_fill(~ledger.wins, -1).argmax(dim=1, keepdim=True)
        target = torch.zeros_like(ledger.wins).scatter(1, drawn, True)
        descend(ledger, getattr(gradient, search), losses.md, target, steps=steps)

    return Attack("random_target", plan)


def _loss(name: LossName) -> losses.Loss:
    return losses.cross_entropy if name == "ce" else getattr(losses, name)
