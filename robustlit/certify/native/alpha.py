"""alpha-CROWN (Xu et al., 2021): gradient ascent on the slopes of the lines below the ReLUs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam  # unlike the class, this does not import the compiler, which takes over a second

from robustlit.certify.capture.graph import Graph, output_of
from robustlit.certify.engine import Pairs
from robustlit.certify.native.backward import Relaxation
from robustlit.certify.native.crown import bound_margins, bound_neurons, open_neurons, relax, replaced
from robustlit.certify.native.intervals import Box, Boxes, intersection, loose_steps, propagate
from robustlit.certify.native.windows import footprint
from robustlit.threat import Threat

STEPS = 20
_RATE, _DECAY = 0.5, 0.98
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0, "amsgrad": False}
_HIDDEN_GAIN = 0.5
"""The hidden neurons' slopes cost far more than the margins' own, and seldom add over this share of what those did."""
_VALUES = 2**23
"""The most row values held for one gradient: once for the margins, and once for all hidden layers together."""


def alpha_crown(
    graph: Graph, images: Tensor, pairs: Pairs, threat: Threat, *, goal: Tensor | None, budget: float | None
) -> Tensor:
    """(P,) bounds. Every margin has slopes of its own, and then so has every open hidden neuron.

    With a ``goal`` it stops once that is met, or once its progress shows that it will not be.
    """
    start = relax(graph, images, threat, parallel=False, budget=budget, both=True)
    size = max(1, _VALUES // footprint(graph, output_of(graph)).values)

    def ascend(start: Relaxation, chosen: dict[int, Tensor], pairs: Pairs, goal: Tensor | None) -> list[Tensor]:
        parts = [slice(first, first + size) for first in range(0, len(pairs.rows), size)]
        found = [_ascend(start, chosen, pairs.select(part), None if goal is None else goal[part]) for part in parts]
        return [torch.cat(ends) for ends in zip(*found, strict=True)]

    first, lower = ascend(start, {}, pairs, goal)
    further = lower.isfinite() if goal is None else (lower <= goal) & (lower + _HIDDEN_GAIN * (lower - first) > goal)
    for row in pairs.rows[further].unique().tolist():
        here, image = further & (pairs.rows == row), slice(row, row + 1)
        alone = relax(graph, images[image], threat, parallel=False, budget=budget, both=True)
        if chosen := _hidden_neurons(alone, budget):
            own = pairs._replace(rows=pairs.rows - row).select(here)
            lower[here] = lower[here].fmax(ascend(alone, chosen, own, None if goal is None else goal[here])[1])
    return lower


def _hidden_neurons(start: Relaxation, budget: float | None) -> dict[int, Tensor]:
    """The open neurons of each layer that memory and the budget allow slopes for."""
    loose, chosen = loose_steps(start.graph), {}
    for node in loose:
        cost = footprint(start.graph, node)
        most = _VALUES / (2 * cost.values)
        if budget is not None:
            most = min(most, budget / STEPS / cost.multiplications)
        chosen[node] = open_neurons(start.graph, node, start.boxes[node], most=int(most / len(loose)))
    return {node: neurons for node, neurons in chosen.items() if len(neurons)}


def _ascend(start: Relaxation, chosen: dict[int, Tensor], pairs: Pairs, goal: Tensor | None) -> tuple[Tensor, Tensor]:
    """The bounds at the first step, and the best of all steps."""
    slopes: dict[tuple[int, int], Tensor] = {}
    known = dict(start.boxes)

    def slope(node: int, relu: int, usual: Tensor, intercept: Tensor, shape: Sequence[int]) -> Tensor:
        if (node, relu) not in slopes:
            slopes[node, relu] = usual.expand(*shape).clone().requires_grad_()
        return torch.lerp(usual, slopes[node, relu], intercept.detach().sign())  # a stable ReLU keeps its own slope

    def bound() -> Tensor:
        relaxation = Relaxation(start.graph, {}, start.images, start.threat) if chosen else start

        def tighten(node: int, boxes: Boxes) -> Box:
            relaxation.boxes = boxes
            if node not in chosen:
                return known[node]
            ends = bound_neurons(relaxation, node, chosen[node], slopes=partial(slope, node))
            box = replaced(known[node], chosen[node], ends)
            with torch.no_grad():
                known[node] = intersection(box, known[node])
            # The best box so far, with the gradient of this one, which would otherwise get none once it falls behind.
            return Box(*(best + (part - part.detach()) for best, part in zip(known[node], box, strict=True)))

        if chosen:
            relaxation.boxes = propagate(start.graph, start.images, start.threat, tighten=tighten)
        winners, losers = pairs.winners[:, None], pairs.losers[:, None]
        return bound_margins(relaxation, pairs.rows, winners, losers, ibp=False, slopes=partial(slope, -1)).lower[:, 0]

    history: list[Tensor] = []
    moments: list[list[Tensor]] = []
    going = torch.ones_like(pairs.rows, dtype=torch.bool)
    for step in range(STEPS + 1):
        with torch.set_grad_enabled(step < STEPS):
            lower = bound()
            # A decided bound is frozen, so that it does not depend on how long the others go on.
            best = history[-1] if history else lower.detach()
            history.append(best.fmax(lower.detach()).where(going, best))
            if goal is not None:
                going &= ~_decided(history, goal)
            if not (slopes and lower.requires_grad and going.any()):
                break
            objective = lower[going].sum()
        gradients = torch.autograd.grad(objective, list(slopes.values()), materialize_grads=True)
        values, rises = [value.detach() for value in slopes.values()], [part.nan_to_num() for part in gradients]
        means, squares = moments = moments or [list(map(torch.zeros_like, values)) for _ in range(2)]
        taken = [torch.tensor(float(step)) for _ in values]
        adam(values, rises, means, squares, [], taken, lr=_RATE * _DECAY**step, maximize=True, **_ADAM)
        for value in values:
            value.clamp_(0, 1)
    return history[0], history[-1]


def _decided(history: list[Tensor], goal: Tensor) -> Tensor:
    best = history[-1]
    if len(history) <= 4:
        return best > goal
    hope = best + (best - history[-5]) / 4 * (STEPS + 1 - len(history))
    return (best > goal) | (hope <= goal)
