"""Replacements for those of auto_LiRPA's rules that fail, stall or give false bounds."""

from functools import partial
from math import prod
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from robustlit.certify.capture.graph import Scale
from robustlit.certify.engine import Interval
from robustlit.certify.lirpa.curves import CURVES, Curve, rounding_unit
from robustlit.certify.lirpa_bridge import kind

_ROUNDINGS = 16


def repair(bounded: Any) -> None:
    bounded.restore_sparse_bounds = MethodType(_keep_stable, bounded)
    for node in bounded.children():
        if kind(node) == "Params":
            node.forward = MethodType(lambda self: self.param, node)  # its own sets requires_grad on the parameter
        elif kind(node) in CURVES:
            node.bound_relax = partial(_relax, node, CURVES[kind(node)])
            node.interval_propagate = partial(_range, CURVES[kind(node)])
            if hasattr(node, "opt_stage"):
                node.init_linear_relaxation = partial(_one_line_a_row, node.init_linear_relaxation)
        elif kind(node) == "Conv" and len(node.output_shape) == 4:
            node.bound_backward = partial(_through_convolution, node)
        elif kind(node) == "Mul":
            node.interval_propagate = partial(_widened, node)
        elif hasattr(node, "_relu_mask_alpha"):
            node._relu_mask_alpha = partial(_free_slopes, node._relu_mask_alpha)


def measure_first_layers(bounded: Any, *, on_ellipsoid: bool) -> None:
    """Under L2, the intervals of the layers with only fixed elementwise maps between them and the image are exact."""

    def plain(node: Any) -> bool:
        elementwise = kind(node) in ("Reshape", "Flatten") or isinstance(getattr(node, "op", None), Scale)
        return kind(node) == "Input" or (elementwise and plain(node.inputs[0]))

    for node in bounded.children():
        if kind(node) in ("Conv", "Linear") and plain(node.inputs[0]):
            node.__dict__.pop("interval_propagate", None)
            if on_ellipsoid:
                node.interval_propagate = partial(_on_ellipsoid, node)


def _on_ellipsoid(node: Any, *inputs: Any, C: Tensor | None = None) -> Any:
    """The interval of a first layer, given the box around its input's axis-aligned ellipsoid."""
    if C is not None:
        return type(node).interval_propagate(node, *inputs, C=C)
    (lower, upper), (weight, _), *rest = inputs
    biases = [bias for bias, _ in rest]
    centre = node.forward((upper + lower) / 2, weight, *biases)
    squared = node.forward(((upper - lower) / 2).square(), weight.square(), *map(torch.zeros_like, biases))
    radius = squared.clamp_min(torch.finfo(squared.dtype).tiny).sqrt()
    return centre - radius, centre + radius


def _keep_stable(bounded: Any, node: Any, which: Any, count: int, *known: Any, **new: Any) -> None:
    """auto_LiRPA bounds a neuron backward in all images if its sign is open in one, which may open it in others."""
    *flag, lower, upper = known if len(known) == 2 else known[0]  # releases 0.3 and 0.7
    if count:  # under autocast, the two kinds of bound differ in precision
        lower, upper = lower.to(node.lower.dtype), upper.to(node.lower.dtype)
    type(bounded).restore_sparse_bounds(
        bounded, node, which, count, *([(*flag, lower, upper)] if flag else [lower, upper]), **new
    )
    stable = (lower >= 0) | (upper <= 0)
    node.lower, node.upper = lower.detach().where(stable, node.lower), upper.detach().where(stable, node.upper)


def _through_convolution(node: Any, lower: Any, upper: Any, image: Any, *constants: Any, **_: Any) -> tuple[Any, ...]:
    """Release 0.3 gets the size wrong where the two axes differ in kernel, stride or padding."""
    weight, *biases = (constant.param for constant in constants)
    geometry = zip(image.output_shape[2:], weight.shape[2:], node.stride, node.padding, node.dilation, strict=True)
    extra = [(size + 2 * pad - gap * (kernel - 1) - 1) % step for size, kernel, step, pad, gap in geometry]

    def carry(rows: Tensor | None) -> tuple[Tensor | None, Any]:
        if rows is None:
            return None, 0
        flat = rows.flatten(0, 1)
        flat = F.conv_transpose2d(flat, weight, None, node.stride, node.padding, extra, node.groups, node.dilation)
        return flat.unflatten(0, rows.shape[:2]), sum(rows.sum(dim=(3, 4)) @ bias for bias in biases)

    (below, low), (above, high) = carry(lower), carry(upper)
    return [(below, above), *[(None, None)] * len(constants)], low, high


def _one_line_a_row(initialise: Any, source: Any, dim_opt: Any = None) -> None:
    """Release 0.3 makes a slope for each neuron of a later convolution, but room for only one a channel."""
    initialise(source, prod(dim_opt) if isinstance(dim_opt, tuple | list) else dim_opt)


def _relax(node: Any, curve: Curve, source: Any, *args: Any, **kwargs: Any) -> None:
    type(node).bound_relax(node, source, *args, **kwargs)
    inputs = Interval(source.lower, source.upper)
    node.lw, node.uw = curve.slopes(node.lw, node.uw, inputs)
    node.lb, node.ub = curve.gaps(node.lw, inputs).lower, curve.gaps(node.uw, inputs).upper


def _range(curve: Curve, inputs: Any) -> Any:
    return _with_room(*curve.range(Interval(*inputs)))


def _widened(node: Any, *inputs: Any) -> Any:
    return _with_room(*type(node).interval_propagate(node, *inputs))


def _with_room(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """The next layer works by centre and radius, which loses the near end of a vast interval in rounding."""
    room = _ROUNDINGS * rounding_unit(lower) * (upper - lower).detach()
    return lower - room, upper + room


def _free_slopes(masked: Any, lower: Tensor, upper: Tensor, *slopes: Any, **options: Any) -> tuple[Any, ...]:
    """The slopes of alpha-CROWN start at 0 or 1, where the gradient of auto_LiRPA's ``clamp`` is 0 from torch 2.14."""
    fixed = masked(lower, upper, *(x.detach() if isinstance(x, Tensor) else x for x in slopes), **options)
    undecided = (lower < 0) & (upper > 0)
    pairs = zip(fixed[:2], slopes[:2], strict=True)
    return *(None if free is None else value + (free - free.detach()) * undecided for value, free in pairs), fixed[2]
