"""Telling one network from another, and refusing those on which no figure would mean anything."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from robustlit.errors import InputError
from robustlit.models.importing import blamed_on


def weights_digest(network: nn.Module) -> str:
    """The SHA-256 of the names, types, shapes and values of all parameters and buffers, on whichever device."""
    digest = hashlib.sha256()
    for name, tensor in sorted(_tensors(network).items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def check_network(network: nn.Module, shape: Sequence[int], classes: int | None = None) -> int:
    """Refuse a network unless it maps (N, *shape) images to finite (N, classes) logits; return their number.

    The network's state, its mode and the global random state are left as they were.
    """
    check_weights(network)
    size = "x".join(map(str, shape))
    device = next((tensor.device for tensor in _tensors(network).values()), torch.device("cpu"))
    images = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0)).to(device)
    with blamed_on(f"the network cannot take {size} images"), _undisturbed(network, device):
        logits = network(images)
    if not isinstance(logits, Tensor):
        raise InputError(
            f"the network returns {type(logits).__name__}, not a tensor of logits; wrap it so that it does"
        )
    if logits.ndim != 2 or len(logits) != len(images) or not logits.is_floating_point():
        raise InputError(
            f"the network must return (N, K) logits, but for {len(images)} images of {size} "
            f"it returns {logits.dtype} of shape {tuple(logits.shape)}"
        )
    if logits.shape[1] < 2:
        raise InputError("the network returns one logit z; return one for each class, such as [0, z]")
    if classes is not None and logits.shape[1] != classes:
        raise InputError(f"the network returns {logits.shape[1]} logits, but there are {classes} classes")
    if logits.isnan().any() or logits.isposinf().any():
        raise InputError("the network returns NaN or infinite logits for images in [0, 1]")
    return logits.shape[1]


def check_weights(network: nn.Module) -> None:
    """Buffers may be infinite, as attention masks are; parameters may not."""
    for name, tensor in _tensors(network).items():
        if tensor.isnan().any() or (isinstance(tensor, nn.Parameter) and tensor.isinf().any()):
            raise InputError(f"the network has NaN or infinite weights, first in {name!r}")


def _tensors(network: nn.Module) -> dict[str, Tensor]:
    return dict(chain(network.named_parameters(), network.named_buffers()))


@contextmanager
def _undisturbed(network: nn.Module, device: torch.device) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
