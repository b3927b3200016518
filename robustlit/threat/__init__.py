"""What an attacker may do to an image: one file for each kind. Importing this package does not import torch."""

from robustlit.threat.ball import Ball
from robustlit.threat.base import Threat
from robustlit.threat.l2 import L2
from robustlit.threat.linf import Linf
from robustlit.threat.named import NamedThreat, inherited
from robustlit.threat.region import Region

__all__ = ["L2", "Ball", "Linf", "NamedThreat", "Region", "Threat", "inherited"]
