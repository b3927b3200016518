"""Which searches run, in what order, and on which images. Every decision is made image by image."""

import math
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from typing import NamedTuple

import torch
from torch import Tensor

from robustlit.attacks import losses
from robustlit.attacks.fab import fab
from robustlit.attacks.gradient import apgd, blurred, fgsm, finely_softened, pgd, softened
from robustlit.attacks.ledger import Ledger
from robustlit.attacks.pixelwise import Levels, pixelwise
from robustlit.attacks.pursuit import Pursuit
from robustlit.attacks.square import square
from robustlit.models.classifier import FAR, Purpose
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Ball

Search = Callable[[Pursuit, int], None]


class Budget(NamedTuple):
    steps: int
    queries: int

    def under(self, settings: AttackSettings) -> tuple[int, int]:
        return settings.steps or self.steps, self.queries if settings.queries is None else settings.queries


_PGD, _STRONG = Budget(30, 1000), Budget(100, 5000)
BUDGETS = {"pgd": _PGD, "strong": _STRONG}

_TRIAL_QUERIES, _SURVEY_QUERIES = 800, 100

_UNTARGETED_TRIES = 9
"""Classes that are aimed at one by one, as in AutoAttack. In ``strong``, a group gets all."""

# Shares of the gap that earlier searches must have closed for a pair to earn more effort.
_HALFWAY, _NEAR, _VERY_NEAR = 0.5, 0.7, 0.85

_CLEARLY_BETTER = 0.05
"""A search that closes this much more of the gap than gradient descent did shows that the gradients mislead."""

_STEM_VALUES = 2**20
"""How many pixels have their levels worked out at once."""

_FAB_NEAR = 1.5
"""In radii: a boundary point of FAB's that is this near is worth refining inside the ball."""


def run_fgsm(ledger: Ledger, settings: AttackSettings | None = None) -> None:
    for targets in one_by_one(ledger, ledger.open) if ledger.every_pair else [ledger.open]:
        descend(ledger, fgsm, losses.cross_entropy, targets, steps=1)


def run_pgd(ledger: Ledger, settings: AttackSettings) -> None:
    """A short search for every image, then more only for near misses and for images that gave no gradient."""
    steps, queries = _PGD.under(settings)
    for restart in range(settings.restarts):
        _quick_round(ledger, steps, restart)
    if not ledger.region.in_pixels:  # unlike pixels, a few parameters seldom slope towards their worst point
        run_square(ledger, ~ledger.blind, min(queries, _SURVEY_QUERIES))
    run_square(ledger, ledger.blind, queries)


