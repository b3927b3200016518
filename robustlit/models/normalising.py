"""Giving a network that is built already the normalisation that it expects, and never a second one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from robustlit.errors import InputError
from robustlit.models.building import behind, normalisation
from robustlit.modes import device_of, in_eval_mode, keeping_random_state
from robustlit.settings.model import Normalisation
from robustlit.torch_private import Operators
from robustlit.watching import eagerly

NORMALISES_ALREADY = "the network normalises already; take that step out of it, or leave out model's mean and std"


def leading_normalisation(network: nn.Module) -> Normalisation | None:
    """That of a ``Normalize``, ours or torchvision's, with which a sequential network starts."""
    layer: Any = network
    while type(layer) is nn.Sequential and len(layer):
        layer = layer[0]
    if type(layer).__name__ != "Normalize" or not type(layer).__module__.startswith(("robustlit.", "torchvision.")):
        return None
    mean, std = (tuple(torch.as_tensor(values).flatten().tolist()) for values in (layer.mean, layer.std))
    return Normalisation.model_construct(mean=mean, std=std) if any(mean) or set(std) != {1} else None


def normalising(network: nn.Module, stated: Normalisation | None, shape: Sequence[int]) -> nn.Module:
    """``network`` behind the normalisation, or as it is where a trial shows that it applies just that by itself."""
    if stated is None:
        return network
    device = device_of(network)
    layer = normalisation(stated.mean, stated.std, channels=shape[0]).to(device)
    images = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0)).to(device)
    sought, matches = layer(images), []

    def look(operator: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if isinstance(result, Tensor) and result.shape == sought.shape and result.is_floating_point():
            matches.append(torch.allclose(result.to(sought), sought, rtol=1e-2, atol=1e-2))
        return result

    with in_eval_mode(network), keeping_random_state(device), eagerly(), Operators(look):
        network(images)
    if any(matches):
        return network
    if leading_normalisation(network):
        raise InputError("the network normalises by itself, with other values; leave out model.mean and model.std")
    whole = behind(layer, network)
    whole.training = layer.training = network.training
    return whole


def refuse_normalising_twice(whole: nn.Module, shape: Sequence[int]) -> None:
    """Only a trial shows what a user's network, as the ``body`` behind a normalisation, does in its own ``forward``."""
    body, stated = getattr(whole, "body", None), leading_normalisation(whole)
    if body is not None and stated and normalising(body, stated, shape) is body:
        raise InputError(NORMALISES_ALREADY)
