"""Provers: deterministic bounds on a network's margins, and randomized smoothing."""

from robustlit.certify.capture import UnsupportedNetwork
from robustlit.certify.certificate import ABSTAIN, Certificate
from robustlit.certify.engine import BoundEngine, Bounds, Interval
from robustlit.certify.selection import make_engine
from robustlit.certify.smoothing import SmoothedClassifier, write_cohen_log
from robustlit.certify.stages import CASCADE
from robustlit.certify.verifier import Verifier
from robustlit.modes import as_deployed

__all__ = [
    "ABSTAIN",
    "CASCADE",
    "BoundEngine",
    "Bounds",
    "Certificate",
    "Interval",
    "SmoothedClassifier",
    "UnsupportedNetwork",
    "Verifier",
    "as_deployed",
    "make_engine",
    "write_cohen_log",
]
