"""Which searches run, in what order, and on which images. Every decision is made image by image."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from robustlit.attacks import losses
from robustlit.attacks.gradient import apgd, fgsm, pgd
from robustlit.attacks.ledger import Ledger
from robustlit.attacks.losses import FAR
from robustlit.attacks.pursuit import Pursuit
from robustlit.attacks.square import square
from robustlit.settings.attack import AttackSettings

Search = Callable[[Pursuit, int], None]

PGD_STEPS, STRONG_STEPS = 30, 100
PGD_QUERIES, STRONG_QUERIES = 1000, 5000

_UNTARGETED_TRIES = 9
"""Classes that ``strong`` aims at one by one when any mistake will do, as in AutoAttack. A group gets all."""

# Shares of the gap that earlier searches must have closed for a pair to earn more effort.
_HALFWAY, _NEAR, _VERY_NEAR = 0.5, 0.7, 0.85


def run_fgsm(ledger: Ledger, settings: AttackSettings) -> None:
    for targets in one_by_one(ledger, ledger.open) if ledger.every_pair else [ledger.open]:
        descend(ledger, fgsm, losses.cross_entropy, targets, steps=1)


def run_pgd(ledger: Ledger, settings: AttackSettings) -> None:
    """One search for every image, then more only for near misses and for images that gave no gradient."""
    for restart in range(settings.restarts):
        go = partial(descend, ledger, pgd, steps=settings.steps or PGD_STEPS)
        _bridge_rounding(ledger, go, restart)
        if ledger.every_pair:
            for targets in one_by_one(ledger, ledger.open):
                go(losses.md, targets, attempt=(restart,))
            for targets in one_by_one(ledger, ledger.progress() >= _VERY_NEAR):
                go(losses.cross_entropy, targets, attempt=(restart,))
            continue
        group = ~untargeted(ledger)
        go(losses.cross_entropy, ledger.open & ~group, attempt=(restart,))
        go(losses.mdmul, ledger.open & group, attempt=(restart,))
        go(losses.mdmax, ledger.open & group & _any(ledger.progress() >= _HALFWAY), attempt=(restart,))
        for targets in one_by_one(ledger, ledger.open & _any(ledger.progress() >= _NEAR), most=3):
            go(losses.md, targets, attempt=(restart,))
    _square(ledger, ledger.blind, PGD_QUERIES if settings.queries is None else settings.queries)


def run_strong(ledger: Ledger, settings: AttackSettings, *, rows: Tensor | None = None) -> None:
    """AutoAttack's searches but FAB, with the effort going where the margin says that a win is possible.

    Each target gets a short search, then a full one if that closed half of its gap, then two more if it came very near.
    """
    steps = settings.steps or STRONG_STEPS
    rows = torch.ones_like(ledger.blind) if rows is None else rows
    group = ~untargeted(ledger)
    aimed = losses.md if ledger.every_pair else losses.dlr
    for restart in range(settings.restarts):
        go = partial(descend, ledger, apgd, steps=steps, rows=rows)
        _bridge_rounding(ledger, go, restart)
        if not ledger.every_pair:
            go(losses.cross_entropy, ledger.open & ~group, attempt=(restart,))
            go(losses.mdmul, ledger.open & group, attempt=(restart,))
            go(losses.mdmax, ledger.open & group, attempt=(restart,))
        chosen = ledger.open & (group | (_ranks(ledger, ledger.open) < _UNTARGETED_TRIES))
        for targets in one_by_one(ledger, chosen):
            descend(ledger, pgd, losses.md, targets, steps=min(steps, PGD_STEPS), rows=rows, attempt=(restart,))
        for targets in one_by_one(ledger, chosen & (ledger.progress() >= _HALFWAY)):
            go(aimed, targets, attempt=(restart,))
        for loss in (losses.margin, losses.cross_entropy):
            for targets in one_by_one(ledger, chosen & (ledger.progress() >= _VERY_NEAR)):
                go(loss, targets, attempt=(restart, "again"))
    # Under noise a query costs many passes, and averaging has smoothed away what Square is there to find.
    searched = rows & ledger.blind if ledger.oracle.noisy else rows
    _square(ledger, searched, STRONG_QUERIES if settings.queries is None else settings.queries)


def descend(
    ledger: Ledger,
    search: Search,
    loss: losses.Loss,
    targets: Tensor,
    *,
    steps: int,
    rows: Tensor | None = None,
    attempt: tuple[int | str, ...] = (),
    straight_through: bool = False,
) -> None:
    """One gradient search towards ``targets``, (N, K) bool, for the ``rows``, (N,) bool, that are still open."""
    if ledger.oracle.noisy and loss in (losses.md, losses.mdmax, losses.mdmul):
        # These go flat at the boundary, where a vote is still a toss-up.
        attempt, loss = (*attempt, loss.__name__), losses.margin
    if rows is not None:
        targets = targets & rows[:, None]
    name = f"{search.__name__}-{'ce' if loss is losses.cross_entropy else loss.__name__}"
    name += "-bpda" if straight_through else ""
    search(Pursuit(ledger, targets, loss, name, attempt=attempt, straight_through=straight_through), steps)


def one_by_one(ledger: Ledger, targets: Tensor, *, most: int | None = None) -> Iterator[Tensor]:
    """Masks with at most one of each image's open ``targets``, nearest first, until none is left."""
    targets = targets & ledger.open & (ledger.first_gap < FAR / 2)  # a class that is masked out cannot be reached
    ranks = _ranks(ledger, targets)
    for rank in range(targets.shape[1] if most is None else most):
        if not (targets & ledger.open & (ranks >= rank)).any():
            return
        yield targets & ledger.open & (ranks == rank)