def run_strong(ledger: Ledger, settings: AttackSettings) -> None:
    """A round of PGD, then AutoAttack's searches, with the effort going where a win is possible."""
    steps, queries = _STRONG.under(settings)
    for restart in range(settings.restarts):
        _quick_round(ledger, min(steps, _PGD.steps), restart)
        _thorough_round(ledger, steps, restart)
        if restart == 0:
            _through_stem(ledger, (steps + 1) // 2)
        for search in _softened_searches(ledger):
            _sweep(ledger, _any(ledger.open), search, search, (steps + 1) // 2, (restart, "thorough"))
    # Under noise a query costs many passes, and averaging has smoothed away what Square is there to find.
    run_square(ledger, ledger.blind | (not ledger.oracle.noisy), queries)


def run_trial(ledger: Ledger, settings: AttackSettings) -> None:
    """One short search of each kind that ``strong`` adds, to learn cheaply whether it would beat ``pgd``."""
    steps, queries = _STRONG.under(settings)
    steps, attempt, everyone = steps // 2 + 1, ("probe",), _any(ledger.open)
    _towards_any(ledger, partial(descend, ledger, apgd, steps=steps, attempt=attempt), everyone)
    _fab(ledger, ledger.open & (_ranks(ledger, ledger.open) == 0), (steps + 1) // 2)
    for search in _softened_searches(ledger) or [blurred]:
        _towards_any(ledger, partial(descend, ledger, search, steps=min(steps, _PGD.steps), attempt=attempt), everyone)
    run_square(ledger, ~ledger.blind, min(queries, _TRIAL_QUERIES))
    run_square(ledger, ledger.blind, queries)  # these have withstood a short one


def _quick_round(ledger: Ledger, steps: int, restart: int) -> None:
    """Along the network's own gradients, then past whatever is flat in it."""
    first = restart == 0 and not ledger.oracle.noisy
    if first:
        run_fgsm(ledger)
    _sweep(ledger, _any(ledger.open), pgd, _far_sighted(ledger), steps, (restart,), one_step=fgsm if first else None)
    see_through(ledger, steps, restart)


def see_through(ledger: Ledger, steps: int, restart: int = 0) -> None:
    """The searches that need no slope in the network's activations."""
    if restart == 0:  # it has no random start
        _through_stem(ledger, math.ceil(steps / 3))
    rows = _any(ledger.open)
    for search in _softened_searches(ledger):
        rows = _through_flats(ledger, search, rows, steps, restart)


def _softened_searches(ledger: Ledger) -> list[Search]:
    return [softened, finely_softened] if ledger.open.any() and ledger.oracle.aids.softens else []


def _sweep(
    ledger: Ledger,
    rows: Tensor,
    scouting: Search,
    pressing: Search,
    steps: int,
    attempt: Purpose,
    *,
    one_step: Search | None = None,
) -> None:
    """A short search for each of ``rows``, (N, 1) bool, and full ones where a win has come near."""
    noisy = ledger.oracle.noisy
    scout = partial(descend, ledger, scouting, steps=steps if noisy else math.ceil(steps / 3), attempt=attempt)
    press = partial(descend, ledger, pressing, steps=steps, attempt=(*attempt, "press"))
    # A model trained for L-infinity can look several times as robust to plain L2 PGD as it is, and show no near miss.
    enough = 0 if not ledger.region.fills_box and not noisy else _HALFWAY
    if ledger.every_pair:
        for targets in one_by_one(ledger, rows):
            scout(losses.md, targets)
        for targets in one_by_one(ledger, rows & (ledger.progress() >= enough)):
            press(losses.md, targets)
        for targets in one_by_one(ledger, rows & (ledger.progress() >= _VERY_NEAR)):
            press(losses.cross_entropy, targets)
        return
    _towards_any(ledger, scout, rows)
    _towards_any(ledger, press, rows & _any(ledger.progress() >= enough))
    if one_step:
        _step_towards_each(ledger, one_step, rows)
    # A search for any win settles between targets that are both near, so each may be nearer than it looks.
    near = ledger.progress() >= _NEAR
    near &= _any(ledger.progress() >= _VERY_NEAR) | (near.sum(dim=1, keepdim=True) > 1)
    for targets in one_by_one(ledger, rows & near, most=3):
        press(losses.md, targets)


def _step_towards_each(ledger: Ledger, search: Search, rows: Tensor) -> None:
    """The highest logit need not be the nearest class. One step towards each tells, exactly so on a linear model."""
    several = ledger.open.sum(dim=1, keepdim=True) > 1
    for targets in one_by_one(ledger, rows & several, most=_UNTARGETED_TRIES):
        descend(ledger, search, losses.md, targets, steps=1)


def _towards_any(ledger: Ledger, go: Callable[[losses.Loss, Tensor], None], rows: Tensor) -> None:
    group = ~untargeted(ledger)
    go(losses.cross_entropy, ledger.open & rows & ~group)
    go(losses.mdmul, ledger.open & rows & group)


def _through_stem(ledger: Ledger, steps: int) -> None:
    """Where the first layers treat each pixel alone, and bend it or pass no gradient."""
    applies = ledger.region.in_pixels and not ledger.oracle.noisy and ledger.open.any()
    if not applies or (stem := ledger.oracle.aids.stem) is None:
        return
    wanted = (ledger.open.any(dim=1) & (ledger.blind | stem.bends)).nonzero()[:, 0]
    at_once = max(1, _STEM_VALUES // ledger.batch.images[0].numel())
    for rows in wanted.split(at_once) if len(wanted) else ():
        search = update_wrapper(partial(pixelwise, levels=Levels.of(stem, ledger, rows)), pixelwise)
        chosen = torch.zeros_like(ledger.blind).index_fill(0, rows, True)[:, None]
        _sweep(ledger, chosen, search, search, steps, (), one_step=search)


def _through_flats(ledger: Ledger, search: Search, rows: Tensor, steps: int, restart: int) -> Tensor:
    """A trial of a softened search, and a whole sweep of the ``rows`` where it beats all before it. Returns those."""
    before, wanted = ledger.progress().amax(dim=1, keepdim=True), ledger.open.clone()
    near = before >= _VERY_NEAR
    for chosen, length in ((rows & near, steps), (rows & ~near, math.ceil(steps / 6))):
        for targets in one_by_one(ledger, chosen, most=1):
            descend(ledger, search, losses.md, targets, steps=length, attempt=(restart, "trial"))
    after = ledger.progress().amax(dim=1, keepdim=True)
    misled = rows & ((after > before + _CLEARLY_BETTER) | _any(wanted & ~ledger.open) | ledger.blind[:, None])
    _sweep(ledger, misled, search, search, steps, (restart,), one_step=search if restart == 0 else None)
    if restart == 0:
        _step_towards_each(ledger, search, rows & ~misled & (after >= _HALFWAY))
    return misled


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
            descend(ledger, _far_sighted(ledger), losses.md, targets, steps=min(steps, _PGD.steps), attempt=(restart,))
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
) -> None:
    """One gradient search towards ``targets``, (N, K) bool, for the images that are still open."""
    if ledger.oracle.noisy and loss in (losses.md, losses.mdmax, losses.mdmul):
        # These go flat at the boundary, where a vote is still a toss-up.
        attempt, loss = (*attempt, loss.__name__), losses.margin
    name = f"{search.__name__}-{'ce' if loss is losses.cross_entropy else loss.__name__}"
    search(Pursuit(ledger, targets, loss, name, attempt=attempt), steps)


def one_by_one(ledger: Ledger, targets: Tensor, *, most: int | None = None) -> Iterator[Tensor]:
    """Masks with at most one of each image's open ``targets``, nearest first, until none is left."""
    targets = targets & ledger.open & ~unreachable(ledger)
    ranks = _ranks(ledger, targets)
    for rank in range(targets.shape[1] if most is None else most):
        if not (targets & ledger.open & (ranks >= rank)).any():
            return
        yield targets & ledger.open & (ranks == rank)


def untargeted(ledger: Ledger) -> Tensor:
    """(N, 1) bool: any mistake will do, as only one of the classes that compete is not a win."""
    safe = (~ledger.wins & ~unreachable(ledger)).sum(dim=1, keepdim=True)
    return (safe <= 1) & (not ledger.every_pair)


def unreachable(ledger: Ledger) -> Tensor:
    """(N, K) bool: the classes that the network masks out."""
    return ledger.first_gap >= FAR / 2


def _ranks(ledger: Ledger, targets: Tensor) -> Tensor:
    return ledger.gap.masked_fill(~targets, torch.inf).argsort(dim=1, stable=True).argsort(dim=1)


def _any(pairs: Tensor) -> Tensor:
    return pairs.any(dim=1, keepdim=True)


def _fab(ledger: Ledger, chosen: Tensor, steps: int) -> None:
    """FAB, refined by PGD, for the nearest target; where it beats the earlier searches, for every one."""
    if ledger.oracle.noisy or not ledger.region.in_pixels:  # it has no way to average, and it needs a distance
        return
    threat = Ball.needed(ledger.threat, by="FAB")

    def walk(targets: Tensor, retreat: float) -> None:
        pursuit = Pursuit(ledger, targets, losses.margin, "fab")
        nearest = fab(pursuit, steps, retreat=retreat)
        distance = threat.distance(nearest, around=pursuit.region.origin)
        (start,) = pursuit.keep((distance > 0) & (distance <= _FAB_NEAR * threat.eps), nearest)
        pgd(pursuit, min(steps, _PGD.steps), start=start)

    before, misled = ledger.progress().amax(dim=1, keepdim=True), torch.zeros_like(ledger.open[:, :1])
    for rank, targets in enumerate(one_by_one(ledger, chosen)):
        walk(targets & (misled | (rank == 0)), 0.9)
        misled |= _any(targets & (~ledger.open | (ledger.progress() > before + _CLEARLY_BETTER)))
    near = ledger.progress() >= torch.where(misled, _HALFWAY, _VERY_NEAR)
    for targets in one_by_one(ledger, chosen & near):
        walk(targets, 0.7)


def run_square(ledger: Ledger, rows: Tensor, queries: int) -> None:
    """Square towards the nearest open target; where every pair is wanted, again for as long as it finds new ones."""
    name = "square" if ledger.region.in_pixels else "random-search"
    for attempt in range(ledger.open.shape[1]):
        before = ledger.open.clone()
        pursuit = Pursuit(ledger, before & rows[:, None], losses.margin, name, attempt=(attempt,))
        start, by_gradient = (gap.masked_fill(~before, FAR).amin(dim=1) for gap in (ledger.first_gap, ledger.gap))
        # Square is never cut short where it beats the gradients, which then cannot be trusted.
        bar = (by_gradient - _CLEARLY_BETTER * start).masked_fill(ledger.blind, torch.inf)
        square(pursuit, queries, bar=bar)
        rows = (before != ledger.open).any(dim=1) & ledger.open.any(dim=1)
        if not rows.any():
            return
