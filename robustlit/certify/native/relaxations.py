"""Lines below and above each nonlinearity, valid on the box of its input."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from robustlit.certify.capture.graph import MaxPool
from robustlit.certify.native.fusion import fusable
from robustlit.certify.native.intervals import Box
from robustlit.certify.native.windows import channels_last


class ReluLines(NamedTuple):
    """``lower_slope * x <= relu(x) <= upper_slope * x + intercept``, channels-last."""

    lower_slope: Tensor
    upper_slope: Tensor
    intercept: Tensor


def relu_lines(box: Box, *, parallel: bool) -> ReluLines:
    """The chord above. Below, its parallel (Wong and Kolter, 2018) or the nearer of 0 and x (Zhang et al., 2018)."""
    centre, radius = (channels_last(part).contiguous() for part in box)
    slope, intercept = chord(centre, radius)
    return ReluLines(slope if parallel else centre.detach().sign().relu_(), slope, intercept)


@fusable
def chord(centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    above, below = (radius + centre).relu_(), (radius - centre).relu_()
    slope = above / (above + below).clamp_min(torch.finfo(centre.dtype).tiny ** 0.75)
    return slope, slope * below


class PoolLines(NamedTuple):
    """``x[below] <= max <= slope * x[above] + intercept``. All are (N, C, outputs of a channel)."""

    below: Tensor
    above: Tensor
    slope: Tensor
    intercept: Tensor


def pool_lines(op: MaxPool, box: Box) -> PoolLines:
    """Below, the input with the highest centre. Above, the chord of ``max(x, c)`` for the input that can go highest,
    with c the most that any other can reach. Both are exact where one input always wins."""

    def members(values: Tensor) -> Tensor:
        return F.pad(values.flatten(2), (0, 1), value=-torch.inf)[:, :, op.members]

    def position(choice: Tensor) -> Tensor:
        return op.members.expand(*choice.shape[:2], -1, -1).gather(3, choice)[..., 0]

    lower, upper = box.ends
    highest = members(upper).topk(2, dim=3)
    above = position(highest.indices[..., :1])
    floor = lower.flatten(2).gather(2, above)
    rival = torch.maximum(highest.values[..., 1], floor)
    slope, intercept = chord(*Box.between(floor - rival, highest.values[..., 0] - rival))
    below = position(members(box.centre).argmax(dim=3, keepdim=True))
    return PoolLines(below, above, slope, intercept + rival * (1 - slope))
