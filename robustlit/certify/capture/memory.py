"""Which value each tensor holds. It goes by memory, since ``.data``, ``detach`` and views all share that."""

from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from robustlit.certify.capture.refusals import EARLIER_CALL
from robustlit.watching import is_dense

_OVERWRITTEN = "it reads memory that was changed in place through another view"
_UNSEEN = "it reads a tensor that was made out of sight, as by another thread or by compiled code"


@dataclass(eq=False)
class Value:
    """One state of a tensor that depends on the image."""

    shape: torch.Size
    dtype: torch.dtype
    dense: bool
    """Whether it lies in memory in order, without gaps."""
    doubt: str = ""
    """Why it is not known how the value came about."""
    tensor: Tensor | None = None
    """The numbers, where training needs them."""

    @classmethod
    def of(cls, tensor: Tensor, doubt: str = "") -> "Value":
        return cls(tensor.shape, tensor.dtype, is_dense(tensor) and tensor.is_contiguous(), doubt)

    def dim(self) -> int:
        return len(self.shape)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    negated: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype, tensor.is_neg())

    @property
    def end(self) -> int:
        return 1 + self.offset + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    def overlaps(self, other: "_Layout") -> bool:
        if self.dtype != other.dtype:
            return True
        marks = torch.zeros(max(self.end, other.end), dtype=torch.bool, device="cpu")
        marks.as_strided(self.shape, self.strides, self.offset).fill_(True)
        return bool(marks.as_strided(other.shape, other.strides, other.offset).any())


@dataclass(eq=False)
class Block:
    """One storage."""

    made_in: int | None
    """The number of the call, or None if it was there before."""
    doubt: str = ""
    views: dict[_Layout, tuple[Value, int]] = field(default_factory=dict)
    """What each view held after so many of the writes."""
    writes: list[_Layout] = field(default_factory=list)

    @property
    def varies(self) -> bool:
        return bool(self.views or self.doubt)

    def read(self, tensor: Tensor, *, lazily: bool = False) -> Value:
        """``lazily`` is for making a view, which reads nothing yet."""
        layout = _Layout.of(tensor)
        if self.doubt or layout not in self.views:
            return Value.of(tensor, self.doubt or _OVERWRITTEN)
        value, age = self.views[layout]
        if not lazily and any(layout.overlaps(written) for written in self.writes[age:]):
            return Value.of(tensor, _OVERWRITTEN)
        return value

    def age(self, tensor: Tensor) -> int:
        return self.views.get(_Layout.of(tensor), (None, -1))[1]

    def view(self, tensor: Tensor, value: Value, age: int) -> None:
        if _Layout.of(tensor) not in self.views or self.age(tensor) < age:
            self.views[_Layout.of(tensor)] = value, max(age, 0)

    def write(self, tensor: Tensor, value: Value) -> None:
        self.writes.append(_Layout.of(tensor))
        self.views[self.writes[-1]] = value, len(self.writes)


class Memory:
    """The storages that one or more calls of a network have touched. Over several calls, its state shows."""

    def __init__(self) -> None:
        self.call = -1
        self._blocks: WeakKeyDictionary[torch.UntypedStorage, Block] = WeakKeyDictionary()
        self._carried: dict[Block, Tensor] = {}
        self._carried_before: list[Tensor] = []

    def begin_call(self) -> None:
        for block in self._blocks.values():
            if block.views:
                block.doubt = EARLIER_CALL
        self._carried, self._carried_before = {}, list(self._carried.values())
        self.call += 1

    def note_read(self, block: Block, tensor: Tensor) -> None:
        """A constant that an earlier call made is state, unless it is the same each time, as masked weights are."""
        if block.made_in in (None, self.call) or block.varies or block in self._carried:
            return
        self._carried[block] = tensor.clone()
        if block.made_in and not any(old.dtype == tensor.dtype and old.equal(tensor) for old in self._carried_before):
            block.doubt = EARLIER_CALL

    def find(self, value: object) -> Block | None:
        return self._blocks.get(value.untyped_storage()) if is_dense(value) and value.numel() else None

    def block(self, tensor: Tensor, *, made: bool = False) -> Block:
        storage = tensor.untyped_storage()
        if storage not in self._blocks:
            # TorchScript wraps sizes in tensors of its own.
            unseen = self.call and not made and (tensor.dim() or tensor.is_floating_point())
            self._blocks[storage] = Block(self.call if made else None, _UNSEEN if unseen else "")
        return self._blocks[storage]
