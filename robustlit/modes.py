"""Borrowing a network for a while, and giving it back as it was."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from robustlit.seeding import derive_seed


def device_of(network: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(network.parameters(), network.buffers())), torch.device("cpu"))


@contextmanager
def in_eval_mode(network: nn.Module) -> Iterator[None]:
    """Eval mode, outside inference mode, with gradients off until asked for. Each layer gets its own mode back."""
    modes = [(module, module.training) for module in network.modules()]
    with ExitStack() as stack:
        if any(training for _, training in modes):
            stack.callback(_switch, network, modes)
            _switch(network, [(module, False) for module, _ in modes])
        with torch.inference_mode(False), torch.no_grad():
            yield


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
            allowed, cudnn.allow_tf32 = cudnn.allow_tf32, False
            restore.callback(setattr, cudnn, "allow_tf32", allowed)
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        yield


@contextmanager
def lent(network: nn.Module, seed: int, device: torch.device) -> Iterator[None]:
    """To other people's attacks, which call ``backward()``, draw from the global generators and switch modes."""
    with ExitStack() as restore, seeded_globally(seed, device):
        restore.callback(_switch, network, [(module, module.training) for module in network.modules()])
        for parameter in network.parameters():
            restore.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        for layer in network.modules():
            if getattr(layer, "track_running_stats", False):
                for statistic in layer.buffers(recurse=False):
                    restore.callback(statistic.data.copy_, statistic.clone())
        yield


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """Whatever the block draws from torch's, Python's or NumPy's global generator, a run goes on as without it."""
    pythons, numpys = random.getstate(), np.random.get_state(legacy=False)
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


@contextmanager
def seeded_globally(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, which random layers draw from, and put them back afterwards."""
    with keeping_random_state(device):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        # All three are Mersenne Twisters, which would give one stream from one seed.
        random.seed(derive_seed(seed, "python"))
        np.random.seed(derive_seed(seed, "numpy") % 2**32)
        yield


def _switch(network: nn.Module, modes: list[tuple[nn.Module, bool]]) -> None:
    with suppress(NotImplementedError):  # an exported program has one mode
        network.train(modes[0][1])  # for layers that do more in it than set the flag
    for module, training in modes:
        module.training = training
