"""Taking a gradient, and telling a network that has none from a backward pass that failed."""

import re
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from robustlit.errors import InputError, RobustlitError

T = TypeVar("T")

_NO_DERIVATIVE = re.compile(
    r"call numpy\(\) on Tensor that requires grad"
    r"|export tensors that require gradient"
    r"|(n't|not) support automatic differentiation"
    r"|derivative for .* is not implemented"
    r"|must implement either the backward or vjp"
    r"|no autograd formula"
)


class NoGradient(InputError):
    """The graph is cut: by NumPy, by integers, or by an operator with no derivative."""


def gradient_of(forward: Callable[[Tensor], Tensor], points: Tensor, *, mend: bool = False) -> Tensor:
    """The gradient of the sum of ``forward(points)``. Any failure but a cut graph or a full memory is an error.

    With ``mend``, a NaN stays in the unit where it arose instead of spreading to every pixel before it.
    """

    def differentiate(*, mending: bool) -> Tensor:
        with torch.enable_grad():
            leaf = points.detach().requires_grad_()
            total = forward(leaf).sum()
            if total.grad_fn is not None:
                if mending:
                    _contain_nan(total.grad_fn)
                if (gradient := torch.autograd.grad(total, leaf, allow_unused=True)[0]) is not None:
                    return gradient
        raise NoGradient("autograd finds no path from the image to the logits")

    try:
        gradient = despite_determinism(lambda: differentiate(mending=False))
        if mend and not gradient.sum().isfinite():
            gradient = despite_determinism(lambda: differentiate(mending=True))
    except (torch.OutOfMemoryError, RobustlitError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if _NO_DERIVATIVE.search(cause) or (isinstance(error, NotImplementedError) and not cause):
            raise NoGradient(cause or "a backward pass is not implemented") from error
        raise RobustlitError(
            f"the attack cannot take the network's gradient: {type(error).__name__}: {cause} "
            "(if it is meant to have none, detach its logits)"
        ) from error
    return gradient


def despite_determinism(work: Callable[[], T]) -> T:
    """Run ``work``, and again without torch's ban on kernels that add in no fixed order if that stopped it."""
    try:
        return work()
    except RuntimeError as error:
        if not torch.are_deterministic_algorithms_enabled() or "deterministic" not in str(error).lower():
            raise
        kernel = str(error).partition(",")[0]
    warnings.warn(f"attacks may differ by rounding from run to run: {kernel}", stacklevel=1)
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        return work()
    finally:
        torch.use_deterministic_algorithms(True, warn_only=warn_only)


def nodes_behind(root: Node | None) -> set[Node]:
    """The whole of autograd's graph."""
    seen, waiting = set(), [root]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def _contain_nan(root: Node) -> None:
    def zeroed(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return tuple(None if gradient is None else gradient.nan_to_num(0, 0, 0) for gradient in gradients)

    for node in nodes_behind(root):
        if node.next_functions:  # a parameter's own node outlives this pass
            node.register_hook(zeroed)
