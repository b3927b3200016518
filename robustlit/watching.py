"""Seeing what a network does while it runs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustlit.torch_private import See, compiler_is_loaded, schema_of

_WAYS_OUT = {
    *("tolist", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "__reduce_ex__"),
    *("data_ptr", "const_data_ptr", "storage", "untyped_storage", "apply_", "map_", "map2_"),
    *("__float__", "__int__", "__index__"),  # within a constructor, these dispatch nothing
}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
"""They read the tensors in a list without any operator."""


class Calls(TorchFunctionMode):
    """While active, every call from Python to one of torch's functions goes through ``see``."""

    def __init__(self, see: See) -> None:
        super().__init__()
        self.see = see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.see(func, args, kwargs or {})


def leaks(report: Callable[[object, str], None]) -> Calls:
    """Reports each tensor whose values or memory are reached without an operator, and the way."""

    def see(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":  # of a property
            name = getattr(getattr(func.__self__, "fget", None), "__name__", "")
        if name in _WAYS_OUT or name in _CONSTRUCTORS:
            given = [*args, *kwargs.values()]
            for argument in leaves(part for part in given if name in _WAYS_OUT or isinstance(part, list | tuple)):
                report(argument, name)
        return func(*args, **kwargs)

    return Calls(see)


@contextmanager
def eagerly() -> Iterator[None]:
    """Compiled and scripted layers run operator by operator, so that each can be watched."""
    compiled = compiler_is_loaded()  # loading it takes seconds
    with torch.compiler.set_stance("force_eager") if compiled else nullcontext(), torch.jit.optimized_execution(False):
        yield


def by_name(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """An operator's arguments, in order, with its defaults filled in."""
    defaults = {argument.name: argument.default_value for argument in schema_of(operator).arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def is_dense(value: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor with one storage."""
    return isinstance(value, Tensor) and value.layout == torch.strided


def leaves(arguments: Iterable[Any]) -> list[Any]:
    """An operator's arguments or results, with their lists opened. ``torch``'s own trees take ten times as long."""
    return [leaf for item in arguments for leaf in (leaves(item) if isinstance(item, list | tuple) else (item,))]


def each_leaf(change: Callable[[Any], Any], argument: Any) -> Any:
    return [change(item) for item in argument] if isinstance(argument, list | tuple) else change(argument)
