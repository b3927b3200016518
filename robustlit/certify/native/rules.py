"""How each PyTorch operator that the native engine knows becomes operations of the graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from robustlit.certify.native.graph import Conv, Linear, MaxPool, Mix, Op, Pair, Relu, Reshape, Scale, Sum
from robustlit.certify.native.kernels import batch_norm_affine

Ops = list[Op | None]


class Refusal(Exception):
    """Why one call cannot be bounded."""


class Call(NamedTuple):
    func: Any
    given: dict[str, Any]
    """Every argument, by the name in the operator's schema."""
    varying: list[Tensor]
    """Those that depend on the image."""
    results: list[Tensor]
    training: bool
    afterwards: list[Callable[[], None]]
    """Rules run below autograd, so they put off here any arithmetic on parameters."""

    def only(self, name: str) -> Tensor:
        if len(self.varying) > 1 or self.varying[0] is not self.given[name]:
            raise Refusal(f"its {self.name} is not linear in the image")
        return self.varying[0]

    def again(self, x: Tensor) -> Tensor:
        """The same call on another first argument."""
        return self.func(x, **dict(list(self.given.items())[1:]))

    def spare_batch(self, dims: Sequence[int] | None) -> None:
        if not dims or any(dim % self.varying[0].dim() == 0 for dim in dims):
            raise Refusal(f"its {self.name} mixes the images of a batch")

    def scale(self, parts: Callable[[], tuple[Any, Any]]) -> Scale:
        x, output = self.varying[0], self.results[0]
        if x.shape != output.shape:
            raise Refusal(f"its {self.name} broadcasts the image")
        op = Scale(x, x)

        def finish() -> None:
            dtype = torch.promote_types(x.dtype, torch.float32)
            tensors = (torch.as_tensor(part, dtype=dtype, device=x.device) for part in parts())
            op.weight, op.bias = (tensor[(None,) * (x.dim() - tensor.dim())] for tensor in tensors)

        self.afterwards.append(finish)
        return op

    @property
    def name(self) -> str:
        return self.func.overloadpacket.__name__


def _convolution(call: Call) -> Ops:
    given = call.given
    if call.only("input").dim() != 4 or given["transposed"]:
        raise Refusal("it is not a plain 2-D convolution")
    geometry = (_pair(given[name]) for name in ("stride", "padding", "dilation"))
    return [Conv(given["weight"], given["bias"], *geometry, given["groups"])]  # type: ignore[call-arg,arg-type]


def _matmul(call: Call) -> Ops:
    given = call.given
    call.only("mat1" if "mat1" in given else "self")
    bias = given["self"] if "mat1" in given else None
    if given.get("alpha", 1) != 1 or given.get("beta", 1) != 1 or (bias is not None and bias.dim() != 1):
        raise Refusal("it is not a plain linear layer")
    op = Linear(given["mat2"], bias)
    call.afterwards.append(lambda: setattr(op, "weight", given["mat2"].t()))
    return [op]


def _batch_norm(call: Call) -> Ops:
    x, given = call.only("input"), call.given
    eps = given.get("eps", given.get("epsilon"))
    from_batch = given.get("training", call.name == "_batch_norm_with_update")
    if from_batch and not call.training:
        raise Refusal("it normalises by the statistics of the batch, so one image's logits depend on the others")

    def parts() -> tuple[Tensor, Tensor]:
        if from_batch:
            factor, shift = batch_norm_affine(x, call.results[1], call.results[2])
        else:
            factor = (given["running_var"] + eps).rsqrt()
            shift = -given["running_mean"] * factor
        if given["weight"] is not None:
            factor, shift = factor * given["weight"], shift * given["weight"]
        if given["bias"] is not None:
            shift = shift + given["bias"]
        per_channel = (-1, *[1] * (x.dim() - 2))
        return factor.view(per_channel), shift.view(per_channel)

    return [call.scale(parts)]