def untargeted(ledger: Ledger) -> Tensor:
    """(N, 1) bool: any mistake will do, as only one of the classes that compete is not a win."""
    safe = (~ledger.wins & (ledger.first_gap < FAR / 2)).sum(dim=1, keepdim=True)
    return (safe <= 1) & (not ledger.every_pair)


def _ranks(ledger: Ledger, targets: Tensor) -> Tensor:
    return ledger.gap.masked_fill(~targets, torch.inf).argsort(dim=1, stable=True).argsort(dim=1)


def _any(pairs: Tensor) -> Tensor:
    return pairs.any(dim=1, keepdim=True)


def _bridge_rounding(ledger: Ledger, go: Callable[..., None], restart: int) -> None:
    if not ledger.oracle.traits.rounds:
        return
    if not ledger.every_pair:
        go(losses.cross_entropy, ledger.open, attempt=(restart,), straight_through=True)
    near = ledger.open if ledger.every_pair else ledger.open & _any(ledger.progress() >= _HALFWAY)
    for targets in one_by_one(ledger, near, most=None if ledger.every_pair else 3):
        go(losses.md, targets, attempt=(restart,), straight_through=True)


def _square(ledger: Ledger, rows: Tensor, queries: int) -> None:
    """Square towards the nearest open target; where every pair is wanted, again for as long as it finds new ones."""
    for attempt in range(ledger.open.shape[1]):
        before = ledger.open.clone()
        pursuit = Pursuit(ledger, before & rows[:, None], losses.margin, "square", attempt=(attempt,))
        start, by_gradient = (gap.masked_fill(~before, FAR).amin(dim=1) for gap in (ledger.first_gap, ledger.gap))
        # Square goes on where it is near a win, or keeps up with the gradients, which then cannot be trusted.
        bar = torch.maximum((1 - _NEAR) * start, by_gradient + 0.1 * (start - by_gradient))
        bar = bar.masked_fill(ledger.blind, torch.inf)
        square(pursuit, queries, worth_more=partial(_is_below, bar))
        rows = (before != ledger.open).any(dim=1) & ledger.open.any(dim=1)
        if not rows.any():
            return


def _is_below(bar: Tensor, rows: Tensor, margins: Tensor) -> Tensor:
    return margins <= bar[rows]
