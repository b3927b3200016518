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
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from robustlit.certify.capture import UnsupportedNetwork
from robustlit.errors import InputError
from robustlit.modes import keeping_random_state
from robustlit.threat import Threat

INSTALL = "pip install appdirs packaging && pip install --no-deps auto_LiRPA==0.3"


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


def bounded_module(
    network: nn.Module, images: Tensor, custom_ops: dict[str, type] | None = None, **options: Any
) -> Any:
    """auto_LiRPA's own ``BoundedModule``, of a copy of the network, as it moves, runs and reloads what it is given."""
    lirpa = library()
    with quietly(), keeping_random_state(images.device), torch.enable_grad(), ExitStack() as stack:
        stack.enter_context(patch.object(lirpa.BoundedModule, "check_incompatible_nodes"))  # would switch dropout on
        if _is_old():
            stack.enter_context(patch.object(torch._C.Node, "__getitem__", _attribute, create=True))
        return lirpa.BoundedModule(
            copy.deepcopy(network), images, bound_opts=options, device=images.device, custom_ops=custom_ops
        )


def kind(node: Any) -> str:
    return type(node).__name__.removeprefix("Bound")


def _attribute(node: Any, name: str) -> Any:
    return getattr(node, node.kindOf(name))(name)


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
