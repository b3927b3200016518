"""Circular padding as a concatenation. PyTorch fills it in through views, which a capture would refuse."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def pad_by_concatenating(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func is F.pad or func is torch.ops.aten.pad.default:
        given = dict(zip(("input", "pad", "mode"), args, strict=False)) | kwargs
        if given.get("mode") == "circular" and min(given["pad"]) >= 0:
            return _wrapped(given["input"], given["pad"])
    return func(*args, **kwargs)


def _wrapped(x: Tensor, pad: Sequence[int]) -> Tensor:
    for axis, before, after in zip(reversed(range(x.dim())), pad[::2], pad[1::2], strict=False):
        parts = x.narrow(axis, x.shape[axis] - before, before), x, x.narrow(axis, 0, after)
        x = torch.cat([part for part in parts if part.numel()], axis)
    return x
