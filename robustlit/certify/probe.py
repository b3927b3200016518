"""A few gradient steps into each region. No bound can exceed a margin seen there, so none is spent on one that fell."""

from collections.abc import Callable

import torch
from torch import Tensor

from robustlit.analysis import Record
from robustlit.certify.engine import Pairs
from robustlit.threat import Region

_STEPS = (1.0, 1.0, 0.5, 0.25)
"""As shares of the radius."""
_AT_ONCE = 2**17
"""Pixel values."""


class Probe:
    """Keeps the logits of the points that it has visited, and gives the record those that look like examples."""

    def __init__(self, network: Callable[[Tensor], Tensor], record: Record, logits: Tensor) -> None:
        self.network, self.record, self.logits = network, record, logits
        self.seen = logits[:, None]

    def least(self, pairs: Pairs) -> Tensor:
        """(P,) the least that each margin has been."""
        return (self.seen[pairs.rows, :, pairs.winners] - self.seen[pairs.rows, :, pairs.losers]).amin(dim=1)

    def least_against(self, winners: Tensor) -> Tensor:
        """(N, K) the least that each image's winner has led each class by."""
        return (self.seen.take_along_dim(winners[:, None, None], dim=2) - self.seen).amin(dim=1)

    def push(self, winners: Tensor, aims: Tensor) -> None:
        """Try to lift one of each image's (N, K) ``aims`` above its winner."""
        seen, pixels = self.logits[:, None].repeat(1, len(_STEPS), 1), self.record.batch.images.shape[1:].numel()
        for rows in aims.any(dim=1).nonzero()[:, 0].split(max(1, _AT_ONCE // pixels)):
            if len(rows):
                seen[rows] = self._descend(rows, winners[rows], aims[rows])
        self.seen = torch.cat([self.seen, seen], dim=1)

    def sift(self, pairs: Pairs) -> Pairs:
        """Push against the safest margin of each image, and keep those that still stand."""
        if not len(pairs.rows):
            return pairs
        least = self.least(pairs)
        safest = least == least.new_zeros(len(self.logits)).scatter_reduce(0, pairs.rows, least, "amax")[pairs.rows]
        rows, winners, losers = pairs.select(safest)
        aims = torch.zeros_like(self.logits, dtype=torch.bool)
        aims[rows, losers] = True
        self.push(rows.new_zeros(len(aims)).scatter_reduce(0, rows, winners, "amax"), aims)
        return pairs.select(self.least(pairs) > 0)

    @torch.enable_grad()
    def _descend(self, rows: Tensor, winners: Tensor, aims: Tensor) -> Tensor:
        record, seen = self.record, []
        region = record.threat.around(record.batch.images[rows])
        points = region.origin.clone().requires_grad_()
        logits = self.network(region.render(points))
        for step in _STEPS:
            lift = logits.masked_fill(~aims, -torch.inf).amax(dim=1).sum() - logits.gather(1, winners[:, None]).sum()
            move = region.downhill(_slope(-lift, points, region), points.detach())
            points = region.project(points.detach() + step * record.threat.eps * move).requires_grad_()
            logits = self.network(region.render(points))
            seen.append(logits.detach())
            if (news := record.telling[rows, logits.argmax(dim=1)]).any():
                record.submit(rows[news], points[news], "probe")
        return torch.stack(seen, dim=1)


def _slope(loss: Tensor, points: Tensor, region: Region) -> Tensor:
    """Zero where the threat's ``render`` has no gradient, as proofs need none."""
    try:
        return torch.autograd.grad(loss, points, materialize_grads=True)[0]
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or (region.in_pixels and loss.requires_grad):
            raise
        return torch.zeros_like(points)
