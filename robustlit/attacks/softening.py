"""Gradients through flat activations: a backward-pass approximation (Athalye et al., 2018) that needs no table of them.

The slope of a chain of pointwise functions at z is taken to be that of its chord from z - w to z + w, which is its
derivative after a box blur. So a unit that is saturated, dead or between two steps still tells which way it would move.
The chain is taken whole, as the chords of its parts can mislead: in z * (z > 0) they would slope the wrong way.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from robustlit.torch_private import version_of

# By name, which covers a function's spellings in torch, Tensor, functional and aten, in place or not.
_FLAT = {
    *("relu", "relu6", "leaky_relu", "hardtanh", "hardsigmoid", "hardswish", "hardshrink", "softshrink", "threshold"),
    *("clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum", "fmax", "fmin", "abs", "absolute"),
    *("sigmoid", "special_expit", "tanh", "erf", "special_erf", "erfc", "atan", "arctan", "softsign"),
    *("softplus", "log_sigmoid", "elu", "celu", "selu", "gelu", "silu", "mish"),
    *("sign", "sgn", "signbit", "heaviside", "copysign", "round", "floor", "ceil", "trunc", "fix", "bucketize"),
    *("floor_divide", "floordiv", "remainder", "mod", "fmod", "frac"),
    *("gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal"),
}
_CASTS = {"to", "to_copy", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "short", "byte"}
_LINKS = {
    *_CASTS,
    *("clone", "where", "masked_fill", "add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg"),
    *("and", "or", "invert", "logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or", "bitwise_not"),
}
"""Pointwise functions that join flat ones into a chain."""


class _Root(NamedTuple):
    """The z at which a chain starts, and its w."""

    values: Tensor
    width: Tensor


class _Chord(NamedTuple):
    """What a tensor would be at z - w and at z + w."""

    root: _Root
    low: Tensor
    high: Tensor
    bent: bool
    """There is a flat function on the way."""
    version: int


class Softening(TorchFunctionMode):
    """While active, flat functions keep their values, and comparisons and casts to integers pass gradients too.

    ``softness`` is w as a share of the root mean square of z, within each image.
    """

    def __init__(self, softness: float) -> None:
        super().__init__()
        self.softness = softness
        self.bent = False
        """Whether it has met anything to soften."""
        self._chords = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__setitem__ and self._fills_by_mask(*args):
            func = Tensor.masked_fill_
        result = self._softened(func, args, kwargs or {})
        return func(*args, **(kwargs or {})) if result is None else result

    def _softened(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The call's result, or None to leave it to torch."""
        spelling = getattr(func, "__name__", "").partition(".")[0]
        name = spelling.strip("_")
        pairwise = name in ("max", "min") and len(args) == 2 and isinstance(args[1], Tensor)
        flat = name in _FLAT or pairwise or kwargs.get("rounding_mode") is not None
        gives_no_tensor = name in ("type", "where") and len(args) + len(kwargs) == 1
        if (
            not (flat or name in _LINKS)
            or gives_no_tensor
            or not torch.is_grad_enabled()
            or kwargs.get("out") is not None
        ):
            return None
        given: dict[Any, Any] = dict(enumerate(args))
        given |= kwargs
        inputs = {0: args[0]} if name in _CASTS and args else given  # a cast may name a tensor just for its type
        moving = {place: value for place, value in inputs.items() if self._moves(value)}
        origins = {id(chord.root if (chord := self._known(value)) else value) for value in moving.values()}
        if not moving or (len(origins) > 1 and not flat and all(map(torch.is_floating_point, moving.values()))):
            return None  # as in a residual sum, autograd does well by itself
        in_place = spelling.rstrip("_") + "_" == spelling or kwargs.get("inplace", False)

        def call(changes: dict[Any, Tensor]) -> Tensor:
            values = given | changes
            if in_place:
                values[0] = values[0].clone()
            return func(*[values[place] for place in range(len(args))], **{key: values[key] for key in kwargs})

        result = call({})
        if result.is_complex() or any(result is value for value in moving.values()):
            return result
        before = {place: self._known(value) or self._start(value) for place, value in moving.items()}
        chords = _carried(before, call, flat=flat, dtype=result.dtype)
        if result.is_floating_point() and any(chord.bent for chord in chords):
            self.bent = True
            slopes = [(chord.high - chord.low).div_(2 * chord.root.width) for chord in chords]
            result = _WithSlopes.apply(result.detach(), slopes, *(chord.root.values for chord in chords))
        result = args[0].copy_(result) if in_place else result
        if len(chords) == 1 or not result.is_floating_point():  # a mask has no other way to pass a gradient on
            widest = max(chords, key=lambda chord: chord.root.values.numel())
            self._chords[result] = widest._replace(version=version_of(result))
        return result

    def _moves(self, value: object) -> bool:
        """With the image, as far as can be told. A leaf is a parameter."""
        if not isinstance(value, Tensor):
            return False
        return (value.is_floating_point() and not value.is_leaf) or self._known(value) is not None

    def _known(self, tensor: Tensor) -> _Chord | None:
        chord = self._chords.get(tensor)
        return chord if chord and chord.version == version_of(tensor) else None

    def _start(self, tensor: Tensor) -> _Chord:
        values = tensor.detach()
        root = _Root(tensor.clone(), self.softness * _typical_size(values))
        self._chords[tensor] = chord = _Chord(root, values - root.width, values + root.width, False, version_of(tensor))
        return chord

    def _fills_by_mask(self, tensor: Tensor, index: Any, value: Any) -> bool:
        is_mask = self._moves(index) and index.dtype == torch.bool
        return is_mask and index.shape == tensor.shape and isinstance(value, int | float)


@torch.no_grad()
def _carried(
    before: dict[Any, _Chord], call: Callable[[dict[Any, Tensor]], Tensor], *, flat: bool, dtype: torch.dtype
) -> list[_Chord]:
    """The arguments' chords taken through a call: one for each root, with the others held still."""
    chords = []
    for root in {id(chord.root): chord.root for chord in before.values()}.values():
        own = {place: chord for place, chord in before.items() if chord.root is root}
        lows, highs = ({place: getattr(chord, end) for place, chord in own.items()} for end in ("low", "high"))
        if dtype == torch.uint8:  # which would wrap round
            lows, highs = ({place: end.clamp(0, 255).to(end) for place, end in ends.items()} for ends in (lows, highs))
        bent = flat or not dtype.is_floating_point or any(chord.bent for chord in own.values())
        chords.append(_Chord(root, call(lows), call(highs), bent, 0))
    return chords


def _typical_size(values: Tensor) -> Tensor:
    """The root mean square over the trailing dimensions, which in any usual layout belong to one image."""
    squares = values.float().nan_to_num(0, 0, 0).square_()
    if values.ndim > 1:
        squares = squares.mean(dim=(-3, -2, -1) if values.ndim > 3 else -1, keepdim=True)
    return (squares.sqrt_() + 1e-6).to(values)


class _WithSlopes(torch.autograd.Function):
    """The values, with a gradient that goes to each source at its slope."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, slopes: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.slopes = [slope.nan_to_num_(0, 0, 0) for slope in slopes]
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradients[0] * slope for slope in ctx.slopes)
