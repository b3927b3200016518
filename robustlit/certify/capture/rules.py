"""How each PyTorch operator that an engine knows becomes steps of the graph. Any other is refused, never skipped."""

from collections.abc import Callable, Sequence
from functools import partial
from math import pi, prod, sqrt
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from robustlit.certify.capture.batch_statistics import batch_norm_affine
from robustlit.certify.capture.graph import (
    Conv,
    Graph,
    Linear,
    MaxPool,
    Mix,
    Pair,
    Relu,
    Sum,
    ancestry,
    flat_positions,
)
from robustlit.certify.capture.memory import Value
from robustlit.certify.capture.refusals import BATCH_STATISTICS, PRECISION, unboundable
from robustlit.certify.capture.steps import Call, Draft, Refusal
from robustlit.certify.capture.tape import Tape

Rule = Callable[[Call], int]
"""Adds the steps for a call, and gives the number of the last."""


def translate(tape: Tape, *, training: bool) -> Graph:
    """The tape's graph. Batch statistics, random masks and reduced precision are refused unless ``training``."""
    draft = Draft(tape, training=training)
    needed = {tape.output, *(value for entry in tape.entries for value in entry.varying)}
    shifted: set[Value] = set()  # by a log_softmax, which the graph leaves out
    for entry in tape.entries:
        for position in [position for position, value in enumerate(entry.results) if value in needed]:
            call = Call(entry, position, draft)
            try:
                draft.numbers[call.output] = number = _rule_for(call)(call)
                if not shifted.isdisjoint(call.varying) and [number] != call.sources:
                    raise Refusal("log_softmax is bounded only as the network's last operation")
            except Refusal as refusal:
                raise unboundable(entry.layer, str(refusal)) from None
            if call.name == "_log_softmax" or not shifted.isdisjoint(call.varying):
                shifted.add(call.output)
    return ancestry(draft.graph, draft.numbers[tape.output])


def _rule_for(call: Call) -> Rule:
    rule = _ON_ANY_ROWS.get(call.name) or _ON_ONE_ROW.get(call.name)
    if rule is None or (call.position and rule is not _along_dims):
        raise Refusal(f"it uses {call.name}")
    if call.name in _ON_ONE_ROW and call.merged:
        raise Refusal(f"its {call.name} mixes the images of a batch")
    return rule


def _convolution(call: Call) -> int:
    x, given = call.only("input"), call.given
    if x.dim() == 4 and not given["transposed"]:
        geometry = (_pair(given[name]) for name in ("stride", "padding", "dilation"))
        return call.step(Conv(given["weight"], given["bias"], *geometry, given["groups"]))  # type: ignore[call-arg,arg-type]
    names = ("stride", "padding", *["output_padding"] * given["transposed"], "dilation", "groups")
    convolve = getattr(F, f"conv{'_transpose' * given['transposed']}{x.dim() - 2}d")
    options = {name: given[name] for name in names}
    number = call.foreign(lambda x, weight: convolve(x, weight, **options), call.sources, given["weight"])
    return number if given["bias"] is None else call.scale(number, 1, given["bias"].view(-1, *[1] * (x.dim() - 2)))


def _matmul(call: Call) -> int:
    given = call.given
    x = call.only("mat1" if "mat1" in given else "self")
    matrix = given["vec"][:, None] if "vec" in given else given["mat2"]
    bias = given["self"] * given["beta"] if given.get("beta", 1) != 1 else given["self"] if "mat1" in given else None
    matrix = matrix * given["alpha"] if given.get("alpha", 1) != 1 else matrix
    if call.merged:
        number = call.draft.reshape(_times_matrix(call.draft, call.sources[0], matrix), call.shape)
    elif bias is None or bias.shape == matrix.shape[1:]:
        number = call.draft.add(Linear(matrix.t(), bias), call.sources, matrix.shape[1:])
        return call.draft.reshape(number, call.shape)
    else:
        number = call.step(Linear(matrix.t(), None), [call.operand(x)])
    return number if bias is None else call.scale(number, 1, bias)


def _batch_matmul(call: Call) -> int:
    left, right = call.given["self"], call.given["mat2"]
    if len(call.varying) == 2:
        return call.foreign(torch.matmul, call.sources)
    draft, (source,) = call.draft, call.sources
    if isinstance(left, Value):
        return draft.reshape(_times_matrix(draft, source, call.one_row(right)[0]), call.shape)
    *rest, height, width = call.shape
    turn = (*range(len(rest)), len(rest) + 1, len(rest))
    product = _times_matrix(draft, draft.permute(source, turn), call.one_row(left)[0].t())
    return draft.permute(draft.reshape(product, (*rest, width, height)), turn)


