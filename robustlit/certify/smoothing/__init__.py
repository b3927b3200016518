"""Randomized smoothing (Cohen et al., ICML 2019), with tests that may stop early."""

from robustlit.certify.smoothing.classifier import SmoothedClassifier
from robustlit.certify.smoothing.cohen_log import write_cohen_log

__all__ = ["SmoothedClassifier", "write_cohen_log"]
