"""Finding Python state that a network both changes and reads, such as a counter that switches a layer on.

No number of calls would show what such state does later. So whatever one call changed is hidden from the next, behind
a stand-in that can be added to but not looked at: a network that only keeps a tally or a log runs as before.
"""

import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial
from io import IOBase
from itertools import islice
from operator import setitem
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from torch import Tensor, nn

_DEPTH = 8
"""How many references are followed from a layer."""
_MOST_ITEMS = 1_000
_PLAIN = (int, float, complex, str, bytes, np.generic, type(None))


class _Slot(NamedTuple):
    name: str
    value: Any
    put: Callable[[Any], None]


class _Hidden:
    """Takes any write, and gives back only what it was given."""

    def __init__(self) -> None:
        self.given: dict[Any, Any] = {}

    def __setitem__(self, key: Any, value: Any) -> None:
        self.given[key] = value

    def __getitem__(self, key: Any) -> Any:
        return self.given[key]

    def append(self, value: Any) -> None:
        self.given[-1] = value

    def __add__(self, other: object) -> Self:
        return self

    def __bool__(self, *_: object) -> NoReturn:
        raise TypeError("hidden state was read")

    add = extend = update = append
    __radd__ = __sub__ = __mul__ = __rmul__ = __add__
    __eq__ = __ne__ = __bool__


def state_read_by(network: nn.Module, images: Tensor) -> str | None:
    """The name of a variable that carries something from one call to the next, if there is one."""
    network(images.clone())  # fills caches
    before = {place: (_fingerprint(slot.value), slot) for place, slot in _slots(network).items()}
    network(images.clone())
    for place, slot in _slots(network).items():
        changed = place in before and before[place][0] != _fingerprint(slot.value)
        advances = isinstance(slot.value, Iterator) and not isinstance(slot.value, IOBase)  # which does not show
        if (changed or advances) and _fails_without(slot, network, images):
            return slot.name
    return None


def held_by(network: nn.Module) -> list[Any]:
    """The values of the variables that the layers can reach."""
    return [slot.value for slot in _slots(network).values()]


def _fails_without(slot: _Slot, network: nn.Module, images: Tensor) -> bool:
    shared = isinstance(slot.value, list | dict | set | deque)
    hidden = _Hidden()
    with ExitStack() as restore:
        for alias in [other for other in _slots(network).values() if other.value is slot.value] if shared else [slot]:
            restore.callback(alias.put, alias.value)
            alias.put(hidden)
        with suppress(Exception):  # a read can fail in any way
            network(images.clone())
            return False
    return True


def _fingerprint(value: Any) -> object:
    """Tensors have none, since the tape follows them."""
    if isinstance(value, Tensor):
        return None
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.flat[:_MOST_ITEMS].tobytes()
    if isinstance(value, tuple | deque):
        return len(value), [_fingerprint(item) for item in islice(value, _MOST_ITEMS)]
    return id(value), len(value) if isinstance(value, list | dict | set) else 0


def _slots(network: nn.Module) -> dict[tuple[int, object], _Slot]:
    """The variables that the layers can reach: attributes, items, closures, and globals of the user's own code."""
    slots: dict[tuple[int, object], _Slot] = {}
    queue: deque[tuple[Any, str, int]] = deque((module, name, 0) for name, module in network.named_modules())
    seen = {id(module): module for module in network.modules()}
    while queue:
        owner, path, depth = queue.popleft()
        for holder, key, value in _contents(owner):
            named = isinstance(key, str) and not isinstance(owner, CellType)
            name = path if not named else key if isinstance(owner, FunctionType) or not path else f"{path}.{key}"
            if holder is not None:
                put = setattr if isinstance(holder, type | CellType) else setitem
                slots[id(holder), key] = _Slot(name, value, partial(put, holder, key))
            if depth < _DEPTH and id(value) not in seen and not isinstance(value, (*_PLAIN, Tensor)):
                seen[id(value)] = value
                queue.append((value, name, depth + 1))
    return slots


def _contents(owner: Any) -> list[tuple[Any, Any, Any]]:
    """Where each thing that it refers to is held, if that can be set, under which key, and the thing."""
    match owner:
        case dict():
            return [(owner, key, value) for key, value in islice(owner.items(), _MOST_ITEMS)]
        case list():
            return [(owner, key, value) for key, value in enumerate(owner[:_MOST_ITEMS])]
        case tuple():
            return [(None, None, value) for value in owner[:_MOST_ITEMS]]
        case MethodType():
            return _contents((owner.__self__, owner.__func__))
        case staticmethod() | classmethod():
            return _contents((owner.__func__,))
        case partial():
            return _contents((owner.func, owner.args, owner.keywords))
        case CellType():
            with suppress(ValueError):  # it is empty
                return [(owner, "cell_contents", owner.cell_contents)]
        case FunctionType():
            cells = zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True)
            found: list[tuple[Any, Any, Any]] = [(None, name, cell) for name, cell in cells]
            if not _is_library(owner.__module__):
                names = _names_in(owner.__code__)
                modules = [value for name in names if isinstance(value := owner.__globals__.get(name), ModuleType)]
                scopes = [owner.__globals__, *(vars(module) for module in modules if not _is_library(module.__name__))]
                found += [(scope, name, scope[name]) for scope in scopes for name in names if name in scope]
            return found + _contents((owner.__defaults__, owner.__kwdefaults__, vars(owner)))
        case type() if not _is_library(owner.__module__):
            return [(owner, *item) for item in vars(owner).items()] + _contents(owner.__bases__)
        case _ if isinstance(owner, nn.Module | SimpleNamespace) or not _is_library(type(owner).__module__):
            return _contents(getattr(owner, "__dict__", None)) + _contents((type(owner),))
    return []


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


@cache
def _is_library(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    installed = file.startswith(sysconfig.get_path("stdlib")) or "site-packages" in file or "dist-packages" in file
    return installed or (not file and (module or "").partition(".")[0] in {*sys.stdlib_module_names, "torch"})
