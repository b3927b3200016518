"""How much predictions move along the perturbation sequences of ImageNet-P (Hendrycks and Dietterich, ICLR 2019).

Labels play no part, so a constant model is perfect: show accuracy beside these figures.
"""

from collections.abc import Container, Iterable, Mapping
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from robustlit.errors import InputError, nearest
from robustlit.measures import Estimate
from robustlit.metrics.base import RowMetric
from robustlit.metrics.intervals import bounded_mean
from robustlit.metrics.tables import ALEXNET_FLIPS

_VALIDATION_PERTURBATIONS = ("speckle_noise", "gaussian_blur", "spatter", "shear")


def flip_shares(name: str, predictions: Tensor, *, difficulty: int = 1) -> Tensor:
    """(N,) the share of frame pairs whose top class differs, from (N, F) predicted classes."""
    if predictions.ndim != 2:
        raise InputError(f"expected predictions of shape (sequences, frames), not {tuple(predictions.shape)}")
    earlier, later = _frame_pairs(name, predictions, difficulty)
    return (earlier != later).cpu().double().mean(dim=1)


def top_five_distances(name: str, logits: Tensor, *, difficulty: int = 1) -> Tensor:
    """(N,) the mean top-5 distance of the frame pairs, at most 18, from (N, F, K) logits. Lower classes win ties."""
    if logits.ndim != 3:
        raise InputError(f"expected logits of shape (sequences, frames, classes), not {tuple(logits.shape)}")
    best = logits.masked_fill(logits.isnan(), -torch.inf).argsort(dim=2, descending=True, stable=True)[..., :5]
    earlier, later = _frame_pairs(name, best, difficulty)
    found = earlier[..., :, None] == later[..., None, :]
    new_ranks = torch.where(found.any(dim=3), found.byte().argmax(dim=3), 5)
    return (new_ranks - torch.arange(best.shape[2], device=best.device)).abs().sum(dim=2).cpu().double().mean(dim=1)


def _frame_pairs(name: str, frames: Tensor, difficulty: int) -> tuple[Tensor, Tensor]:
    """Noise is drawn anew for each frame, so each is compared with the clean first one; the rest build up."""
    gap = 1 if "noise" in name else difficulty
    if not 1 <= gap < frames.shape[1]:
        raise InputError(f"{name}: a sequence of {frames.shape[1]} frames has no pair that is {gap} apart")
    later = frames[:, gap:]
    return frames[:, :1].expand_as(later) if "noise" in name else frames[:, :-gap], later


class _SequenceMean(RowMetric):
    """A mean within each sequence, then over sequences, then over the ``averaged`` perturbations.

    Those default to all but ImageNet-P's validation ones. The keys are ``NAME/KEY`` and, for the last mean, ``KEY``.
    """

    higher_is_better = False
    key: str
    most = 1

    def __init__(
        self,
        perturbations: Iterable[str],
        *,
        difficulty: int = 1,
        averaged: Container[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(2, **options)
        self.perturbations, self.difficulty = list(dict.fromkeys(perturbations)), difficulty
        self.averaged = {*self.perturbations} - {*_VALIDATION_PERTURBATIONS} if averaged is None else averaged

    def compute(self) -> dict[str, Tensor]:
        return {key: self._figure(estimate.value) for key, estimate in self._estimates().items()}

    def estimates(self) -> dict[str, Estimate]:
        """The same figures, with an interval for each perturbation. Like ``compute``, every process must call it."""
        with self.sync_context(should_sync=self.sync_on_compute):
            return self._estimates()

    def _add(self, name: str, values: Tensor) -> None:
        if name not in self.perturbations:
            raise InputError(f"this metric has no perturbation {name!r}; {nearest(name, self.perturbations)}")
        self._keep(torch.full_like(values, self.perturbations.index(name)), values)

    def _estimates(self) -> dict[str, Estimate]:
        kinds, values = self._table().T
        # Sorted, so that not even the last digit depends on the order of arrival.
        each = {
            self.perturbations[int(kind)]: bounded_mean(values[kinds == kind].sort().values, most=self.most)
            for kind in kinds.unique()
        }
        return self._summary(each)

    def _summary(self, each: Mapping[str, Estimate]) -> dict[str, Estimate]:
        return self._with_mean(each, self.key, self.key)

    def _with_mean(self, each: Mapping[str, Estimate], key: str, mean_key: str) -> dict[str, Estimate]:
        figures = {f"{name}/{key}": estimate for name, estimate in each.items()}
        if averaged := [estimate for name, estimate in each.items() if name in self.averaged]:
            figures[mean_key] = Estimate(fmean(one.value for one in averaged), min(one.n for one in averaged))
        return figures


class FlipProbability(_SequenceMean):
    """``flip_probability`` and ``NAME/flip_probability``; with a baseline, ``mfr`` and ``NAME/flip_rate`` too.

    ``baseline`` holds another model's flip probabilities, such as ``ALEXNET_FLIPS``. There is no mFR unless it has a
    positive one for every perturbation that is averaged.
    """

    key = "flip_probability"

    def __init__(
        self, perturbations: Iterable[str], baseline: Mapping[str, float] | None = None, **options: Any
    ) -> None:
        super().__init__(perturbations, **options)
        if self.difficulty != 1 and baseline == ALEXNET_FLIPS:
            raise InputError(f"AlexNet's flip probabilities are for difficulty 1, not {self.difficulty}")
        self.baseline = {name: flips for name, flips in (baseline or {}).items() if flips > 0}

    def update(self, name: str, predictions: Tensor) -> None:
        """Count (N, F) predicted classes, a row for each sequence."""
        self._add(name, flip_shares(name, predictions, difficulty=self.difficulty))

    def _summary(self, each: Mapping[str, Estimate]) -> dict[str, Estimate]:
        rates = {
            name: Estimate(f.value / self.baseline[name], f.n) for name, f in each.items() if name in self.baseline
        }
        relative = self._with_mean(rates, "flip_rate", "mfr")
        if any(name in self.averaged for name in each.keys() - rates.keys()):
            relative.pop("mfr", None)
        return super()._summary(each) | relative


class TopFiveDistance(_SequenceMean):
    """``top5_distance`` and ``NAME/top5_distance``. They are not divided by AlexNet's, and so are not mT5D."""

    key, most = "top5_distance", 18

    def update(self, name: str, logits: Tensor) -> None:
        """Count (N, F, K) logits."""
        self._add(name, top_five_distances(name, logits, difficulty=self.difficulty))


class FrameAccuracy(_SequenceMean):
    """``accuracy`` and ``NAME/accuracy``, over all the frames."""

    key, higher_is_better = "accuracy", True

    def update(self, name: str, predictions: Tensor, labels: Tensor) -> None:
        """Count (N, F) predicted classes against (N,) labels."""
        self._add(name, (predictions.cpu() == labels.cpu()[:, None]).double().mean(dim=1))
