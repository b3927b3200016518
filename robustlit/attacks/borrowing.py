"""Using someone else's network, and handing it back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from robustlit.modes import keeping_random_state


@contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """For other people's attacks, whose ``backward()`` would add to the parameters' gradients."""
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


@contextmanager
def seeded_globally(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, which random layers draw from, and put them back afterwards."""
    with keeping_random_state(device):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
