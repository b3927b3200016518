"""The gradient searches. Each minimises its pursuit's loss; an image leaves at the first iterate that wins."""

import math

import torch
from torch import Tensor

from robustlit.attacks.pursuit import Pursuit
from robustlit.threat.vectors import per_row, unit

_BLURRED_SHARE = 0.6
_HARDENING = 10


def fgsm(pursuit: Pursuit, steps: int = 1) -> None:
    """One step from the image to the edge of the region (Goodfellow et al., 2015), whatever ``steps`` is."""
    if len(pursuit):
        region = pursuit.region
        direction = region.downhill(pursuit.read(region.origin, 0).gradient, region.origin)
        pursuit.finish(region.project(region.origin + region.threat.eps * direction))


def pgd(pursuit: Pursuit, steps: int, *, start: Tensor | None = None, blur: float = 0.0, softest: float = 0.0) -> None:
    """Projected gradient descent from a random start (Madry et al., 2018).

    Departures from the paper: the step shrinks along a cosine, so that there is no size to tune, and gradients are
    averaged with momentum, which also averages out noise. A given ``start`` is refined with short steps. With
    ``blur``, the early gradients are read under normal noise, whose deviation falls from that to zero. With
    ``softest``, all are read through activations that start that soft and harden step by step.
    """
    if not len(pursuit):
        return
    threat = pursuit.region.threat
    longest = threat.eps * (1 if pursuit.region.fills_box and steps > 2 else 2)
    longest = longest if start is None else threat.eps / 4
    momentum = 0.8 if pursuit.oracle.noisy else 0.5
    points = pursuit.random_start() if start is None else pursuit.region.project(start)
    velocity = torch.zeros_like(points)
    for step in range(steps):
        spread = blur * max(0.0, 1 - step / (_BLURRED_SHARE * steps))
        softness = softest / _HARDENING ** (step / steps)
        reading = pursuit.read(pursuit.jittered(points, spread, step) if spread else points, step, softness=softness)
        gradient = reading.gradient.nan_to_num_(0, 0, 0)
        velocity = unit(gradient).add_(velocity, alpha=momentum)
        if (going := pursuit.report_reading(None if spread else points, reading, step)) is not None:
            points, velocity = pursuit.keep(going, points, velocity)
            if not len(pursuit):
                return
        size = longest * (1 + math.cos(math.pi * step / steps)) / 2
        points = pursuit.region.project(points.add(pursuit.region.downhill(velocity, points), alpha=size))
    pursuit.finish(points)


def blurred(pursuit: Pursuit, steps: int) -> None:
    """PGD on a landscape that starts blurred by noise and comes into focus (graduated optimisation).

    The noise reaches slopes that no point near the iterate has: it crosses the flat ground that robust training leaves
    around an image, and steps over small pits.
    """
    pgd(pursuit, steps, blur=pursuit.region.blur)


def softened(pursuit: Pursuit, steps: int) -> None:
    """PGD that sees through flat activations at any depth, by chords that span a layer's whole range."""
    pgd(pursuit, steps, softest=2.0)


def finely_softened(pursuit: Pursuit, steps: int) -> None:
    """The same with short chords, which show the single stairs of a quantised layer."""
    pgd(pursuit, steps, softest=0.2)


def apgd(pursuit: Pursuit, steps: int) -> None:
    """Auto-PGD (Croce and Hein, 2020): an image whose loss stalls halves its step and returns to its best point.

    Noisy losses cannot tell a stall from bad luck, so under noise this is ``pgd``.
    """
    if pursuit.oracle.noisy or not len(pursuit):
        pgd(pursuit, steps)
        return
    periods = _checkpoints(steps)
    points = previous = best_points = pursuit.random_start()
    best_direction = torch.zeros_like(points)
    last_loss = best_loss = checked_loss = torch.full((len(points),), math.inf, device=points.device)
    size = torch.full_like(best_loss, 2 * pursuit.region.threat.eps)
    descents = torch.zeros_like(best_loss)
    halved = torch.ones_like(best_loss, dtype=torch.bool)
    for step in range(steps):
        reading = pursuit.read(points, step)
        direction = pursuit.region.downhill(reading.gradient, points)
        better = (reading.loss < best_loss).nonzero()[:, 0]
        best_points = best_points.index_copy(0, better, points[better])
        best_direction[better] = direction[better]
        best_loss = best_loss.minimum(reading.loss)
        descents = descents + ((reading.loss < last_loss) & (step > 0))
        last_loss = reading.loss
        if (going := pursuit.report_reading(points, reading, step)) is not None:
            points, previous, direction, best_points, best_direction = pursuit.keep(
                going, points, previous, direction, best_points, best_direction
            )
            last_loss, best_loss, checked_loss, size, descents, halved = (
                state[going] for state in (last_loss, best_loss, checked_loss, size, descents, halved)
            )
            if not len(pursuit):
                return
        if step in periods:
            halved = (descents <= 0.75 * periods[step]) | (~halved & (best_loss >= checked_loss))
            size = torch.where(halved, size / 2, size)
            points = torch.where(per_row(halved, points), best_points, points)
            direction = torch.where(per_row(halved, points), best_direction, direction)
            checked_loss, descents = best_loss, torch.zeros_like(descents)
        ahead = pursuit.region.project(points.addcmul(per_row(size, points), direction))
        if step > 0:  # points + 0.75 (ahead - points) + 0.25 (points - previous)
            ahead = pursuit.region.project(ahead.lerp_(points, 0.25).add_(points - previous, alpha=0.25))
        previous, points = points, ahead
    pursuit.finish(points)


def _checkpoints(steps: int) -> dict[int, int]:
    """The steps at which APGD reviews its step size, each with the length of the period that it ends."""
    period, shortest, shrink = (max(int(share * steps), 1) for share in (0.22, 0.06, 0.03))
    periods, step = {}, period
    while step < steps:
        periods[step] = period
        period = max(period - shrink, shortest)
        step += period
    return periods
