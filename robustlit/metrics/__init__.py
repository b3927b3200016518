"""torchmetrics with reducible states that never run a model, and the confidence intervals that go with them."""

from robustlit.measures import Estimate
from robustlit.metrics.calibration import Aurra, RmsCalibrationError
from robustlit.metrics.confusion import CertifiedConfusion, confusion_cells
from robustlit.metrics.corruption import MeanCorruptionError
from robustlit.metrics.group import GroupRobustness
from robustlit.metrics.intervals import bounded_mean, proportion
from robustlit.metrics.share import Share
from robustlit.metrics.stability import FlipProbability, FrameAccuracy, TopFiveDistance
from robustlit.metrics.tables import ALEXNET, ALEXNET_FLIPS, CATEGORIES, Baseline

__all__ = [
    "ALEXNET",
    "ALEXNET_FLIPS",
    "CATEGORIES",
    "Aurra",
    "Baseline",
    "CertifiedConfusion",
    "Estimate",
    "FlipProbability",
    "FrameAccuracy",
    "GroupRobustness",
    "MeanCorruptionError",
    "RmsCalibrationError",
    "Share",
    "TopFiveDistance",
    "bounded_mean",
    "confusion_cells",
    "proportion",
]
