"""The one module that imports auto_LiRPA. It makes release 0.3 run on current PyTorch and NumPy, and keeps it quiet."""

import copy
import importlib
import io
import logging
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from robustlit.certify.engine import UnsupportedNetwork, transpose
from robustlit.errors import InputError
from robustlit.modes import keeping_random_state
from robustlit.threat import Threat

INSTALL = "pip install appdirs packaging && pip install --no-deps auto_LiRPA==0.3"

_TRUSTED = {
    *("Input", "Conv", "ConvTranspose", "Linear", "MatMul", "BatchNormalization", "Add", "Sub", "Neg", "Mul"),
    *("Relu", "LeakyRelu", "Tanh", "Sigmoid", "Abs", "Sqr", "Exp", "Sin", "Cos", "Atan"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum", "Dropout", "Identity"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Slice", "Split", "Gather"),
}
"""Its other rules may give false bounds: those for powers and quotients do, and logarithms need a positive box."""


def installed() -> bool:
    return find_spec("auto_LiRPA") is not None and find_spec("appdirs") is not None


@cache
def library() -> Any:
    """auto_LiRPA, imported without the folder, the root log handler and the warning filters that it would add."""
    if not installed():
        raise InputError(f"auto_LiRPA is not installed: {INSTALL}")
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(record=True))  # it overrides any filter
        stack.enter_context(patch("appdirs.user_data_dir", lambda *_: tempfile.gettempdir()))
        stack.enter_context(patch("logging.basicConfig"))
        stack.enter_context(patch.object(logging.getLogger("torch.utils.cpp_extension"), "disabled", True))
        if _is_old():
            stack.enter_context(_old_imports())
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
def _old_imports() -> Iterator[None]:
    from torch.onnx._internal.torchscript_exporter._globals import GLOBALS

    def set_opset(version: int) -> None:
        GLOBALS.export_onnx_opset_version = version

    symbolic_helper = importlib.import_module("torch.onnx.symbolic_helper")
    sys.modules["numpy.lib.arraysetops"] = SimpleNamespace(isin=np.isin)  # type: ignore[assignment]
    try:
        with patch.object(symbolic_helper, "_set_opset_version", set_opset, create=True):
            yield
    finally:
        del sys.modules["numpy.lib.arraysetops"]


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


def bounded_module(network: nn.Module, images: Tensor, **options: Any) -> Any:
    """auto_LiRPA's own ``BoundedModule``, of a copy of the network, as it moves, runs and reloads what it is given."""
    lirpa = library()
    with quietly(), keeping_random_state(images.device), torch.enable_grad(), ExitStack() as stack:
        stack.enter_context(patch.object(lirpa.BoundedModule, "check_incompatible_nodes"))  # would switch dropout on
        if _is_old():
            stack.enter_context(patch.object(torch._C.Node, "__getitem__", _attribute, create=True))
        return lirpa.BoundedModule(copy.deepcopy(network), images, bound_opts=options, device=images.device)


def convert(network: nn.Module, images: Tensor) -> Any:
    """The same, with the rules replaced that fail or give wrong bounds."""
    bounded = bounded_module(
        network,
        images,
        conv_mode="matrix",  # `patches` fails on residual networks with pooling
        crown_batch_size=512,  # keeps memory in check
        minimum_sparsity=1,
        sparse_features_alpha=False,
    )
    bounded.eval()
    bounded.varying = _varying(bounded)
    bounded.restore_sparse_bounds = MethodType(_keep_stable, bounded)
    for node in bounded.children():
        if node.name in bounded.varying and not _is_trusted(bounded, node):
            raise UnsupportedNetwork(f"auto_LiRPA's bounds for the network's {kind(node)} cannot be trusted")
        if kind(node) == "AveragePool":
            node.bound_backward = MethodType(_transposed, node)
        if _is_old() and is_fixed_affine(bounded, node):
            rule = _FixedAffine(bounded, node)
            node.bound_backward, node.interval_propagate, node.requires_input_bounds = rule.backward, rule.interval, []
            node.nonlinear = False
        if kind(node) == "Params":
            node.forward = MethodType(lambda self: self.param, node)  # its own sets requires_grad on the parameter
    return bounded


