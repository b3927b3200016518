"""Error under common corruptions: the plain mean, mCE and relative mCE (Hendrycks and Dietterich, ICLR 2019)."""

from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from robustlit.errors import InputError, nearest
from robustlit.metrics.base import check_per_image, figure_on
from robustlit.metrics.tables import CATEGORIES, Baseline

# Far below one image in any real set, and far above the rounding left over when two equal errors are subtracted.
_SMALLEST_DENOMINATOR = 1e-9
_MEANS = {"error": "mean_error", "ce": "mce", "relative_ce": "relative_mce"}


class MeanCorruptionError(Metric):
    """Counts errors for each corruption and severity, and averages those that belong to the family.

    ``family`` is a key of ``CATEGORIES``, or a mapping from your own corruptions to their categories. It defaults to
    MNIST-C where a name is found only there, and else to ImageNet-C. Other corruptions are extras: reported, and
    never averaged in. ``compute`` gives these keys, and leaves out every figure that is undefined:

    - ``mean_error``, ``mce``, ``relative_mce``, and the same three under ``category/CATEGORY/``;
    - ``NAME/error``, ``NAME/ce``, ``NAME/relative_ce`` and ``NAME/SEVERITY/error``;
    - ``severity/SEVERITY/mean_error``.

    A ratio needs the baseline's error at the same severities and a positive denominator. A mean needs all its ratios.
    """

    full_state_update = False
    higher_is_better = False
    counts: Tensor
    clean_counts: Tensor

    def __init__(
        self,
        corruptions: Iterable[str],
        severities: Iterable[int] = (1, 2, 3, 4, 5),
        baseline: Baseline | None = None,
        *,
        family: str | Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.corruptions, self.severities = list(dict.fromkeys(corruptions)), sorted(set(severities))
        self.baseline = baseline
        if family is None:
            only_mnist = CATEGORIES["mnist_c"].keys() - CATEGORIES["imagenet_c"].keys() - {"spatter"}
            family = "mnist_c" if only_mnist & set(self.corruptions) else "imagenet_c"
        if isinstance(family, str) and family not in CATEGORIES:
            raise InputError(f"there is no family of corruptions called {family!r}; {nearest(family, CATEGORIES)}")
        members = CATEGORIES[family] if isinstance(family, str) else family
        self.categories = {name: members[name] for name in self.corruptions if name in members}
        """From each corruption that is averaged to its category."""
        levels = self.severities if not isinstance(family, str) else [1] if family == "mnist_c" else range(1, 6)
        self._whole = {(name, severity) for name in members for severity in levels}
        # The last axis holds the errors, then the images.
        shape = (len(self.corruptions), len(self.severities), 2)
        self.add_state("counts", torch.zeros(shape, dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("clean_counts", torch.zeros(2, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, name: str | None, severity: int, predictions: Tensor, labels: Tensor) -> None:
        """Count (N,) predicted classes on one corrupted set, or on the clean one if ``name`` is None."""
        check_per_image(predictions=predictions, labels=labels)
        if name is None:
            cell = self.clean_counts
        elif name not in self.corruptions:
            raise InputError(f"this metric has no corruption {name!r}; {nearest(name, self.corruptions)}")
        elif severity not in self.severities:
            raise InputError(f"this metric has no severity {severity}, only {self.severities}")
        else:
            cell = self.counts[self.corruptions.index(name), self.severities.index(severity)]
        cell[0] += (predictions != labels).sum().to(self.device)
        cell[1] += len(labels)

    def update_clean(self, predictions: Tensor, labels: Tensor) -> None:
        """Count the same images uncorrupted, which relative mCE needs."""
        self.update(None, 0, predictions, labels)

    def is_partial(self) -> bool:
        """Whether a corruption or severity of the family has no image. Every process must call it."""
        with self.sync_context(should_sync=self.sync_on_compute):
            return not self._whole <= {(name, severity) for name, row in self._errors().items() for severity in row}

    def compute(self) -> dict[str, Tensor]:
        errors = self._errors()
        scores = {name: self._scores(name, row) for name, row in errors.items()}
        averaged = [name for name in errors if name in self.categories]
        figures = _means([scores[name] for name in averaged], prefix="")
        for category in dict.fromkeys(self.categories.values()):
            members = [scores[name] for name in averaged if self.categories[name] == category]
            figures |= _means(members, prefix=f"category/{category}/")
        for severity in self.severities:
            if at_severity := [errors[name][severity] for name in averaged if severity in errors[name]]:
                figures[f"severity/{severity}/mean_error"] = fmean(at_severity)
        for name, row in errors.items():
            figures |= {f"{name}/{kind}": score for kind, score in scores[name].items()}
            figures |= {f"{name}/{severity}/error": error for severity, error in row.items()}
        return {key: figure_on(self.device, value) for key, value in figures.items()}

    def _errors(self) -> dict[str, dict[int, float]]:
        rows = {
            name: {severity: wrong / n for severity, (wrong, n) in zip(self.severities, cells, strict=True) if n}
            for name, cells in zip(self.corruptions, self.counts.tolist(), strict=True)
        }
        return {name: row for name, row in rows.items() if row}

    def _scores(self, name: str, row: Mapping[int, float]) -> dict[str, float]:
        scores = {"error": (error := fmean(row.values()))}
        if self.baseline is None or (theirs := self.baseline.error(name, list(row))) is None:
            return scores
        if theirs > _SMALLEST_DENOMINATOR:
            scores["ce"] = error / theirs
        (wrong, n), their_clean = self.clean_counts.tolist(), self.baseline.clean_error
        if n and their_clean is not None and theirs - their_clean > _SMALLEST_DENOMINATOR:
            scores["relative_ce"] = (error - wrong / n) / (theirs - their_clean)
        return scores


def _means(scores: list[dict[str, float]], *, prefix: str) -> dict[str, float]:
    complete = [kind for kind in _MEANS if scores and all(kind in score for score in scores)]
    return {prefix + _MEANS[kind]: fmean(score[kind] for score in scores) for kind in complete}