def _times_matrix(draft: Draft, source: int, matrix: Tensor) -> int:
    """Several rows of each image times one matrix, as a 1x1 convolution. The result is (rows, 1, columns)."""
    inputs, outputs = matrix.shape
    rows = prod(draft.graph[source].shape) // inputs
    channels = draft.permute(draft.reshape(source, (rows, 1, inputs)), (2, 0, 1))
    product = draft.add(Conv(matrix.t()[:, :, None, None], None, (1, 1), (0, 0)), [channels], (outputs, rows, 1))
    return draft.permute(product, (1, 2, 0))


def _batch_norm(call: Call) -> int:
    x, given = call.only("input"), call.given
    if given.get("training", call.name == "_batch_norm_with_update"):
        if not call.draft.training:
            raise Refusal(BATCH_STATISTICS)
        batch: list[Any] = [value.tensor for value in (x, *call.results[1:3])]
        factor, shift = batch_norm_affine(*batch)
    else:
        factor = (given["running_var"] + given.get("eps", given.get("epsilon"))).rsqrt()
        shift = -given["running_mean"] * factor
    if given["weight"] is not None:
        factor, shift = factor * given["weight"], shift * given["weight"]
    if given["bias"] is not None:
        shift = shift + given["bias"]
    per_channel = (-1, *[1] * (x.dim() - 2))
    return call.scale(call.sources[0], factor.view(per_channel), shift.view(per_channel))


def _add(call: Call) -> int:
    left, right, factor = call.given["self"], call.given["other"], call.given["alpha"]
    if call.name == "rsub":
        left, right = right, left
    if "sub" in call.name:
        factor = -factor
    if not isinstance(right, Value):
        return call.scale(call.widened(left), 1, right * factor)
    return _plus(call, left, call.widened(right), factor)


def _plus(call: Call, left: Any, right: int, factor: Any) -> int:
    """``left + factor * right``, for an argument and a step."""
    if not isinstance(left, Value):
        return call.scale(right, factor, left)
    unscaled = not isinstance(factor, Tensor) and factor == 1
    return call.step(Sum(), [call.widened(left), right if unscaled else call.scale(right, factor, 0)])


def _product(call: Call, left: Any, right: Any) -> int:
    if isinstance(left, Value) and isinstance(right, Value):
        return call.foreign(torch.mul, [call.operand(left), call.operand(right)])
    x, factor = (left, right) if isinstance(left, Value) else (right, left)
    return call.scale(call.widened(x), factor, 0)


def _add_product(call: Call) -> int:
    base, one, other, factor = call.given.values()
    if not (isinstance(one, Value) or isinstance(other, Value)):
        return call.scale(call.widened(base), 1, factor * one * other)
    if torch.broadcast_shapes(one.shape, other.shape) != call.output.shape:
        raise Refusal("its addcmul broadcasts a product")
    return _plus(call, base, _product(call, one, other), factor)


def _div(call: Call) -> int:
    x = call.only("self")
    if call.given.get("rounding_mode"):
        raise Refusal("it rounds")
    return call.scale(call.widened(x), 1 / call.given["other"], 0)


def _power(call: Call) -> int:
    x = call.only("self")
    if isinstance(call.given["exponent"], Tensor) or call.given["exponent"] != 2:
        raise Refusal("it uses a power other than the square")
    return _product(call, x, x)


def _dropout(call: Call) -> int:
    if call.given["train"] is False:
        return call.sources[0]
    return call.scale(call.sources[0], call.results[1].tensor / (1 - call.given["p"]), 0)


def _clamp(call: Call) -> int:
    given = call.given
    floors = [given[name] for name in ("min", "threshold", "value") if name in given]
    if any(not isinstance(low, int | float) or low != 0 for low in floors) or given.get("max") is not None:
        raise Refusal(f"it uses {call.name} other than as a ReLU")
    return call.step(Relu())


def _curve(call: Call) -> int:
    return call.foreign(getattr(torch, call.name), call.sources)


def _leaky_relu(call: Call) -> int:
    slope = call.given["negative_slope"]
    if not 0 <= slope <= 1:
        raise Refusal("its leaky ReLU has a slope outside [0, 1]")
    return call.foreign(lambda x: F.leaky_relu(x, slope), call.sources)


def _silu(call: Call) -> int:
    return call.foreign(torch.mul, [*call.sources, call.foreign(torch.sigmoid, call.sources)])


