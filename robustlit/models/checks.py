"""Telling one network from another, and refusing those on which no figure would mean anything."""

import hashlib
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from robustlit.errors import InputError
from robustlit.modes import device_of, in_eval_mode, keeping_random_state
from robustlit.plugins.importing import blamed_on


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
    images = _probes(network, shape)
    with in_eval_mode(network), keeping_random_state(images.device):
        logits, alone = _logits(network, images), _logits(network, images[:1])
        # A random network is left to the attacks' checks for masking, which report it.
        if _differ(logits[:1], alone) and torch.equal(alone, _logits(network, images[:1])):
            raise InputError(
                "the network's logits for an image depend on the other images in its batch, even in eval mode; "
                "does a batch norm lack running statistics?"
            )
    if classes is not None and logits.shape[1] != classes:
        raise InputError(f"the network returns {logits.shape[1]} logits, but there are {classes} classes")
    return logits.shape[1]


def batch_sizes_of(network: nn.Module) -> range:
    """The sizes of batch that the network runs as they are. An exported program splits or pads any other."""
    stated = (getattr(module, "batch_sizes", None) for module in network.modules())
    return next((sizes for sizes in stated if isinstance(sizes, range)), range(1, 2**31))


def check_weights(network: nn.Module) -> None:
    """Buffers may be infinite, as attention masks are; parameters may not."""
    for name, tensor in _tensors(network).items():
        if tensor.isnan().any() or (isinstance(tensor, nn.Parameter) and tensor.isinf().any()):
            raise InputError(f"the network has NaN or infinite weights, first in {name!r}")


def _probes(network: nn.Module, shape: Sequence[int]) -> Tensor:
    """Three images, unlike in brightness so that statistics taken over the batch show."""
    brightness = torch.tensor([1.0, 0.4, 0.1]).view(3, 1, 1, 1)
    return (torch.rand(3, *shape, generator=torch.Generator().manual_seed(0)) * brightness).to(device_of(network))


def _logits(network: nn.Module, images: Tensor) -> Tensor:
    size, given = "x".join(map(str, images.shape[1:])), images.clone()
    with blamed_on(f"the network cannot take {size} images"):
        logits = network(given)
    if not isinstance(logits, Tensor):
        raise InputError(f"the network returns {type(logits).__name__}, not a tensor of logits; wrap it to return one")
    if logits.ndim != 2 or len(logits) != len(images) or not logits.is_floating_point():
        raise InputError(
            f"the network must return (N, K) logits, but for a batch of {len(images)} "
            f"it returns {logits.dtype} of shape {tuple(logits.shape)}"
        )
    if logits.shape[1] < 2:
        raise InputError("the network returns one logit z; return one for each class, such as [0, z]")
    if logits.isnan().any() or logits.isposinf().any():
        raise InputError("the network returns NaN or infinite logits for images in [0, 1]")
    if not torch.equal(given, images):
        raise InputError("the network changes its input in place; write x = x - mean rather than x -= mean")
    return logits


def _differ(one: Tensor, other: Tensor) -> bool:
    """By much more than the rounding of reduced-precision kernels."""
    scale = float(one.nan_to_num(neginf=0).abs().max())
    return one.shape != other.shape or not torch.allclose(one, other, rtol=0, atol=0.05 * scale + 1e-4)


def _tensors(network: nn.Module) -> dict[str, Tensor]:
    return dict(chain(network.named_parameters(), network.named_buffers()))
