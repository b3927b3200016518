"""Changing how some of torch's functions are differentiated, inside any network and without editing it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Interception(TorchFunctionMode):
    """While active, ``substitute`` is offered every call, and ``used`` tells whether it took one."""

    used = False

    def substitute(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The call's result, or None to leave it to torch."""
        raise NotImplementedError

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (result := self.substitute(func, args, kwargs or {})) is None:
            return func(*args, **(kwargs or {}))
        self.used = True
        return result
