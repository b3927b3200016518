"""Generators of ImageNet-C's and MNIST-C's corruptions and ImageNet-P's sequences, for any images."""

from robustlit.corruptions.generate import FAMILIES, PERTURBATIONS, corrupt, perturb
from robustlit.corruptions.severities import Elastic, parameter_size

__all__ = ["FAMILIES", "PERTURBATIONS", "Elastic", "corrupt", "parameter_size", "perturb"]
