"""LightningModules: one base, and a method is a loss."""

from robustlit.modules.adversarial import AdversarialModule
from robustlit.modules.base import RobustModule
from robustlit.modules.certified import CertifiedModule
from robustlit.modules.crown_ibp import CrownIbpModule
from robustlit.modules.decoys import CrownIbpDecoysModule
from robustlit.modules.dual import DualModule
from robustlit.modules.group import GroupAdversarialModule, GroupCertifiedModule
from robustlit.modules.hybrid import MtlIbpModule, SabrModule
from robustlit.modules.ibp import IbpModule
from robustlit.modules.noise import ConsistencyModule, GaussianNoiseModule, SmoothAdvModule
from robustlit.modules.registry import build_module
from robustlit.modules.standard import StandardModule

__all__ = [
    "AdversarialModule",
    "CertifiedModule",
    "ConsistencyModule",
    "CrownIbpDecoysModule",
    "CrownIbpModule",
    "DualModule",
    "GaussianNoiseModule",
    "GroupAdversarialModule",
    "GroupCertifiedModule",
    "IbpModule",
    "MtlIbpModule",
    "RobustModule",
    "SabrModule",
    "SmoothAdvModule",
    "StandardModule",
    "build_module",
]
