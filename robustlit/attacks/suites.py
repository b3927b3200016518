"""Which searches run, in what order, and on which images. Every decision is made image by image."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from robustlit.attacks import losses
from robustlit.attacks.fab import fab
from robustlit.attacks.gradient import apgd, blurred, fgsm, pgd
from robustlit.attacks.ledger import Ledger
from robustlit.attacks.losses import FAR
from robustlit.attacks.pursuit import Pursuit
from robustlit.attacks.square import square
from robustlit.settings.attack import AttackSettings

Search = Callable[[Pursuit, int], None]

PGD_STEPS, STRONG_STEPS = 30, 100
PGD_QUERIES, STRONG_QUERIES = 1000, 5000

_UNTARGETED_TRIES = 9
"""Classes that are aimed at one by one, as in AutoAttack. In ``strong``, a group gets all."""

# Shares of the gap that earlier searches must have closed for a pair to earn more effort.
_HALFWAY, _NEAR, _VERY_NEAR = 0.5, 0.7, 0.85

_CLEARLY_BETTER = 0.05
"""A search that closes this much more of the gap than gradient descent did shows that the gradients mislead."""

_FAB_NEAR = 1.5
"""In radii: a boundary point of FAB's that is this near is worth refining inside the ball."""


def run_fgsm(ledger: Ledger, settings: AttackSettings | None = None) -> None:
    for targets in one_by_one(ledger, ledger.open) if ledger.every_pair else [ledger.open]:
        descend(ledger, fgsm, losses.cross_entropy, targets, steps=1)


def run_pgd(ledger: Ledger, settings: AttackSettings) -> None:
    """A short search for every image, then more only for near misses and for images that gave no gradient."""
    steps = settings.steps or PGD_STEPS
    for restart in range(settings.restarts):
        _quick_round(ledger, steps, restart)
    _square(ledger, ledger.blind, PGD_QUERIES if settings.queries is None else settings.queries)


def run_strong(ledger: Ledger, settings: AttackSettings) -> None:
    """A round of PGD, then AutoAttack's searches, with the effort going where a win is possible."""
    steps = settings.steps or STRONG_STEPS
    for restart in range(settings.restarts):
        _quick_round(ledger, min(steps, PGD_STEPS), restart)
        _thorough_round(ledger, steps, restart)
    # Under noise a query costs many passes, and averaging has smoothed away what Square is there to find.
    searched = ledger.blind if ledger.oracle.noisy else torch.ones_like(ledger.blind)
    _square(ledger, searched, STRONG_QUERIES if settings.queries is None else settings.queries)


def _quick_round(ledger: Ledger, steps: int, restart: int) -> None:
    noisy = ledger.oracle.noisy
    if restart == 0 and not noisy:
        run_fgsm(ledger)
    _bridge_rounding(ledger, partial(descend, ledger, pgd, steps=steps, attempt=(restart,)))
    scout = partial(descend, ledger, pgd, steps=steps if noisy else math.ceil(steps / 3), attempt=(restart,))
    press = partial(descend, ledger, _far_sighted(ledger), steps=steps, attempt=(restart, "press"))
    # A model trained for L-infinity can look several times as robust to plain L2 PGD as it is, and show no near miss.
    enough = 0 if ledger.threat.norm == "l2" and not noisy else _HALFWAY
    if ledger.every_pair:
        for targets in one_by_one(ledger, ledger.open):
            scout(losses.md, targets)
        for targets in one_by_one(ledger, ledger.progress() >= enough):
            press(losses.md, targets)
        for targets in one_by_one(ledger, ledger.progress() >= _VERY_NEAR):
            press(losses.cross_entropy, targets)
        return
    group = ~untargeted(ledger)
    scout(losses.cross_entropy, ledger.open & ~group)
    scout(losses.mdmul, ledger.open & group)
    promising = _any(ledger.progress() >= enough)
    press(losses.cross_entropy, ledger.open & promising & ~group)
    press(losses.mdmul, ledger.open & promising & group)
    if restart == 0 and not noisy:
        # The highest logit need not be the nearest class. One step towards each tells, exactly so on a linear model.
        several = ledger.open.sum(dim=1, keepdim=True) > 1
        for targets in one_by_one(ledger, ledger.open & several, most=_UNTARGETED_TRIES):
            descend(ledger, fgsm, losses.md, targets, steps=1)
    # A search for any win settles between targets that are both near, so each may be nearer than it looks.
    near = ledger.progress() >= _NEAR
    near &= _any(ledger.progress() >= _VERY_NEAR) | (near.sum(dim=1, keepdim=True) > 1)
    for targets in one_by_one(ledger, near, most=3):
        press(losses.md, targets)


