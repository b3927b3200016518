"""Corruptions and perturbations by name."""

from collections.abc import Callable, Collection
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from robustlit.corruptions import blur, digital, mnist, noise, weather
from robustlit.corruptions.filters import WHITE, truncate
from robustlit.corruptions.perturbations import CIFAR_P, IMAGENET_P, SEQUENCES
from robustlit.corruptions.severities import Elastic, parameter_size, parameters
from robustlit.errors import InputError, nearest
from robustlit.seeding import Draws

# Values worked on at once: few enough for a CPU's cache, or enough to occupy a GPU.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**18, 2**24


class Generator(NamedTuple):
    function: Callable[..., Tensor]
    """Takes whole grey levels, which it leaves unchanged, then draws if it is random, then its parameters."""
    random: bool
    parameters: tuple[float, ...] = ()
    workspace: int = 1024
    """Values that it needs for an image, however small."""


GENERATORS = {
    "imagenet_c": {
        "gaussian_noise": Generator(noise.gaussian_noise, True),
        "shot_noise": Generator(noise.shot_noise, True),
        "impulse_noise": Generator(noise.impulse_noise, True),
        "defocus_blur": Generator(blur.defocus_blur, False),
        "glass_blur": Generator(blur.glass_blur, True),
        "motion_blur": Generator(blur.motion_blur, True),
        "zoom_blur": Generator(blur.zoom_blur, False),
        "snow": Generator(weather.snow, True),
        "frost": Generator(weather.frost, True),
        "fog": Generator(weather.fog, True),
        "brightness": Generator(weather.brightness, False),
        "contrast": Generator(digital.contrast, False),
        "elastic_transform": Generator(digital.elastic_transform, True),
        "pixelate": Generator(digital.pixelate, False),
        "jpeg_compression": Generator(digital.jpeg_compression, False),
    },
    "mnist_c": {
        "shot_noise": Generator(noise.shot_noise, True, (3,)),
        "impulse_noise": Generator(noise.impulse_noise, True, (0.17,)),
        "glass_blur": Generator(mnist.glass_blur, True, (0.7, 2)),
        "motion_blur": Generator(blur.motion_blur, True, (10, 3)),
        "shear": Generator(mnist.shear, True, (0.4,)),
        "scale": Generator(mnist.scale, False, (0.7,)),
        "rotate": Generator(mnist.rotate, True, (0.4,)),
        "brightness": Generator(weather.brightness, False, (0.5,)),
        "translate": Generator(mnist.translate, True, (3,)),
        "stripe": Generator(mnist.stripe, False),
        "fog": Generator(weather.fog, True, (3, 1.4, 256), workspace=256**2),
        "spatter": Generator(mnist.spatter, True),
        "dotted_line": Generator(mnist.dotted_line, True),
        "zigzag": Generator(mnist.zigzag, True),
        "canny_edges": Generator(mnist.canny_edges, False),
    },
}

FAMILIES: dict[str, dict[str, tuple[int, ...]]] = {
    "imagenet_c": dict.fromkeys(GENERATORS["imagenet_c"], (1, 2, 3, 4, 5)),
    "mnist_c": dict.fromkeys(GENERATORS["mnist_c"], (1,)),
}
PERTURBATIONS = tuple(SEQUENCES)


def corrupt(
    images: Tensor,
    name: str,
    severity: int,
    *,
    indices: Tensor,
    seed: int,
    family: str = "imagenet_c",
    elastic: Elastic = "published",
) -> Tensor:
    """Corrupt (N, C, H, W) grey or RGB images in [0, 1]; the result is float32 on the 8-bit grid, on their device.

    ``indices`` are the images' places in their data set. On one kind of device, an image's result depends only on its
    pixels, its index and the other arguments: it is the same, bit for bit, in any batch.

    ``elastic="imagecorruptions"`` takes that package's harsher elastic transform, which AlexNet never faced.
    """
    _check_choice("corruption family", family, FAMILIES)
    _check_choice(f"{family} corruption", name, FAMILIES[family])
    _check_choice("elastic transform", elastic, get_args(Elastic))
    if severity not in FAMILIES[family][name]:
        raise InputError(f"{family} has the severities {list(FAMILIES[family][name])}, not {severity!r}")
    _check_images(images, indices)
    severity, generator = int(severity), GENERATORS[family][name]
    settings = generator.parameters
    if family == "imagenet_c":
        settings = parameters(name, severity, size=parameter_size(*images.shape[2:]), elastic=elastic)

    corrupted = torch.empty(images.shape, dtype=torch.float32, device=images.device)
    for rows in _chunks(images, generator.workspace):
        draws = (
            [Draws.of(indices[rows], seed, family, name, severity, device=images.device)] if generator.random else []
        )
        torch.div(truncate(generator.function(_levels(images[rows]), *draws, *settings)), WHITE, out=corrupted[rows])
    return corrupted


def perturb(images: Tensor, name: str, *, indices: Tensor, seed: int) -> Tensor:
    """An ImageNet-P sequence for each image, as (N, frames, C, H, W), with the guarantees of ``corrupt``."""
    _check_choice("perturbation", name, PERTURBATIONS)
    _check_images(images, indices)
    if not len(images):
        return perturb(images.new_zeros(1, *images.shape[1:]), name, indices=torch.tensor([0]), seed=seed)[:0]
    steps = IMAGENET_P if parameter_size(*images.shape[2:]) == 224 else CIFAR_P
    parts = []
    for rows in _chunks(images):
        draws = Draws.of(indices[rows], seed, "imagenet_p", name, device=images.device)
        frames = SEQUENCES[name](_levels(images[rows]), draws, steps)
        parts.append(torch.stack([truncate(frame).byte() for frame in frames], dim=1))
    return torch.cat(parts).float().div_(WHITE)


def _levels(images: Tensor) -> Tensor:
    return (images.detach().float().contiguous() * WHITE).round_()


def _chunks(images: Tensor, workspace: int = 1024) -> list[slice]:
    values = _CPU_CHUNK if images.is_cpu else _ACCELERATOR_CHUNK
    size = max(values // max(images.shape[1:].numel(), workspace), 1)
    return [slice(start, start + size) for start in range(0, len(images), size)]


def _check_choice(kind: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise InputError(f"unknown {kind} {name!r}; {nearest(str(name), choices)}")


def _check_images(images: Tensor, indices: Tensor) -> None:
    if images.dim() != 4 or images.shape[1] not in (1, 3) or 0 in images.shape[2:]:
        raise InputError(f"corruptions need (N, C, H, W) images with 1 or 3 channels, not {tuple(images.shape)}")
    if indices.shape != (len(images),) or indices.is_floating_point():
        raise InputError(
            f"{len(images)} images need as many integer indices, not {indices.dtype} {list(indices.shape)}"
        )
    if not images.is_floating_point():
        raise InputError(f"corruptions need float images in [0, 1], not {images.dtype}")
    if len(images):
        low, high = (float(end) for end in images.detach().aminmax())
        # Resizing may overshoot by a rounding error, which is harmless within half a grey level.
        if not -0.001 <= low <= high <= 1.001:
            raise InputError(f"corruptions need images in [0, 1], but these span {low:.3g} to {high:.3g}")
