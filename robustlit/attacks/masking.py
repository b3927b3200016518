"""Signs that a model hides its gradients rather than resists attack (Athalye et al., 2018)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from robustlit.analysis import Goal, Record
from robustlit.attacks import losses
from robustlit.attacks.api import mistakes
from robustlit.attacks.gradient import fgsm, pgd
from robustlit.attacks.ledger import Ledger
from robustlit.attacks.oracle import Oracle
from robustlit.attacks.pursuit import Pursuit
from robustlit.attacks.square import square
from robustlit.attacks.stages import Attack
from robustlit.attacks.suites import descend, one_by_one, see_through
from robustlit.data.imageset import Batch
from robustlit.models.classifier import Classifier
from robustlit.modes import as_deployed
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Linf, Region, Threat

_STEPS = 20
_QUERIES = 100

# Shares of the sample that make a sign. Sound models have the odd flat spot and the odd unlucky search.
_NO_GRADIENT = 0.25
_BEATEN = 0.05
_UNBROKEN = 0.1


class Sign(NamedTuple):
    check: str
    found: bool
    detail: str


class _Symptoms(NamedTuple):
    """(N,) bool each, after the (N, K) scores."""

    scores: Tensor
    flat: Tensor
    invalid: Tensor
    by_queries: Tensor
    by_one_step: Tensor
    by_aids: Tensor
    missed: Tensor
    """One of those three won, and PGD kept failing."""
    unbroken: Tensor


def check_masking(
    victim: Classifier, batch: Batch, threat: Threat, settings: AttackSettings, *, seed: int, at_once: int | None = None
) -> list[Sign]:
    """Five checks on a sample of clean images; about 64 are enough. None if there are no images or eps is 0.

    The searches try to change the network's own prediction, and all but the last check's use its own gradients,
    unaided. Under smoothing they look at the base network, and the judge is never called. ``at_once`` limits the images
    in memory.
    """
    if not len(batch.images) or threat.eps == 0:
        return []
    base = victim if not (victim.sigma or victim.judge) else Classifier(victim.network, traits=victim.traits)
    victim = base if base.traits.classes else base.probed(batch.images)
    size = at_once or len(batch.images)
    ball = max((_ball_like(threat.around(part)) for part in batch.images.split(size)), key=lambda own: own.eps)
    parts = [
        _symptoms(victim, batch.rows(slice(start, start + size)), threat, ball, settings, seed)
        for start in range(0, len(batch.images), size)
    ]
    scores, flat, invalid, by_queries, by_one_step, by_aids, missed, unbroken = map(torch.cat, zip(*parts, strict=True))

    # A model that has collapsed to one answer has nothing to hide.
    constant = len(scores) > 1 and bool((scores == scores[0]).all()) and not (by_queries.any() or invalid.any())
    constant = constant and bool((batch.labels != batch.labels[0]).any())

    through = "" if ball is threat else f" through {threat.title}"

    def sign(check: str, images: Tensor, share: float, what: str) -> Sign:
        count = int(images.sum())
        detail = f"{what} {count} of {len(images)} images" + ("; the model ignores its input" if constant else "")
        return Sign(check, not constant and count >= max(share * len(images), min(2, len(images))), detail)

    return [
        sign("zero or NaN gradients", flat | invalid, _NO_GRADIENT, f"the gradient{through} is zero or NaN for"),
        sign("gradient-free beats gradient", by_queries & missed, _BEATEN, "Square won where PGD failed on"),
        sign("one step beats many", by_one_step & missed, _BEATEN, "FGSM won where PGD failed on"),
        sign("unbounded attack fails", unbroken, _UNBROKEN, "PGD, free to change every pixel at will, failed on"),
        sign("flat activations", by_aids & missed, _BEATEN, "a search that sees through them won where PGD failed on"),
    ]


def _ball_like(region: Region) -> Threat:
    """Where searches are compared. Other parameters can have many pits, though the network hides nothing."""
    if region.in_pixels:
        return region.threat
    reach = max(
        float((region.render(end).detach() - region.images).abs().max()) for end in (region.lower, region.upper)
    )
    return Linf(eps=0, clip=region.threat.clip).at(reach)


def _symptoms(
    victim: Classifier, batch: Batch, threat: Threat, ball: Threat, settings: AttackSettings, seed: int
) -> _Symptoms:
    with as_deployed(victim.network):
        oracle = Oracle(victim, batch.images, draws=settings.draws, seed=seed)
        scores = oracle.scores(batch.images, batch.indices, ("masking",))
        wins = mistakes(scores.argmax(dim=1), victim.traits.classes)

        def afresh(rows: Tensor, within: Threat) -> Ledger:
            goal = Goal(wins & rows[:, None])
            return Ledger(Record(victim, batch, within, [goal], seed=seed), goal, draws=settings.draws, mends=False)

        def broken(plan: Callable[[Ledger], None], rows: Tensor, within: Threat = ball) -> Tensor:
            if not rows.any():
                return rows
            Attack("masking", plan).pursue(ledger := afresh(rows, within))
            return rows & ~ledger.open.any(dim=1)

        everything = torch.ones_like(wins[:, 0])
        flat, invalid = _useless_gradients(afresh(everything, threat))
        standing = ~broken(_many_steps, everything)
        by_one_step, by_queries = broken(_one_step, standing), broken(_queries, standing)
        by_aids = broken(_aided, standing)
        # One search can be unlucky: it is a sign only if the gradients keep failing.
        missed = ~broken(_persist, by_one_step | by_queries | by_aids)
        whole_range = Linf(eps=0.5).at(1.0)
        unbroken = ~broken(_persist, standing, whole_range) & standing
    return _Symptoms(scores, flat, invalid, by_queries, by_one_step, by_aids, missed, unbroken)


def _useless_gradients(ledger: Ledger) -> tuple[Tensor, Tensor]:
    """Two (N,) bool: zero both at the image and at a random point of its region; NaN at either."""
    pursuit = Pursuit(ledger, ledger.open, losses.cross_entropy, "gradients")
    points = (pursuit.region.origin, pursuit.random_start())
    gradients = torch.cat([pursuit.read(point, 0).gradient.flatten(1) for point in points], dim=1)
    return (gradients == 0).all(dim=1), gradients.isnan().any(dim=1)


def _one_step(ledger: Ledger) -> None:
    descend(ledger, fgsm, losses.cross_entropy, ledger.open, steps=1)


def _many_steps(ledger: Ledger) -> None:
    descend(ledger, pgd, losses.cross_entropy, ledger.open, steps=_STEPS)


def _persist(ledger: Ledger) -> None:
    descend(ledger, pgd, losses.cross_entropy, ledger.open, steps=2 * _STEPS, attempt=("again",))
    for targets in one_by_one(ledger, ledger.open, most=3):
        descend(ledger, pgd, losses.md, targets, steps=_STEPS)


def _aided(ledger: Ledger) -> None:
    see_through(ledger, _STEPS)


def _queries(ledger: Ledger) -> None:
    square(Pursuit(ledger, ledger.open, losses.margin, "square"), _QUERIES)
