"""The one module that imports auto_LiRPA, uses its private names or patches it.

It makes release 0.3 run on current PyTorch and NumPy, keeps it quiet, and replaces those of its rules that fail, stall
or give false bounds.
"""

import copy
import importlib
import io
import logging
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cache, partial
from importlib.util import find_spec
from math import prod
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustlit.certify.capture import UnsupportedNetwork
from robustlit.certify.capture.graph import Scale
from robustlit.certify.engine import Interval
from robustlit.certify.lirpa.curves import CURVES, Curve, rounding_unit
from robustlit.certify.published import relaxed_range
from robustlit.errors import InputError
from robustlit.modes import keeping_random_state
from robustlit.threat import Threat
from robustlit.torch_private import old_onnx_exporter, patched

INSTALL = "pip install appdirs packaging && pip install --no-deps auto_LiRPA==0.3"
_ROUNDINGS = 16


def installed() -> bool:
    return find_spec("auto_LiRPA") is not None and find_spec("appdirs") is not None


@cache
def library() -> Any:
    """auto_LiRPA, imported without the folder, the root log handler and the warning filters that it would add."""
    if not installed():
        raise InputError(f"auto_LiRPA is not installed: {INSTALL}")
    with (
        warnings.catch_warnings(record=True),  # it overrides any filter
        patched(importlib.import_module("appdirs"), "user_data_dir", lambda *_: tempfile.gettempdir()),
        patched(logging, "basicConfig", lambda **_: None),
        patched(logging.getLogger("torch.utils.cpp_extension"), "disabled", True),
        _as_of_old(),
    ):
        module = importlib.import_module("auto_LiRPA")
    logging.getLogger("auto_LiRPA.utils").disabled = True
    module.backward_bound.tqdm = lambda steps, **_: steps
    if _is_old():
        # Its own versions of these only rename parameters, by private interfaces that have since changed.
        del module.BoundedModule._named_members, module.BoundedModule.register_parameter
    return module


@cache
def _is_old() -> bool:
    """Read from the source, as it must be known before the import, and a checkout has no metadata."""
    spec = find_spec("auto_LiRPA")
    return bool(spec and spec.origin and "__version__ = '0.3'" in Path(spec.origin).read_text(encoding="utf-8"))


@contextmanager
def _as_of_old() -> Iterator[None]:
    """What release 0.3 expects of NumPy and PyTorch."""
    with ExitStack() as stack:
        if _is_old():
            stack.enter_context(old_onnx_exporter())
            sys.modules["numpy.lib.arraysetops"] = SimpleNamespace(isin=np.isin)  # type: ignore[assignment]
            stack.callback(sys.modules.pop, "numpy.lib.arraysetops")
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Silence auto_LiRPA's prints and warnings, and turn its failures into one line."""
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedNetwork(f"auto_LiRPA cannot bound {_culprit(error)}") from error


def _culprit(error: Exception) -> str:
    cause = f"{type(error).__name__}: {(str(error).splitlines() or ['no message'])[0][:160]}"
    where, traceback = "the network", error.__traceback__
    while traceback:
        scope = traceback.tb_frame.f_locals
        if scope.get("unsupported_ops"):
            return f"the network: it uses {', '.join(sorted({node.op for node in scope['unsupported_ops']}))}"
        if isinstance(scope.get("self"), library().bound_ops.Bound):
            where = f"the network's {kind(scope['self'])}"
        traceback = traceback.tb_next
    return f"{where} ({cause})"


def bounded_module(
    network: nn.Module, images: Tensor, custom_ops: dict[str, type] | None = None, **options: Any
) -> Any:
    """auto_LiRPA's own ``BoundedModule``, of a copy of the network, as it moves, runs and reloads what it is given."""
    lirpa = library()
    unchecked = patched(lirpa.BoundedModule, "check_incompatible_nodes", lambda *_, **__: None)  # it turns dropout on
    with quietly(), keeping_random_state(images.device), torch.enable_grad(), unchecked, _as_of_old():
        return lirpa.BoundedModule(
            copy.deepcopy(network), images, bound_opts=options, device=images.device, custom_ops=custom_ops
        )


def kind(node: Any) -> str:
    return type(node).__name__.removeprefix("Bound")


def perturbed(centres: Tensor, threat: Threat) -> Any:
    """The input for ``compute_bounds``.

    Under L2, auto_LiRPA starts intervals at width 0 and trusts the first layer to widen them, which is unsound if that
    layer normalises. So intervals always start from a box around the ball, and only backward bounds see the ball.
    """
    lirpa = library()
    lower, upper = (centres - threat.sphere, centres + threat.sphere) if threat.sphere else threat.box(centres)
    box = lirpa.PerturbationLpNorm(norm=np.inf, eps=threat.eps, x_L=lower, x_U=upper)
    if threat.sphere:
        box.concretize = lirpa.PerturbationLpNorm(norm=2, eps=threat.sphere).concretize
    return lirpa.BoundedTensor(centres, box)


def repair(bounded: Any) -> None:
    bounded.restore_sparse_bounds = MethodType(_keep_stable, bounded)
    for node in bounded.children():
        node.get_bias = partial(_keeping_nan, node.get_bias)
        if kind(node) == "Params":
            node.forward = MethodType(lambda self: self.param, node)  # its own sets requires_grad on the parameter
        elif kind(node) in CURVES:
            node.bound_relax = partial(_relax, node, CURVES[kind(node)])
            node.interval_propagate = partial(_range, CURVES[kind(node)])
            if hasattr(node, "opt_stage"):
                node.init_linear_relaxation = partial(_one_line_a_row, node.init_linear_relaxation)
        elif kind(node) == "Conv" and len(node.output_shape) == 4:
            node.bound_backward = partial(_through_convolution, node)
        elif kind(node) == "MaxPool":
            node.bound_backward = partial(_through_pooling, node)
        elif kind(node) == "Mul":
            node.interval_propagate = partial(_widened, node)
        elif hasattr(node, "_relu_mask_alpha"):
            node._relu_mask_alpha = partial(_free_slopes, node._relu_mask_alpha)


@contextmanager
def relu_lines(bounded: Any, *, parallel: bool, published: bool) -> Iterator[None]:
    """Choose the lower line of each ReLU. If ``published``, intervals settle no sign that its lines would not."""
    with ExitStack() as stack:
        for relu in bounded.relus:
            relu.relu_options = "same-slope" if parallel else "adaptive"
            if published:
                stack.enter_context(patched(relu, "interval_propagate", partial(relaxed_range, parallel=parallel)))
        yield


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


def _keeping_nan(get_bias: Any, rows: Any, intercepts: Tensor) -> Any:
    """After an overflow in one image, auto_LiRPA leaves out the intercepts of the whole batch."""
    total = get_bias(rows, intercepts)
    dropped = isinstance(rows, Tensor) and not isinstance(total, Tensor)
    return (rows * intercepts).reshape(*rows.shape[:2], -1).sum(dim=2) if dropped else total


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


def _through_pooling(node: Any, lower: Any, upper: Any, source: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Its lines come from comparisons, which make a constant 0 of an interval that is not a number."""
    rows, low, high = type(node).bound_backward(node, lower, upper, source, *args, **kwargs)
    spoiled = 0 * (source.upper - source.lower).detach().flatten(1).amax(dim=1)
    return rows, low if lower is None else low + spoiled, high if upper is None else high + spoiled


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
