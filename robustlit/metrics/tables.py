"""The published constants of ImageNet-C and ImageNet-P (Hendrycks and Dietterich, ICLR 2019), keyed by name."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple


class Baseline(NamedTuple):
    """The model that corruption errors are relative to."""

    errors: Mapping[str, Mapping[int, float] | float]
    """For each corruption, the error at each severity, or else its mean over the severities being evaluated."""
    clean_error: float | None = None

    def error(self, name: str, severities: Sequence[int]) -> float | None:
        """The mean error over exactly these severities; None if one of them is unknown."""
        known = self.errors.get(name, {})
        if not isinstance(known, Mapping):
            return float(known)
        return fmean(known[severity] for severity in severities) if set(severities) <= known.keys() else None


def _categories(**members: str) -> dict[str, str]:
    return {name: category for category, names in members.items() for name in names.split()}


_IMAGENET_C = _categories(
    noise="gaussian_noise shot_noise impulse_noise",
    blur="defocus_blur glass_blur motion_blur zoom_blur",
    weather="snow frost fog brightness",
    digital="contrast elastic_transform pixelate jpeg_compression",
)

CATEGORIES = {
    "imagenet_c": _IMAGENET_C,
    "cifar_c": _IMAGENET_C,
    "mnist_c": _categories(
        noise="shot_noise impulse_noise",
        blur="glass_blur motion_blur",
        weather="fog brightness spatter",
        digital="stripe dotted_line zigzag canny_edges",
        geometric="shear scale rotate translate",
    ),
}
"""For each family, the 15 corruptions that are averaged and their categories. Those of MNIST-C are our own grouping."""

_ALEXNET_ERRORS = {
    "gaussian_noise": (0.69528, 0.82542, 0.93554, 0.98138, 0.99452),
    "shot_noise": (0.71224, 0.85108, 0.93574, 0.98182, 0.99146),
    "impulse_noise": (0.78374, 0.89808, 0.94870, 0.98720, 0.99548),
    "defocus_blur": (0.65624, 0.73202, 0.85036, 0.91364, 0.94714),
    "glass_blur": (0.64308, 0.75054, 0.88806, 0.91622, 0.93344),
    "motion_blur": (0.58430, 0.70048, 0.82108, 0.89750, 0.92638),
    "zoom_blur": (0.70008, 0.76992, 0.80784, 0.84198, 0.87198),
    "snow": (0.71726, 0.88392, 0.86468, 0.91870, 0.94952),
    "frost": (0.61390, 0.79734, 0.88790, 0.89942, 0.93430),
    "fog": (0.67474, 0.76050, 0.84378, 0.87260, 0.94500),
    "brightness": (0.45140, 0.48502, 0.54048, 0.62166, 0.72440),
    "contrast": (0.64548, 0.76150, 0.88874, 0.97760, 0.99270),
    "elastic_transform": (0.52596, 0.70116, 0.55686, 0.64076, 0.80554),
    "pixelate": (0.52218, 0.54620, 0.73728, 0.87092, 0.91262),
    "jpeg_compression": (0.51002, 0.54718, 0.57294, 0.65458, 0.74778),
}

ALEXNET = Baseline({name: dict(enumerate(errors, 1)) for name, errors in _ALEXNET_ERRORS.items()}, clean_error=0.43478)
"""AlexNet's top-1 errors on ImageNet-C. They mean nothing for any other data set."""

ALEXNET_FLIPS = {
    "gaussian_noise": 0.23653,
    "shot_noise": 0.30062,
    "motion_blur": 0.09297,
    "zoom_blur": 0.05942,
    "snow": 0.11928,
    "brightness": 0.04889,
    "translate": 0.11007,
    "rotate": 0.13104,
    "tilt": 0.07050,
    "scale": 0.23531,
}
"""AlexNet's flip probabilities on the ten perturbations of ImageNet-P, at difficulty 1."""
