"""Single searches and the baselines of Lin et al. (NDSS 2024), for comparing goals by wins and by cost.

In all of them an iterate that lands on any of an image's targets wins, whichever one the search was aiming at.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from robustlit.attacks import losses
from robustlit.attacks.api import Outcome, carry_out, outcome_of
from robustlit.attacks.gradient import apgd, fgsm, pgd
from robustlit.attacks.ledger import Ledger
from robustlit.attacks.suites import Search, descend, one_by_one
from robustlit.attacks.victim import Victim
from robustlit.data.imageset import Batch
from robustlit.errors import InputError, nearest
from robustlit.seeding import Draws
from robustlit.threat import Threat

T = TypeVar("T")

SEARCHES: dict[str, Search] = {"fgsm": fgsm, "pgd": pgd, "apgd": apgd}
LOSSES: dict[str, losses.Loss] = {
    "ce": losses.cross_entropy,
    "dlr": losses.dlr,
    "margin": losses.margin,
    "md": losses.md,
    "mdmax": losses.mdmax,
    "mdmul": losses.mdmul,
}


def one_search(
    victim: Victim,
    batch: Batch,
    targets: Tensor,
    threat: Threat,
    *,
    loss: str,
    search: str = "apgd",
    steps: int = 100,
    seed: int,
) -> Outcome:
    """One search for each image towards all of its ``targets`` at once, by one of ``LOSSES`` and of ``SEARCHES``."""
    go = _searcher(search, loss, steps)
    return outcome_of(
        batch, carry_out(lambda ledger: go(ledger, ledger.open), victim, batch, targets, threat, seed=seed)
    )


def every_target(
    victim: Victim,
    batch: Batch,
    targets: Tensor,
    threat: Threat,
    *,
    search: str = "apgd",
    steps: int = 100,
    seed: int,
    stop_at_win: bool = True,
) -> Outcome:
    """The "best guess": an MD search for each target in turn, nearest first.

    Without ``stop_at_win`` an image that has won still gets a search for each of its other targets, as in the paper.
    """
    go = _searcher(search, "md", steps)

    def plan(ledger: Ledger) -> None:
        for target in one_by_one(ledger, ledger.open):
            go(ledger, target)

    return outcome_of(batch, carry_out(plan, victim, batch, targets, threat, seed=seed, every_pair=not stop_at_win))


def random_target(
    victim: Victim, batch: Batch, targets: Tensor, threat: Threat, *, search: str = "apgd", steps: int = 100, seed: int
) -> Outcome:
    """The "average guess": one MD search, for a target drawn at random for each image."""
    go = _searcher(search, "md", steps)

    def plan(ledger: Ledger) -> None:
        draws = Draws.of(batch.indices, seed, "random target", device=ledger.wins.device)
        drawn = draws.uniform(ledger.wins.shape[1]).masked_fill(~ledger.wins, -1).argmax(dim=1, keepdim=True)
        go(ledger, torch.zeros_like(ledger.wins).scatter(1, drawn, True))

    return outcome_of(batch, carry_out(plan, victim, batch, targets, threat, seed=seed))


@dataclass
class Passes:
    """Counts of images, not of calls."""

    forward: int = 0
    gradient: int = 0
    """Those of the forward passes that were also run backward."""


@contextmanager
def count_passes(network: nn.Module) -> Iterator[Passes]:
    """Count what goes through the network inside the block, whoever's attack it is."""
    passes = Passes()

    def on_backward(gradient: Tensor) -> None:
        passes.gradient += len(gradient)

    def on_forward(module: nn.Module, inputs: object, logits: Tensor) -> None:
        passes.forward += len(logits)
        if logits.requires_grad:
            logits.register_hook(on_backward)

    with network.register_forward_hook(on_forward):
        yield passes


def _searcher(search: str, loss: str, steps: int) -> Callable[[Ledger, Tensor], None]:
    if steps < 1:
        raise InputError(f"an attack needs at least one step, not {steps}")
    searcher, goal = _named("search", search, SEARCHES), _named("loss", loss, LOSSES)
    return lambda ledger, targets: descend(ledger, searcher, goal, targets, steps=steps)


def _named(kind: str, name: str, choices: Mapping[str, T]) -> T:
    if name not in choices:
        raise InputError(f"no {kind} is called {name!r}; {nearest(name, choices)}")
    return choices[name]
