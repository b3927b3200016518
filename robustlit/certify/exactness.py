"""The state in which a network is certified, and the probes that check what was made of it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from robustlit.modes import device_of, in_eval_mode


@contextmanager
def as_deployed(network: nn.Module) -> Iterator[None]:
    """Eval mode at full precision, without gradients. Every mode and switch is put back afterwards."""
    with _without_tf32(), in_eval_mode(network), torch.autocast(device_of(network).type, enabled=False):
        yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """torch has an old and a new set of switches. Reading an old one, as ``cudnn.flags`` does, fails if they differ."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    kernels = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv)
    with ExitStack() as restore:
        for kernel in kernels:
            restore.callback(setattr, kernel, "fp32_precision", kernel.fp32_precision)
        with suppress(RuntimeError):  # they differ already
            restore.callback(torch._C._set_cudnn_allow_tf32, cudnn.allow_tf32)
            torch._C._set_cudnn_allow_tf32(False)
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        yield


def probe_images(network: nn.Module, shape: Sequence[int], *, seed: int, count: int = 2) -> Tensor:
    """Random images where the network is, drawn without touching the global generator."""
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed)).to(_sample(network))


def same_logits(ours: Tensor, theirs: Tensor, *, slack: Tensor | float = 0.0) -> bool:
    """Whether a graph gave the network's logits, wherever those are finite."""
    allowed = 1e-4 * theirs.abs().amax(dim=1, keepdim=True) + slack
    return ours.shape == theirs.shape and not ((aligned(ours, theirs) - theirs).abs() > allowed).any()


def aligned(ours: Tensor, theirs: Tensor) -> Tensor:
    """A graph's logits, moved to meet the network's largest: a final ``log_softmax`` is not in the graph."""
    return ours + (theirs - ours).gather(1, theirs.argmax(dim=1, keepdim=True))


def _sample(network: nn.Module) -> Tensor:
    tensors = chain(network.parameters(), network.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
