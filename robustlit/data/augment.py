"""An albumentations pipeline whose draws depend on a seed for each image, and on nothing else."""

import inspect
import os
import random
import warnings
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustlit.errors import InputError, nearest


class Augmentation:
    """Steps such as ``{"name": "HorizontalFlip", "p": 0.5}``; ``OneOf`` and its like take ``transforms``.

    Transforms see float images in [0, 1], so fill values are in those units. They must keep the images' shape.
    """

    def __init__(self, steps: Sequence[Mapping[str, Any]]) -> None:
        self.pipeline = _albumentations().Compose([_build(step) for step in steps]) if steps else None

    def __call__(self, images: Tensor, seeds: Sequence[int]) -> Tensor:
        """Augment (N, C, H, W) images, each as a function of itself and its seed alone."""
        if self.pipeline is None or not len(images):
            return images
        pixels = images.permute(0, 2, 3, 1).cpu().numpy()
        augmented = np.stack([self._apply(image, seed) for image, seed in zip(pixels, seeds, strict=True)])
        return torch.from_numpy(augmented).permute(0, 3, 1, 2).contiguous().to(images)

    def _apply(self, image: np.ndarray, seed: int) -> np.ndarray:
        assert self.pipeline is not None
        self.pipeline.set_random_state(np.random.default_rng(seed), random.Random(seed))
        try:
            # A copy, since some transforms write into their input.
            result = np.atleast_3d(self.pipeline(image=image.copy())["image"])
        except Exception as error:
            raise InputError(f"augment: failed on an image of shape {image.shape}: {_one_line(error)}") from error
        if result.shape != image.shape:
            raise InputError(f"augment: the pipeline turns shape {image.shape} into {result.shape}, and must keep it")
        return result.clip(0, 1)


def _albumentations() -> ModuleType:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or else the import opens a connection
    import albumentations

    return albumentations


def _build(step: Mapping[str, Any]) -> Any:
    library = _albumentations()
    known = {
        name: kind
        for name, kind in vars(library).items()
        if inspect.isclass(kind) and issubclass(kind, library.BasicTransform | library.BaseCompose)
    }
    if not isinstance(step, Mapping) or "name" not in step:
        raise InputError(f"augment: each step needs a name, as in {{name: HorizontalFlip}}, but got {step!r}")
    arguments = dict(step)
    name = str(arguments.pop("name"))
    if name in {"Normalize", "ToFloat", "FromFloat", "ToTensorV2", "ToTensor3D"}:
        raise InputError(f"augment: leave out {name}, since images stay in [0, 1] and the network normalises them")
    if name not in known:
        raise InputError(f"augment: no transform is called {name!r}; {nearest(name, known)}")
    accepted = inspect.signature(known[name]).parameters
    if unknown := [key for key in arguments if key not in accepted]:
        raise InputError(f"augment: {name} has no argument {unknown[0]!r}; {nearest(str(unknown[0]), accepted)}")
    if "transforms" in arguments:
        if not isinstance(arguments["transforms"], list | tuple):
            raise InputError(f"augment: the transforms of {name} must be a list of steps")
        arguments["transforms"] = [_build(inner) for inner in arguments["transforms"]]
    try:
        with warnings.catch_warnings(action="ignore"):  # advice to prefer another transform
            return known[name](**arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"augment: {name}: {_one_line(error)}") from error


def _one_line(error: Exception) -> str:
    return " ".join(line.strip().partition(" [type=")[0] for line in str(error).splitlines() if "https://" not in line)
