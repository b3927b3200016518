"""Rows carried back through a convolution.

The libraries' transposed convolutions fill their vector registers with channels, so they are at their slowest where
every pass ends: on the image, which has one or three. Two other forms of the same product avoid that.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor
from torch.nn import functional as F

from robustlit.certify.capture.graph import Conv, Pair
from robustlit.certify.native.windows import Rows, channels_first, channels_last

_NARROW = 8
_MOST_WASTE = 12
"""A small window is multiplied by the convolution's whole matrix, zeros included, up to this multiple of the work."""


def transpose_conv(op: Conv, rows: Rows, shape: Sequence[int]) -> Rows:
    """Rows of the convolution's input, of this shape, from rows of its output."""
    flat = rows.values.flatten(0, 1)
    if rows.window is None:
        extra = [(shape[1 + axis] + 2 * op.padding[axis] - op.span[axis]) % op.stride[axis] for axis in (0, 1)]
        tiles = op.dilation == (1, 1) and not any(span % step for span, step in zip(op.span, op.stride, strict=True))
        if shape[0] < 2 * _NARROW and op.groups == 1 and op.stride != (1, 1) and tiles and not any(extra):
            flat = _by_phases(op, flat, shape)
        else:
            flat = _plainly(op, flat, op.padding, extra)
        return Rows(flat.unflatten(0, rows.values.shape[:2]))
    window = rows.window.before(op)
    if shape[0] < _NARROW and prod(window.size) <= _MOST_WASTE * prod(op.weight.shape[2:]):
        if rows.window.size not in op.matrices:
            every = torch.eye(prod(flat.shape[1:])).to(op.weight).view(-1, *flat.shape[1:])
            op.matrices[rows.window.size] = _plainly(op, every).flatten(1)
        flat = (flat.flatten(1) @ op.matrices[rows.window.size]).view(-1, *window.size, shape[0])
    else:
        flat = _plainly(op, flat)
    return Rows(flat.unflatten(0, rows.values.shape[:2]), window, spills=True)


def _plainly(op: Conv, flat: Tensor, padding: Pair = (0, 0), extra: Sequence[int] = (0, 0)) -> Tensor:
    flat = op.laid_out(channels_first(flat))
    flat = F.conv_transpose2d(flat, op.weight, None, op.stride, padding, extra, op.groups, op.dilation)
    return channels_last(flat).contiguous()


def _by_phases(op: Conv, flat: Tensor, shape: Sequence[int]) -> Tensor:
    """Each offset within the stride is a channel of one plain convolution, and the channels are then interleaved."""
    (down, across), (top, left) = op.stride, op.padding
    kernels = op.weight.unflatten(3, (-1, across)).unflatten(2, (-1, down)).flip(2, 4)
    kernels = kernels.permute(3, 5, 1, 0, 2, 4).flatten(0, 2)
    phases = channels_last(F.conv2d(channels_first(flat), kernels, padding=[size - 1 for size in kernels.shape[2:]]))
    count, height, width, _ = phases.shape
    whole = phases.unflatten(3, (down, -1)).transpose(2, 3).reshape(count, height * down, width * across, shape[0])
    return whole[:, top : top + shape[1], left : left + shape[2]].contiguous()