def _gelu(call: Call) -> int:
    if call.given["approximate"] != "tanh":
        raise Refusal("it uses gelu, of which only approximate='tanh' is covered")
    (x,) = call.sources
    cube = call.foreign(torch.mul, [x, call.foreign(torch.mul, [x, x])])
    inner = call.scale(call.step(Sum(), [x, call.scale(cube, 0.044715, 0)]), sqrt(2 / pi), 0)
    return call.foreign(torch.mul, [x, call.scale(call.foreign(torch.tanh, [inner]), 0.5, 0.5)])


def _glu(call: Call) -> int:
    dim = call.given["dim"]
    call.spare_batch([dim])
    value, gate = (call.step(Mix(partial(_half, dim=dim, side=side), f"half {dim} {side}")) for side in (0, 1))
    return call.foreign(torch.mul, [value, call.foreign(torch.sigmoid, [gate])])


def _half(x: Tensor, dim: int, side: int) -> Tensor:
    return x.chunk(2, dim)[side]


def _copy(call: Call) -> int:
    x = call.given.get("src", call.given["self"])
    if not isinstance(x, Value):
        raise Refusal("it overwrites a value with a constant")
    if call.output.dtype != x.dtype and not call.draft.training:
        raise Refusal(PRECISION)
    if not call.output.dtype.is_floating_point:
        raise Refusal("it rounds")
    return call.widened(x)


def _reshape(call: Call) -> int:
    x = call.only("self")
    if x.dtype != call.output.dtype:
        raise Refusal(f"its {call.name} is not a plain reshape")
    if x.shape.numel() != call.output.shape.numel():
        return call.widened(x)
    return call.draft.reshape(call.sources[0], call.shape)


def _restride(call: Call) -> int:
    """Global average pooling restates the strides of its result, without moving any value."""
    x, given = call.only("self"), call.given
    pooled = x.dim() == 4 and x.shape[2:] == (1, 1) and list(given["stride"][:2]) == [x.shape[1], 1]
    if not (pooled and x.dense and x.shape == call.output.shape) or given["storage_offset"] is not None:
        raise Refusal(f"it uses {call.name}")
    return call.sources[0]


def _log_softmax(call: Call) -> int:
    """It moves all logits of an image alike, so margins are those of its input."""
    call.spare_batch([call.given["dim"]])
    return call.sources[0]


def _average_pool(call: Call) -> int:
    x, given = call.only("self"), call.given
    kernel, padding = _pair(given["kernel_size"]), _pair(given["padding"])
    uneven = given["ceil_mode"] or given["divisor_override"] or (any(padding) and not given["count_include_pad"])
    if (given["divisor_override"] or 1) < 0:
        raise Refusal("it pools with a negative divisor")
    if uneven or x.dim() != 4:
        return _mix(call)
    weight = torch.full((x.shape[1], 1, *kernel), 1 / (kernel[0] * kernel[1]), dtype=x.dtype, device=call.draft.device)
    return call.step(Conv(weight, None, _pair(given["stride"] or kernel), padding, groups=x.shape[1]))


def _mix(call: Call) -> int:
    call.only("self")
    return call.step(Mix(call.again(), call.recipe))


def _pad(call: Call) -> int:
    if call.given["value"] != 0 or any(call.given["pad"][2 * call.only("self").dim() - 2 :]):
        raise Refusal("it pads with a value other than 0, or pads the batch")
    return _mix(call)


def _along_dims(call: Call) -> int:
    dims = call.given.get("dim", call.given.get("dims"))
    call.spare_batch([dims] if isinstance(dims, int) else dims)
    return _mix(call)


def _index(call: Call) -> int:
    if call.given["indices"][0] is not None:
        raise Refusal("its index mixes the images of a batch")
    axes = [axis for axis, index in enumerate(call.given["indices"]) if index is not None]
    if axes[-1] - axes[0] >= len(axes):
        raise Refusal("its index moves the batch from the first axis")
    return _mix(call)


def _permute(call: Call) -> int:
    given, rank = call.given, call.output.dim()
    order = [dim % rank for dim in given.get("dims", range(rank))]
    if "dim0" in given:
        order[given["dim0"]], order[given["dim1"]] = order[given["dim1"]], order[given["dim0"]]
    if order[0] != 0:
        raise Refusal(f"its {call.name} mixes the images of a batch")
    return call.draft.permute(call.sources[0], [dim - 1 for dim in order[1:]])


