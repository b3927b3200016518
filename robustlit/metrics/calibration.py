"""Whether a model knows when it is wrong, as ImageNet-A measures it (Hendrycks et al., CVPR 2021)."""

from typing import Any

import torch
from torch import Tensor

from robustlit.errors import InputError
from robustlit.metrics.base import RowMetric, check_per_image


class _ConfidenceMetric(RowMetric):
    def __init__(self, **options: Any) -> None:
        super().__init__(2, **options)

    def update(self, confidence: Tensor, correct: Tensor) -> None:
        """Keep the (N,) probability of each predicted class, and whether it is the right one."""
        check_per_image(confidence=confidence, correct=correct)
        if not ((confidence >= 0) & (confidence <= 1)).all():
            raise InputError("a confidence must be a probability between 0 and 1; take the softmax of the logits")
        self._keep(confidence, correct.bool())

    def _ranked(self) -> tuple[Tensor, Tensor]:
        """Confidence and accuracy, least confident first. Ties share their accuracy, so arrival order plays no part."""
        confidence, correct = self._table().T
        levels, level, counts = confidence.unique(return_inverse=True, return_counts=True)
        accuracy = torch.zeros_like(levels).index_add(0, level, correct) / counts
        return levels.repeat_interleave(counts), accuracy.repeat_interleave(counts)


class RmsCalibrationError(_ConfidenceMetric):
    """The root mean square gap between confidence and accuracy, in bins of images ranked by confidence.

    The last bin takes the remainder. The authors' script leaves that bin out, so its figure differs slightly.
    """

    higher_is_better = False

    def __init__(self, *, bin_size: int = 100, **options: Any) -> None:
        if bin_size < 1:
            raise InputError(f"a bin needs at least one image, not {bin_size}")
        super().__init__(**options)
        self.bin_size = bin_size

    def compute(self) -> Tensor:
        confidence, accuracy = self._ranked()
        bins = (torch.arange(len(confidence)) // self.bin_size).clamp(max=max(len(confidence) // self.bin_size - 1, 0))
        gaps = bins.bincount(confidence - accuracy)
        return self._figure(((gaps.square() / bins.bincount()).sum() / len(confidence)).sqrt())


class Aurra(_ConfidenceMetric):
    """The area under the response rate accuracy curve: the mean, over k, of accuracy on the k most confident images."""

    higher_is_better = True

    def compute(self) -> Tensor:
        _, accuracy = self._ranked()
        return self._figure((accuracy.flip(0).cumsum(dim=0) / torch.arange(1, len(accuracy) + 1)).mean())
