"""Seeing what a network does while it runs."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_WAYS_OUT = {
    *("tolist", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "__reduce_ex__"),
    *("data_ptr", "const_data_ptr", "storage", "untyped_storage", "apply_", "map_", "map2_"),
    *("__float__", "__int__", "__index__"),  # within a constructor, these dispatch nothing
}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
"""They read the tensors in a list without any operator."""


class Watcher(TorchDispatchMode):
    """Sees every operator that PyTorch dispatches."""

    def see(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the operator, and give its result."""
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # or, under TorchScript, `Leaks` would report the watcher itself
            return self.see(func, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first call imports the compiler, which takes seconds


class Leaks(TorchFunctionMode):
    """Reports each tensor whose values or memory are reached without an operator, and the way."""

    def __init__(self, report: Callable[[object, str], None]) -> None:
        super().__init__()
        self.report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":  # of a property
            name = getattr(getattr(func.__self__, "fget", None), "__name__", "")
        if name in _WAYS_OUT or name in _CONSTRUCTORS:
            given = [*args, *(kwargs or {}).values()]
            for argument in leaves(part for part in given if name in _WAYS_OUT or isinstance(part, list | tuple)):
                self.report(argument, name)
        return func(*args, **(kwargs or {}))


@contextmanager
def eagerly() -> Iterator[None]:
    """Compiled and scripted layers run operator by operator, so that each can be watched."""
    compiled = "torch._dynamo" in sys.modules  # importing it takes seconds
    with torch.compiler.set_stance("force_eager") if compiled else nullcontext(), torch.jit.optimized_execution(False):
        yield


def has_hooks(layer: nn.Module) -> bool:
    """Whether calling it may do more than its class says."""
    everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(everywhere or layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def is_dense(value: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor with one storage."""
    return isinstance(value, Tensor) and value.layout == torch.strided


def leaves(arguments: Iterable[Any]) -> list[Any]:
    """An operator's arguments or results, with their lists opened. ``torch``'s own trees take ten times as long."""
    return [leaf for item in arguments for leaf in (leaves(item) if isinstance(item, list | tuple) else (item,))]


def each_leaf(change: Callable[[Any], Any], argument: Any) -> Any:
    return [change(item) for item in argument] if isinstance(argument, list | tuple) else change(argument)
