"""The few layers that the built-in networks need beyond ``torch.nn``."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normalize(nn.Module):
    """``(x - mean) / std`` for each channel. As a network's first layer, it keeps every radius in pixel units."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float] | Tensor, std: Sequence[float] | Tensor) -> None:
        super().__init__()
        both = torch.broadcast_tensors(*(torch.as_tensor(v, dtype=torch.float32).reshape(-1) for v in (mean, std)))
        for name, values in zip(("mean", "std"), both, strict=True):
            self.register_buffer(name, values.detach().clone(memory_format=torch.contiguous_format).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def agrees_with(self, mean: Tensor, std: Tensor) -> bool:
        """Whether these are its values. Where it has one, that stands for every channel."""
        return all(
            len(ours) in (1, len(theirs)) and torch.allclose(ours.flatten().to(theirs), theirs.flatten(), atol=1e-6)
            for ours, theirs in ((self.mean, mean), (self.std, std))
        )


class ResidualBlock(nn.Module):
    """The basic block of He et al. (2016), with a 1x1 projection where the size changes (their option B)."""

    def __init__(self, inputs: int, outputs: int, *, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.relu1 = nn.ReLU()
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.relu2 = nn.ReLU()
        self.downsample = (
            nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
            if stride != 1 or inputs != outputs
            else None
        )

    def forward(self, features: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.relu1(self.bn1(self.conv1(features)))))
        return self.relu2(residual + (features if self.downsample is None else self.downsample(features)))
