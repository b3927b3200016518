"""The FAB attack (Croce and Hein, 2020), which finds the decision boundary first and then walks along it to the ball.

It starts where searches inside the ball cannot go, so it sees past the flat ground that adversarial training leaves
around an image.
"""

import torch
from torch import Tensor

from robustlit.attacks.pursuit import Pursuit
from robustlit.threat import Ball
from robustlit.threat.vectors import per_row

_OVERSHOOT = 1.05
_MOST_BIAS = 0.1
_THROWN = 1.2
_NEWTON_STEPS = 16


def fab(pursuit: Pursuit, steps: int, *, retreat: float = 0.9) -> Tensor:
    """Search with a loss that is negative past the boundary. Returns each remaining row's nearest such point.

    That is the image itself where there was none. A point past the boundary falls back to ``retreat`` of its distance.
    """
    threat = Ball.needed(pursuit.region.threat, by="FAB")
    points = nearest = pursuit.region.origin
    least = torch.full((len(pursuit),), torch.inf, device=points.device)
    for step in range(steps):
        if not len(pursuit):
            break
        images, reading = pursuit.region.origin, pursuit.read(points, step)
        gradient = reading.gradient.nan_to_num_(0, 0, 0)
        loss_at_image = reading.loss + (gradient * (images - points)).flatten(1).sum(dim=1)
        from_point = _to_plane(points, gradient, reading.loss, threat)
        from_image = _to_plane(images, gradient, loss_at_image, threat)
        near, far = threat.distance(from_point, around=points), threat.distance(from_image, around=images)
        bias = per_row((near / (near + far).clamp_min(1e-12)).clamp(max=_MOST_BIAS), points)
        ahead = points.lerp(from_point, _OVERSHOOT).lerp(images.lerp(from_image, _OVERSHOOT), bias)
        ahead = ahead.clamp(*threat.pixel_range)
        # A retreat onto flat ground would throw the point far out, to come back the same way for ever.
        thrown = threat.distance(ahead, around=images) > _THROWN * least
        points = torch.where(per_row(thrown, points), points.lerp(nearest, 0.5), ahead)

        scores, distance = pursuit.scores(points), threat.distance(points, around=images)
        past = pursuit.loss(scores, pursuit.targets, pursuit.rivals) < 0
        nearest = torch.where(per_row(past & (distance < least), points), points, nearest)
        least = torch.where(past, least.minimum(distance), least)
        going = pursuit.report(points, scores, step, inside=distance <= threat.eps)
        points = torch.where(per_row(past, points), images.lerp(points, retreat), points)
        if going is not None:
            points, nearest, least = pursuit.keep(going, points, nearest, least)
    return nearest


def _to_plane(points: Tensor, gradient: Tensor, loss: Tensor, threat: Ball) -> Tensor:
    """The nearest point in range at which the linearised loss is zero, or failing that is nearest to zero.

    Pixels move along the steepest direction, each until it meets its bound. The fall in loss is concave in the length
    of that move, so Newton's method finds the length from below, with no need for the paper's sort.
    """
    lowest, highest = threat.pixel_range
    direction = -threat.steepest(gradient) * per_row(loss.sign(), points)
    room = torch.where(direction > 0, highest - points, points - lowest)
    stops = (room / direction.abs()).nan_to_num_(0, 0, 0).flatten(1)
    rates = (gradient * direction).abs().flatten(1)
    wanted, length = loss.abs()[:, None], torch.zeros_like(loss)[:, None]
    for _ in range(_NEWTON_STEPS):
        short = wanted - (rates * stops.minimum(length)).sum(dim=1, keepdim=True)
        rate = (rates * (stops - length).sign_().relu_()).sum(dim=1, keepdim=True)
        moving = (short > 0.001 * wanted) & (rate > 0)
        if not moving.any():
            break
        length = torch.where(moving, length + short / rate, length).clamp(max=1e30)
    return points.addcmul(per_row(length, points), direction).clamp(lowest, highest)
