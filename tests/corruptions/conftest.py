import numpy as np
import pytest
import torch
import torch.nn.functional as F

from robustlit.corruptions import corrupt


@pytest.fixture(scope="session")
def pictures():
    """Make (N, C, H, W) byte images with both smooth shading and grain."""

    def make(*shape):
        generator = torch.Generator().manual_seed(0)
        shading = F.interpolate(torch.rand(*shape[:2], 5, 5, generator=generator), shape[2:], mode="bilinear")
        return (shading * 205 + torch.rand(shape, generator=generator) * 50).byte().numpy()

    return make


@pytest.fixture(scope="session")
def corrupted():
    """``corrupt`` from grey levels to grey levels, in NumPy."""

    def run(levels, name, severity=1, family="imagenet_c"):
        images = torch.from_numpy(np.asarray(levels, np.float32)) / 255
        result = corrupt(images, name, severity, indices=torch.arange(len(images)), seed=0, family=family)
        return (result * 255).round().double().numpy()

    return run
