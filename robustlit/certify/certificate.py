"""What a prover says about a batch of images."""

from typing import NamedTuple

from torch import Tensor

from robustlit.models.classifier import ABSTAIN as ABSTAIN


class Certificate(NamedTuple):
    prediction: Tensor
    """(N,) the deployed classifier's answer, or ``ABSTAIN``."""
    certified: Tensor
    """(N,) bool: the prediction provably stays the same in the whole ball. The label plays no part."""
    radius: Tensor
    """(N,) float64: the largest radius proved, never rounded up; 0 where none is."""
    ruled_out: Tensor
    """(N, K) bool: classes that no point of the ball is classified as. Where certified, all but the prediction."""
    proved_by: list[str]
    """The method that proved each image, or "" where none did."""