def _is_trusted(bounded: Any, node: Any) -> bool:
    if kind(node) == "LeakyRelu":
        return 0 <= node.attr["alpha"] <= 1
    return kind(node) in _TRUSTED or is_fixed_affine(bounded, node)


def _keep_stable(bounded: Any, node: Any, which: Any, count: int, *known: Any, **new: Any) -> None:
    """auto_LiRPA bounds a neuron backward in all images if its sign is open in one, which may open it in others."""
    type(bounded).restore_sparse_bounds(bounded, node, which, count, *known, **new)
    lower, upper = known if _is_old() else known[0][1:]
    stable = (lower >= 0) | (upper <= 0)
    node.lower, node.upper = lower.detach().where(stable, node.lower), upper.detach().where(stable, node.upper)


def _transposed(node: Any, lower: Tensor | None, upper: Tensor | None, *_: Any, **__: Any) -> tuple[Any, int, int]:
    """Backward through average pooling, whose stride and padding release 0.3 ignores."""

    def carry(rows: Tensor) -> Tensor:
        flat = rows.flatten(0, 1)
        return transpose(node.forward, flat, [node.input_shape[1:]])[0].unflatten(0, rows.shape[:2])

    return [tuple(None if rows is None else carry(rows) for rows in (lower, upper))], 0, 0


def kind(node: Any) -> str:
    return type(node).__name__.removeprefix("Bound")


def _varying(bounded: Any) -> set[str]:
    """The names of the nodes whose values depend on the image's."""
    names: set[str] = set()
    queue = [node for node in bounded.children() if kind(node) == "Input"]
    while queue:
        node = queue.pop()
        if node.name not in names and kind(node) != "Shape":
            names.add(node.name)
            queue += [bounded[name] for name in node.output_name]
    return names


def is_fixed_affine(bounded: Any, node: Any) -> bool:
    """Whether the node is elementwise arithmetic with a constant."""
    varies = [source.name in bounded.varying for source in node.inputs]
    if kind(node) not in ("Add", "Sub", "Mul", "Div") or sum(varies) != 1 or (kind(node) == "Div" and varies[1]):
        return False
    return node.output_shape == node.inputs[varies.index(True)].output_shape


class _FixedAffine:
    """Release 0.3 fails on, or miscounts, constants that broadcast, such as those of input normalisation."""

    def __init__(self, bounded: Any, node: Any) -> None:
        self.bounded, self.node, self.side = bounded, node, int(node.inputs[1].name in bounded.varying)

    def parts(self) -> tuple[Any, Any]:
        constant = self.bounded.get_forward_value(self.node.inputs[1 - self.side])
        match kind(self.node):
            case "Add":
                return 1, constant
            case "Sub":
                return (-1, constant) if self.side else (1, -constant)
            case "Mul":
                return constant, 0
        return 1 / constant, 0

    def interval(self, *inputs: Any) -> tuple[Tensor, Tensor]:
        scale, shift = self.parts()
        one, other = (end * scale + shift for end in inputs[self.side])
        return torch.minimum(one, other), torch.maximum(one, other)

    def backward(self, lower: Tensor | None, upper: Tensor | None, *_: Any) -> tuple[list[Any], Any, Any]:
        scale, shift = self.parts()
        carried: list[Any] = [(None, None), (None, None)]
        carried[self.side] = tuple(None if rows is None else rows * scale for rows in (lower, upper))
        low, high = (0 if rows is None else (rows * shift).flatten(2).sum(dim=2) for rows in (lower, upper))
        return carried, low, high


def _attribute(node: Any, name: str) -> Any:
    return getattr(node, node.kindOf(name))(name)


def perturbed(centres: Tensor, threat: Threat) -> Any:
    """The input for ``compute_bounds``.

    Under L2, auto_LiRPA starts intervals at width 0 and trusts the first layer to widen them, which is unsound if that
    layer normalises. So intervals always start from a box around the ball, and only backward bounds see the ball.
    """
    lirpa = library()
    lower, upper = threat.box(centres) if threat.norm == "linf" else (centres - threat.eps, centres + threat.eps)
    box = lirpa.PerturbationLpNorm(norm=np.inf, eps=threat.eps, x_L=lower, x_U=upper)
    if threat.norm == "l2":
        box.concretize = lirpa.PerturbationLpNorm(norm=2, eps=threat.eps).concretize
    return lirpa.BoundedTensor(centres, box)
