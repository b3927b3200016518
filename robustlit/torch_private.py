"""Every use of a private name of torch or torchvision, none of which has a public counterpart.

Either may change them in any release. tests/test_private.py tries each, and finds any that are used elsewhere.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

See = Callable[[Any, Any, dict[str, Any]], Any]
"""Is given a function, its arguments and its keywords in place of a call, and gives the result."""

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_CALLING = nn.Module._call_impl.__code__


class Operators(TorchDispatchMode):
    """While active, every operator that PyTorch dispatches goes through ``see``, also in TorchScript."""

    def __init__(self, see: See) -> None:
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unintercepted():  # or, under TorchScript, a function mode would see the work of `see` itself
            if torch.is_inference_mode_enabled() and _is_composite(func):
                with self:  # in other modes, autograd has taken such an operator apart already
                    return func._op_dk(_COMPOSITE, *args, **(kwargs or {}))
            return self.see(func, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first call imports the compiler, which takes seconds


def _is_composite(func: Any) -> bool:
    return func.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)


def unintercepted() -> AbstractContextManager[Any]:
    """No ``TorchFunctionMode`` sees the calls in this block."""
    return torch._C.DisableTorchFunction()


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_operator(value: object) -> bool:
    return isinstance(value, torch._ops.OpOverload)


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def version_of(tensor: Tensor) -> int:
    """It rises with every write in place."""
    return tensor._version


def seal(tensor: Tensor) -> None:
    """Mark the memory as copy-on-write. Whoever then asks for its address lifts the mark, at no cost in copying.

    So any chance to write to it shows, even where the write changes nothing on this image.
    """
    torch._lazy_clone(tensor)


def unseal(tensor: Tensor) -> bool:
    """Lift the mark, and say whether it was still there."""
    intact = torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
    tensor.untyped_storage().data_ptr()
    return intact


def has_hooks(layer: nn.Module) -> bool:
    """Whether calling it may do more than its class says."""
    everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(everywhere or layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def running_modules() -> Iterator[nn.Module]:
    """Those on the call stack, innermost first. Unlike hooks, this changes nothing about how they run."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is _CALLING:
            yield frame.f_locals["self"]
        frame = frame.f_back


def put_parameter(module: nn.Module, name: str, tensor: Any) -> None:
    """It may be a computed tensor, which keeps its history."""
    module._parameters[name] = tensor


def samples_of(dataset: Any) -> list[tuple[str, int]]:
    """The files and labels of torchvision's GTSRB, without opening any."""
    return dataset._samples


@contextmanager
def patched(owner: Any, name: str, value: object) -> Iterator[None]:
    """Give a library's module, class or object an attribute for a while."""
    missing = object()
    before = vars(owner).get(name, missing)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is missing else setattr(owner, name, before)


@contextmanager
def old_onnx_exporter() -> Iterator[None]:
    """Brings back two parts of torch 1's exporter, which auto_LiRPA 0.3 uses."""
    from torch.onnx._internal.torchscript_exporter._globals import GLOBALS

    def set_opset(version: int) -> None:
        GLOBALS.export_onnx_opset_version = version

    with (
        patched(importlib.import_module("torch.onnx.symbolic_helper"), "_set_opset_version", set_opset),
        patched(torch._C.Node, "__getitem__", lambda node, name: getattr(node, node.kindOf(name))(name)),
    ):
        yield