def _far_sighted(ledger: Ledger) -> Search:
    return pgd if ledger.oracle.noisy else blurred  # noise is a blur already


def _thorough_round(ledger: Ledger, steps: int, restart: int) -> None:
    """Each target gets a short search, a full one if it is the nearest or came near, and two more if very near."""
    go = partial(descend, ledger, apgd, steps=steps, attempt=(restart,))
    group = ~untargeted(ledger)
    chosen = ledger.open & (group | (_ranks(ledger, ledger.open) < _UNTARGETED_TRIES))
    if restart == 0:  # FAB has no random start
        _fab(ledger, chosen, (steps + 1) // 2)
    if not ledger.every_pair:
        go(losses.cross_entropy, ledger.open & ~group)
        go(losses.mdmul, ledger.open & group)
        go(losses.mdmax, ledger.open & group)
        for targets in one_by_one(ledger, chosen):
            descend(ledger, _far_sighted(ledger), losses.md, targets, steps=min(steps, PGD_STEPS), attempt=(restart,))
    for targets in one_by_one(
        ledger, chosen & ((ledger.progress() >= _NEAR) | (_ranks(ledger, chosen & ledger.open) == 0))
    ):
        go(losses.md if ledger.every_pair else losses.dlr, targets)
    for loss in (losses.margin, losses.cross_entropy):
        for targets in one_by_one(ledger, chosen & (ledger.progress() >= _VERY_NEAR)):
            go(loss, targets, attempt=(restart, "again"))


def descend(
    ledger: Ledger,
    search: Search,
    loss: losses.Loss,
    targets: Tensor,
    *,
    steps: int,
    attempt: tuple[int | str, ...] = (),
    straight_through: bool = False,
) -> None:
    """One gradient search towards ``targets``, (N, K) bool, for the images that are still open."""
    if ledger.oracle.noisy and loss in (losses.md, losses.mdmax, losses.mdmul):
        # These go flat at the boundary, where a vote is still a toss-up.
        attempt, loss = (*attempt, loss.__name__), losses.margin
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


def _bridge_rounding(ledger: Ledger, go: Callable[..., None]) -> None:
    if not ledger.oracle.traits.rounds:
        return
    if not ledger.every_pair:
        go(losses.cross_entropy, ledger.open, straight_through=True)
    near = ledger.open if ledger.every_pair else ledger.open & _any(ledger.progress() >= _HALFWAY)
    for targets in one_by_one(ledger, near, most=None if ledger.every_pair else 3):
        go(losses.md, targets, straight_through=True)


def _fab(ledger: Ledger, chosen: Tensor, steps: int) -> None:
    """FAB, refined by PGD, for the nearest target; where it beats the earlier searches, for every one."""
    if ledger.oracle.noisy:  # it has no way to average
        return

    def walk(targets: Tensor, retreat: float) -> None:
        pursuit = Pursuit(ledger, targets, losses.margin, "fab")
        nearest = fab(pursuit, steps, retreat=retreat)
        distance = ledger.threat.distance(nearest, around=pursuit.ball.centres)
        (start,) = pursuit.keep((distance > 0) & (distance <= _FAB_NEAR * ledger.threat.eps), nearest)
        pgd(pursuit, min(steps, PGD_STEPS), start=start)

    before, misled = ledger.progress().amax(dim=1, keepdim=True), torch.zeros_like(ledger.open[:, :1])
    for rank, targets in enumerate(one_by_one(ledger, chosen)):
        walk(targets & (misled | (rank == 0)), 0.9)
        misled |= _any(targets & (~ledger.open | (ledger.progress() > before + _CLEARLY_BETTER)))
    near = ledger.progress() >= torch.where(misled, _HALFWAY, _VERY_NEAR)
    for targets in one_by_one(ledger, chosen & near):
        walk(targets, 0.7)


def _square(ledger: Ledger, rows: Tensor, queries: int) -> None:
    """Square towards the nearest open target; where every pair is wanted, again for as long as it finds new ones."""
    for attempt in range(ledger.open.shape[1]):
        before = ledger.open.clone()
        pursuit = Pursuit(ledger, before & rows[:, None], losses.margin, "square", attempt=(attempt,))
        start, by_gradient = (gap.masked_fill(~before, FAR).amin(dim=1) for gap in (ledger.first_gap, ledger.gap))
        # Square is never cut short where it beats the gradients, which then cannot be trusted.
        bar = (by_gradient - _CLEARLY_BETTER * start).masked_fill(ledger.blind, torch.inf)
        square(pursuit, queries, bar=bar)
        rows = (before != ledger.open).any(dim=1) & ledger.open.any(dim=1)
        if not rows.any():
            return
