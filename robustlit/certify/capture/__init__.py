"""The one capture of a network, from which every engine takes what it bounds."""

from robustlit.certify.capture.audit import Capture
from robustlit.certify.capture.refusals import UnsupportedNetwork

__all__ = ["Capture", "UnsupportedNetwork"]
