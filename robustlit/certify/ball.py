"""The last step of every linear bound: the least value of a linear function on the ball."""

import torch
from torch import Tensor

_MULTIPLIER_STEPS = 12


def dot(coefficients: Tensor, values: Tensor) -> Tensor:
    """(G, S) inner products of (G, S, ...) coefficients with (G, ...) values."""
    values = values.to(coefficients.dtype).expand(len(coefficients), *coefficients.shape[2:])
    return torch.bmm(values.reshape(len(values), 1, -1), coefficients.flatten(2).mT)[:, 0]


def least_on_clipped_l2_ball(coefficients: Tensor, images: Tensor, eps: float) -> Tensor:
    """(G, S) minima of ``a @ x`` over the points of [0, 1] within ``eps`` of the (G, ...) images.

    This is the Lagrangian dual, so it is a lower bound for any multiplier and exact for the best. Each step holds the
    pixels that hit a wall there, and shares the rest of the radius among the others.
    """
    size, pixels = coefficients.flatten(2).abs(), images.flatten(1)[:, None]
    room = torch.where(coefficients.flatten(2) > 0, pixels, 1 - pixels).clamp_min(0)
    tiny = torch.finfo(size.dtype).tiny ** 0.5
    with torch.no_grad():
        multiplier = (size.norm(dim=2, keepdim=True) / eps).clamp_min(tiny)
        for _ in range(_MULTIPLIER_STEPS):
            stuck = size >= multiplier * room
            left = (eps**2 - (room * stuck).square().sum(dim=2, keepdim=True)).clamp_min(tiny)
            multiplier = ((size * ~stuck).norm(dim=2, keepdim=True) / left.sqrt()).clamp_min(tiny).minimum(multiplier)
        move = torch.minimum(size / multiplier, room)
    penalty = multiplier[..., 0] / 2 * (move.square().sum(dim=2) - eps**2)
    return dot(coefficients, images) - (size * move).sum(dim=2) + penalty
