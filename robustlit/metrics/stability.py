"""How much predictions move along the perturbation sequences of ImageNet-P (Hendrycks and Dietterich, ICLR 2019).

Labels play no part, so a constant model is perfect: show accuracy beside these figures.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from robustlit.errors import InputError, nearest
from robustlit.metrics.tables import ALEXNET_FLIPS

_VALIDATION_PERTURBATIONS = ("speckle_noise", "gaussian_blur", "spatter", "shear")


def flip_shares(name: str, predictions: Tensor, *, difficulty: int = 1) -> Tensor:
    """(N,) the share of frame pairs whose top class differs, from (N, F) predicted classes."""
    if predictions.ndim != 2:
        raise InputError(f"expected predictions of shape (sequences, frames), not {tuple(predictions.shape)}")
    earlier, later = _frame_pairs(name, predictions, difficulty)
    return (earlier != later).double().mean(dim=1)


def top_five_distances(name: str, logits: Tensor, *, difficulty: int = 1) -> Tensor:
    """(N,) the mean top-5 distance of the frame pairs, at most 18, from (N, F, K) logits. Lower classes win ties."""
    if logits.ndim != 3:
        raise InputError(f"expected logits of shape (sequences, frames, classes), not {tuple(logits.shape)}")
    best = logits.masked_fill(logits.isnan(), -torch.inf).argsort(dim=2, descending=True, stable=True)[..., :5]
    earlier, later = _frame_pairs(name, best, difficulty)
    found = earlier[..., :, None] == later[..., None, :]
    new_ranks = torch.where(found.any(dim=3), found.byte().argmax(dim=3), 5)
    return (new_ranks - torch.arange(best.shape[2], device=best.device)).abs().sum(dim=2).double().mean(dim=1)


def _frame_pairs(name: str, frames: Tensor, difficulty: int) -> tuple[Tensor, Tensor]:
    """Noise is drawn anew for each frame, so each is compared with the clean first one; the rest build up."""
    gap = 1 if "noise" in name else difficulty
    if not 1 <= gap < frames.shape[1]:
        raise InputError(f"{name}: a sequence of {frames.shape[1]} frames has no pair that is {gap} apart")
    later = frames[:, gap:]
    return frames[:, :1].expand_as(later) if "noise" in name else frames[:, :-gap], later


class _SequenceMean(Metric):
    """A mean within each sequence, then over sequences, then over perturbations other than the validation ones."""

    full_state_update = False
    higher_is_better = False
    sums: Tensor
    sequences: Tensor

    def __init__(self, perturbations: Iterable[str], difficulty: int, **options: Any) -> None:
        super().__init__(**options)
        self.perturbations, self.difficulty = list(dict.fromkeys(perturbations)), difficulty
        self.add_state("sums", torch.zeros(len(self.perturbations), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("sequences", torch.zeros(len(self.perturbations), dtype=torch.long), dist_reduce_fx="sum")

    def _add(self, name: str, values: Tensor) -> None:
        if name not in self.perturbations:
            raise InputError(f"this metric has no perturbation {name!r}; {nearest(name, self.perturbations)}")
        self.sums[self.perturbations.index(name)] += values.sum().to(self.device)
        self.sequences[self.perturbations.index(name)] += len(values)

    def _means(self) -> dict[str, Tensor]:
        rows = zip(self.perturbations, self.sums, self.sequences, strict=True)
        return {name: total / count for name, total, count in rows if count}


def _with_mean(values: Mapping[str, Tensor], *, each: str, mean: str) -> dict[str, Tensor]:
    figures = {f"{name}/{each}": value for name, value in values.items()}
    if averaged := [value for name, value in values.items() if name not in _VALIDATION_PERTURBATIONS]:
        figures[mean] = torch.stack(averaged).mean()
    return figures


class FlipProbability(_SequenceMean):
    """``flip_probability`` and ``NAME/flip_probability``; with a baseline, ``mfr`` and ``NAME/flip_rate`` too.

    ``baseline`` holds another model's flip probabilities, such as ``ALEXNET_FLIPS``. There is no mFR unless it has a
    positive one for every perturbation that is averaged.
    """

    def __init__(
        self,
        perturbations: Iterable[str],
        baseline: Mapping[str, float] | None = None,
        *,
        difficulty: int = 1,
        **options: Any,
    ) -> None:
        if difficulty != 1 and baseline == ALEXNET_FLIPS:
            raise InputError(f"AlexNet's flip probabilities are for difficulty 1, not {difficulty}")
        super().__init__(perturbations, difficulty, **options)
        self.baseline = dict(baseline or {})

    def update(self, name: str, predictions: Tensor) -> None:
        """Count (N, F) predicted classes, a row for each sequence."""
        self._add(name, flip_shares(name, predictions, difficulty=self.difficulty))

    def compute(self) -> dict[str, Tensor]:
        flips = self._means()
        rates = {name: flip / self.baseline[name] for name, flip in flips.items() if self.baseline.get(name, 0) > 0}
        relative = _with_mean(rates, each="flip_rate", mean="mfr")
        if flips.keys() - rates.keys() - set(_VALIDATION_PERTURBATIONS):
            relative.pop("mfr", None)
        return _with_mean(flips, each="flip_probability", mean="flip_probability") | relative


class TopFiveDistance(_SequenceMean):
    """``top5_distance`` and ``NAME/top5_distance``. They are not divided by AlexNet's, and so are not mT5D."""

    def __init__(self, perturbations: Iterable[str], *, difficulty: int = 1, **options: Any) -> None:
        super().__init__(perturbations, difficulty, **options)

    def update(self, name: str, logits: Tensor) -> None:
        """Count (N, F, K) logits."""
        self._add(name, top_five_distances(name, logits, difficulty=self.difficulty))

    def compute(self) -> dict[str, Tensor]:
        return _with_mean(self._means(), each="top5_distance", mean="top5_distance")