def _add(call: Call) -> Ops:
    left, right, factor = call.given["self"], call.given["other"], call.given["alpha"]
    if call.name == "rsub":
        left, right = right, left
    if "sub" in call.name:
        factor = -factor
    if len(call.varying) == 2:
        if left.shape != right.shape or call.name == "rsub":
            raise Refusal(f"its {call.name} broadcasts the image")
        return [None, None if factor == 1 else call.scale(lambda: (factor, 0)), Sum()]
    if call.varying[0] is left:
        return [call.scale(lambda: (1, right * factor))]
    return [call.scale(lambda: (factor, left))]


def _mul(call: Call) -> Ops:
    swapped = call.varying[0] is call.given["other"]
    call.only("other" if swapped else "self")
    return [call.scale(lambda: (call.given["self" if swapped else "other"], 0))]


def _div(call: Call) -> Ops:
    call.only("self")
    if call.given.get("rounding_mode"):
        raise Refusal("it rounds")
    return [call.scale(lambda: (1 / call.given["other"], 0))]


def _dropout(call: Call) -> Ops:
    if call.given["train"] is False:
        return []
    return [call.scale(lambda: (call.results[1] / (1 - call.given["p"]), 0))]


def _clamp(call: Call) -> Ops:
    low = call.given["min"]
    if isinstance(low, Tensor) or low != 0 or call.given.get("max") is not None:
        raise Refusal(f"it uses {call.name} other than as a ReLU")
    return [Relu()]


def _cast(call: Call) -> Ops:
    if call.results[0].dtype != call.only("self").dtype and not call.training:
        raise Refusal("it changes precision")
    return []


def _reshape(call: Call) -> Ops:
    x, output = call.only("self"), call.results[0]
    if x.numel() != output.numel() or x.dtype != output.dtype or call.name.endswith("_"):
        raise Refusal(f"its {call.name} is not a plain reshape")
    return [] if x.shape == output.shape else [Reshape(tuple(output.shape[1:]))]


def _restride(call: Call) -> Ops:
    """Global average pooling restates the strides of its result, without moving any value."""
    x, given = call.only("self"), call.given
    pooled = x.dim() == 4 and x.shape[2:] == (1, 1) and list(given["stride"][:2]) == [x.shape[1], 1]
    if not pooled or given["storage_offset"] or call.name != "as_strided_":
        raise Refusal(f"it uses {call.name}")
    return []


def _log_softmax(call: Call) -> Ops:
    """It moves all logits of an image alike, so margins are those of its input."""
    call.spare_batch([call.given["dim"]])
    return [Reshape(tuple(call.results[0].shape[1:]))]


def _average_pool(call: Call) -> Ops:
    x, given = call.only("self"), call.given
    kernel, padding = _pair(given["kernel_size"]), _pair(given["padding"])
    uneven = given["ceil_mode"] or given["divisor_override"] or (any(padding) and not given["count_include_pad"])
    if uneven or x.dim() != 4:
        return _spatial(call)
    weight = x.new_full((x.shape[1], 1, *kernel), 1 / (kernel[0] * kernel[1]))
    return [Conv(weight, None, _pair(given["stride"] or kernel), padding, groups=x.shape[1])]


def _spatial(call: Call) -> Ops:
    call.only("self")
    return [Mix(call.again)]


def _pad(call: Call) -> Ops:
    if call.given["value"] != 0 or any(call.given["pad"][2 * call.only("self").dim() - 2 :]):
        raise Refusal("it pads with a value other than 0, or pads the batch")
    return [Mix(call.again)]


def _along_dims(call: Call) -> Ops:
    x = call.only("self")
    dims = call.given.get("dim", call.given.get("dims"))
    if call.name == "slice" and call.results[0].shape == x.shape:
        return []
    call.spare_batch([dims] if isinstance(dims, int) else dims)
    return [Mix(call.again)]


