"""The untargeted attack that training and validation share."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from robustlit.attacks import training_pgd
from robustlit.data.imageset import Batch
from robustlit.threat import Threat

VALIDATION_STEPS = 10


def attack_labels(network: nn.Module, images: Tensor, labels: Tensor, threat: Threat, *, steps: int) -> Tensor:
    """Points of the ball with a high cross-entropy. Batch norm is in eval mode during the search."""
    return training_pgd(network, images, lambda z: -cross_entropy(z, labels, reduction="none"), threat, steps=steps)


def survives(network: nn.Module, batch: Batch, predictions: Tensor, threat: Threat) -> Tensor:
    attacked = attack_labels(network, batch.images, batch.labels, threat, steps=VALIDATION_STEPS)
    return (predictions == batch.labels) & (network(attacked).argmax(dim=1) == batch.labels)
