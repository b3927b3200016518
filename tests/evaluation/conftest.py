from dataclasses import dataclass

import pytest
import torch
from torch import nn

import robustlit


@dataclass
class Linear:
    """A linear classifier, on which every robustness figure has a closed form."""

    network: nn.Module
    images: torch.Tensor
    labels: torch.Tensor

    def evaluate(self, **options):
        return robustlit.evaluate(self.network, (self.images, self.labels), **options)

    def predict(self, images=None):
        return self.network(self.images if images is None else images).argmax(dim=1)

    def holds(self, eps, images=None):
        """Whether the prediction is the same in the whole L-infinity ball, clipped to [0, 1]."""
        images = self.images if images is None else images
        layer, own, pixels = self.network[1], self.predict(images), images.flatten(1)[:, None]
        slopes, offsets = layer.weight[own, None] - layer.weight, layer.bias[own, None] - layer.bias
        worst = (pixels - eps * slopes.sign()).clamp(0, 1)
        return ((slopes * worst).sum(dim=2) + offsets >= 0).all(dim=1)


@pytest.fixture
def linear():
    """101 images of 4 classes, a fifth of them labelled at random."""
    templates = torch.rand(4, 1, 8, 8)
    classes = torch.arange(101) % 4
    strength = torch.rand(101, 1, 1, 1)
    images = ((strength * templates[classes] + (1 - strength) * torch.rand(101, 1, 8, 8)) * 255).round() / 255
    layer = nn.Linear(64, 4).requires_grad_(False)
    layer.weight.copy_(templates.flatten(1))
    layer.bias.copy_(-templates.flatten(1).square().sum(dim=1) / 2)
    labels = torch.where(torch.rand(101) < 0.2, torch.randint(4, (101,)), classes)
    return Linear(nn.Sequential(nn.Flatten(), layer), images, labels)