def _permute(call: Call) -> Ops:
    given = call.given
    call.spare_batch(given["dims"][1:] if "dims" in given else [given["dim0"], given["dim1"]])
    return _spatial(call)


def _concatenate(call: Call) -> Ops:
    dim = call.given["dim"]
    call.spare_batch([dim])
    if len(call.varying) != len(call.given["tensors"]):
        raise Refusal("it concatenates the image with a constant")
    return [Mix(lambda *parts: torch.cat(parts, dim))]


def _max_pool(call: Call) -> Ops:
    x, given = call.only("self"), call.given
    if x.dim() != 4:
        raise Refusal("it does not pool (N, C, H, W) features")
    axes = []
    for axis, (size, outputs) in enumerate(zip(x.shape[2:], call.results[0].shape[2:], strict=True)):
        at = torch.arange(outputs)[:, None]
        if "output_size" in given:
            starts, ends = at * size // outputs, ((at + 1) * size + outputs - 1) // outputs
            axes.append(torch.minimum(starts + torch.arange(int((ends - starts).max())), ends))
            axes[-1] = axes[-1].masked_fill(axes[-1] == ends, -1)
        else:
            names = ("kernel_size", "stride" if given["stride"] else "kernel_size", "padding", "dilation")
            kernel, stride, padding, dilation = (_pair(given[name])[axis] for name in names)
            axes.append(at * stride - padding + dilation * torch.arange(kernel))
    rows, columns = axes[0][:, None, :, None], axes[1][None, :, None, :]
    members = F.pad(flat_positions(rows, columns, x.shape[2:]).flatten(0, 1).flatten(1), (0, 1), value=x[0, 0].numel())
    return [MaxPool(lambda values: _first(call.again(values)), members.to(x.device))]


def flat_positions(rows: Tensor, columns: Tensor, size: Sequence[int]) -> Tensor:
    """Positions in a flattened map of this height and width, or one past its end for those outside it."""
    height, width = size
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return torch.where(inside, rows * width + columns, height * width)


def _first(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def _pair(value: int | Sequence[int]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _each(rule: Callable[[Call], Ops], names: str) -> dict[str, Callable[[Call], Ops]]:
    return dict.fromkeys(names.split(), rule)


SHAPE_ONLY = {"_assert_tensor_metadata"} | {
    name for fill in ("empty", "zeros", "ones", "full") for name in (f"{fill}_like", f"new_{fill}")
}
"""Operators that read a tensor's shape, but not its values."""

RULES: dict[str, Callable[[Call], Ops]] = {
    **_each(_convolution, "convolution _convolution"),
    **_each(_matmul, "addmm mm"),
    **_each(_batch_norm, "native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit"),
    **_each(_batch_norm, "_native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update"),
    **_each(lambda call: [Relu()], "relu"),
    **_each(_clamp, "clamp clamp_min"),
    **_each(_add, "add sub rsub"),
    **_each(_mul, "mul"),
    **_each(_div, "div"),
    **_each(lambda call: [call.scale(lambda: (-1, 0))], "neg"),
    **_each(_dropout, "native_dropout"),
    **_each(_cast, "_to_copy clone detach alias"),
    **_each(_reshape, "view _unsafe_view _reshape_alias squeeze unsqueeze expand"),
    **_each(_restride, "as_strided"),
    **_each(_log_softmax, "_log_softmax"),
    **_each(_average_pool, "avg_pool2d"),
    **_each(_spatial, "_adaptive_avg_pool2d reflection_pad2d replication_pad2d upsample_nearest2d upsample_bilinear2d"),
    **_each(_pad, "constant_pad_nd"),
    **_each(_along_dims, "mean sum slice select flip"),
    **_each(_permute, "permute transpose"),
    **_each(_concatenate, "cat"),
    **_each(_max_pool, "max_pool2d_with_indices max_pool2d adaptive_max_pool2d"),
}