def _concatenate(call: Call) -> int:
    """Constants join as zeros, and are added afterwards."""
    parts, dim = [part for part in call.given["tensors"] if part.shape.numel()], call.given["dim"]
    if len(parts) == 1 and call.name == "cat":
        return call.sources[0]
    call.spare_batch([dim], call.output.dim())
    join, gaps = getattr(torch, call.name), [None if isinstance(part, Value) else part.shape[1:] for part in parts]

    rank = call.varying[0].dim()

    def function(*inputs: Tensor) -> Tensor:
        rest = iter(inputs) if rank > 1 else (x[:, 0] for x in inputs)
        return join([next(rest) if gap is None else inputs[0].new_zeros(len(inputs[0]), *gap) for gap in gaps], dim)

    number = call.step(Mix(function, f"{call.name} {dim} {gaps}"))
    if len(call.varying) == len(parts):
        return number
    zeros = partial(torch.zeros, device=call.draft.device)
    return call.scale(number, 1, join([zeros(part.shape) if isinstance(part, Value) else part for part in parts], dim))


def _max_pool(call: Call) -> int:
    x, given = call.only("self"), call.given
    if x.dim() != 4:
        raise Refusal("it does not pool (N, C, H, W) features")
    axes = []
    for axis, (size, outputs) in enumerate(zip(x.shape[2:], call.output.shape[2:], strict=True)):
        at = torch.arange(outputs)[:, None]
        if "output_size" in given:
            starts, ends = at * size // outputs, ((at + 1) * size + outputs - 1) // outputs
            axes.append(torch.minimum(starts + torch.arange(int((ends - starts).max())), ends))
            axes[-1] = axes[-1].masked_fill(axes[-1] == ends, -1)
        else:
            names = ("kernel_size", "stride" if given["stride"] else "kernel_size", "padding", "dilation")
            kernel, stride, padding, dilation = (_pair(given[name])[axis] for name in names)
            axes.append(at * stride - padding + dilation * torch.arange(kernel))
    tiles = all(
        axis.flatten().tolist() == list(range(size - size % axis.shape[1]))
        for axis, size in zip(axes, x.shape[2:], strict=True)
    )
    rows, columns = axes[0][:, None, :, None], axes[1][None, :, None, :]
    members = flat_positions(rows, columns, x.shape[2:]).flatten(0, 1).flatten(1)
    members = F.pad(members, (0, 1), value=x.shape[2:].numel()).to(call.draft.device)
    tile = (axes[0].shape[1], axes[1].shape[1]) if tiles else None
    recipe = f"{[axis.tolist() for axis in axes]}"
    return call.step(MaxPool(call.again(), recipe, tile, members))


def _pair(value: int | Sequence[int]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _each(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_ON_ANY_ROWS: dict[str, Rule] = {
    **_each(_matmul, "addmm mm mv"),
    **_each(_batch_matmul, "bmm"),
    **_each(_clamp, "relu clamp clamp_min threshold"),
    **_each(_add, "add sub rsub"),
    **_each(lambda call: _product(call, call.given["self"], call.given["other"]), "mul"),
    **_each(_add_product, "addcmul"),
    **_each(_div, "div"),
    **_each(_power, "pow"),
    **_each(lambda call: call.scale(call.sources[0], -1, 0), "neg"),
    **_each(_curve, "tanh sigmoid atan sin cos exp abs"),
    **_each(_leaky_relu, "leaky_relu"),
    **_each(_silu, "silu"),
    **_each(_gelu, "gelu"),
    **_each(_dropout, "native_dropout"),
    **_each(_copy, "_to_copy clone detach alias copy"),
    **_each(_reshape, "view _unsafe_view _reshape_alias squeeze unsqueeze expand"),
}
"""Operators that treat each row alike, and so may meet several rows of an image."""

_ON_ONE_ROW: dict[str, Rule] = {
    **_each(_convolution, "convolution _convolution"),
    **_each(_batch_norm, "native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit"),
    **_each(_batch_norm, "_native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update"),
    **_each(_glu, "glu"),
    **_each(_restride, "as_strided"),
    **_each(_log_softmax, "_log_softmax"),
    **_each(_average_pool, "avg_pool2d"),
    **_each(_mix, "_adaptive_avg_pool2d reflection_pad2d replication_pad2d upsample_nearest2d upsample_bilinear2d"),
    **_each(_mix, "pixel_shuffle pixel_unshuffle channel_shuffle"),
    **_each(_pad, "constant_pad_nd"),
    **_each(_along_dims, "mean sum slice select index_select flip roll unbind"),
    **_each(_along_dims, "split split_with_sizes unsafe_split unsafe_split_with_sizes"),
    **_each(_index, "index"),
    **_each(_permute, "permute transpose"),
    **_each(_concatenate, "cat stack"),
    **_each(_max_pool, "max_pool2d_with_indices max_pool2d adaptive_max_pool2d"),
}
