"""Which stored value stands for white. Every radius rests on it, so it is never guessed."""

import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from robustlit.errors import InputError
from robustlit.settings.data import Depth

Storage = Literal["floats", "uint8", "uint16", "other integers", "16-bit files"]
_ROUNDING = 1e-5
_FOURTEEN_BITS = 2**14
_KEY = "data.white (shifts.NAME.white for a shift, white= in Python)"
_IF_NORMALISED = (
    "leave normalisation to the network, or state it for a Dataset or tensors, "
    "as model={'mean': ..., 'std': ...} in Python and as model.mean and model.std in a config"
)


class Levels(NamedTuple):
    """The range of some stored pixels."""

    storage: Storage
    low: float
    high: float

    @property
    def bits(self) -> int:
        return int(self.high).bit_length()


class Scale(NamedTuple):
    """What is known about a set's scale, apart from its pixels."""

    stated: int | None = None
    precedent: Depth | None = None
    """That of the model's training set or of the clean set. It holds for pixels that fill as many bits."""

    @property
    def doubts_bytes(self) -> bool:
        """Whether 8-bit pixels might not run to 255, though some are above 1."""
        return (self.stated or (self.precedent.white if self.precedent else 255)) < 255

    def white(self, own: Levels, name: str, others: Callable[[], Iterable[Levels]] = tuple) -> int:
        """``others`` gives the levels of the set's other splits, which share its scale. It is asked only in doubt."""
        if not (math.isfinite(own.low) and math.isfinite(own.high)):
            raise InputError(f"{name}: the images contain NaN or infinite values")
        if own.low < -_ROUNDING:
            cause = f"[0, 1]; {_IF_NORMALISED}" if own.storage == "floats" else "0 to 255"
            raise InputError(f"{name}: pixels run from {own.low:g} to {own.high:g}, outside {cause}")
        if own.storage == "floats" and own.high <= 1 + _ROUNDING:
            return 1
        if self.stated and _can_hold(own.storage, self.stated):
            check_range(own, self.stated, name)
            return self.stated
        if not (own.high > 1 if own.storage == "uint8" else own.high > _FOURTEEN_BITS):
            own = own._replace(
                high=max([own.high, *(other.high for other in others() if other.storage == own.storage)])
            )
        if white := self._by_precedent(own) or self._by_storage(own):
            return white
        raise InputError(f"{name}: {_why_unclear(own)}")

    def _by_precedent(self, own: Levels) -> int | None:
        if self.precedent is None or not _can_hold(own.storage, white := self.precedent.white):
            return None
        alike = own.bits in self.precedent.bits or own.high > white / 2
        return white if alike and own.high <= white * (1 + _ROUNDING) else None

    def _by_storage(self, own: Levels) -> int | None:
        if own.storage in ("uint16", "16-bit files") and _FOURTEEN_BITS < own.high <= 65535:
            return 65535
        if own.storage == "floats" or own.high == 1 or own.high > 255 or (own.storage == "16-bit files" and own.high):
            return None
        # Beside a deeper set, small values in wide integers may as well be dark images.
        return 255 if own.storage == "uint8" or not self.precedent or self.precedent.white <= 255 else None


UNSTATED = Scale()


def depth_of(levels: Levels, white: int) -> Depth | None:
    """What a related set can go by, unless the scale is the usual one."""
    usual = 1 if levels.storage == "floats" else None if levels.storage == "16-bit files" else 255
    return None if white == usual else Depth(white=white, bits=(levels.bits,))


def check_range(levels: Levels, white: int, name: str) -> None:
    if not (levels.low >= -_ROUNDING and levels.high <= white * (1 + _ROUNDING)):
        outside = f"pixels run from {levels.low:g} to {levels.high:g}, outside [0, {white}]"
        raise InputError(f"{name}: {outside}; {_KEY} gives the value of full brightness")


def _can_hold(storage: Storage, white: int) -> bool:
    return storage != "uint8" or white <= 255


def _why_unclear(own: Levels) -> str:
    span = f"pixels run from {own.low:g} to {own.high:g}"
    bits = max(own.bits + own.bits % 2, 8)
    cure = f"set {_KEY} to the value of full brightness"
    if own.storage == "floats":
        if own.high <= 16:
            return f"{span}, outside [0, 1]; {_IF_NORMALISED}; or {cure}"
        return f"{span}, outside [0, 1]; divide them by {2**bits - 1}, or {cure}"
    if own.high == 1:
        return f"the integer pixels are only 0 and 1; {cure}: 1, or 255 if they are all but black"
    if own.storage == "other integers" or own.high > 65535:
        return f"{span}, outside 0 to 255; {cure}, such as {2**bits - 1} for {bits} bits"
    return f"16-bit {span}, so they may be {bits}-bit images or dark ones; {cure}: {2**bits - 1} or 65535"
