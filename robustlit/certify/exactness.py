"""The state in which a network is certified, and the probes by which both engines check what they made of it."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from robustlit.modes import device_of, in_eval_mode


@contextmanager
def as_deployed(network: nn.Module) -> Iterator[None]:
    """Eval mode at full precision, without gradients. Every mode and switch is put back afterwards."""
    backends = torch.backends
    kernels = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)  # type: ignore[attr-defined]
    precisions = [kernel.fp32_precision for kernel in kernels]
    try:
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        with in_eval_mode(network), torch.autocast(device_of(network).type, enabled=False):
            yield
    finally:
        for kernel, precision in zip(kernels, precisions, strict=True):
            kernel.fp32_precision = precision


def probe_images(network: nn.Module, shape: Sequence[int], *, seed: int) -> Tensor:
    """Two random images where the network is, drawn without touching the global generator."""
    return torch.rand(2, *shape, generator=torch.Generator().manual_seed(seed)).to(_sample(network))


def same_logits(ours: Tensor, theirs: Tensor, *, slack: Tensor | float = 0.0) -> bool:
    """Whether a converted graph gave the network's logits, wherever those are finite."""
    allowed = 1e-4 * theirs.abs().amax(dim=1, keepdim=True) + slack
    return ours.shape == theirs.shape and not ((ours - theirs).abs() > allowed).any()


def running_layer(network: nn.Module) -> str:
    """The innermost of the network's modules on the call stack."""
    names = {id(module): name for name, module in network.named_modules()}
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_locals.get("self")
        if names.get(id(module)):
            return f"layer {names[id(module)]!r} ({type(module).__name__})"
        frame = frame.f_back
    return f"the forward method of {type(network).__name__}"


def _sample(network: nn.Module) -> Tensor:
    tensors = chain(network.parameters(), network.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
