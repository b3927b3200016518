"""From a method's settings to its module."""

from typing import Any

from torch import nn

from robustlit.modules.adversarial import AdversarialModule
from robustlit.modules.base import RobustModule
from robustlit.modules.crown_ibp import CrownIbpModule
from robustlit.modules.decoys import CrownIbpDecoysModule
from robustlit.modules.dual import DualModule
from robustlit.modules.group import GroupAdversarialModule, GroupCertifiedModule
from robustlit.modules.hybrid import MtlIbpModule, SabrModule
from robustlit.modules.ibp import IbpModule
from robustlit.modules.noise import ConsistencyModule, GaussianNoiseModule, SmoothAdvModule
from robustlit.modules.standard import StandardModule
from robustlit.settings.methods import Method

_ALL: tuple[type[RobustModule], ...] = (
    StandardModule,
    GaussianNoiseModule,
    SmoothAdvModule,
    ConsistencyModule,
    AdversarialModule,
    GroupAdversarialModule,
    CrownIbpModule,
    CrownIbpDecoysModule,
    IbpModule,
    DualModule,
    MtlIbpModule,
    SabrModule,
    GroupCertifiedModule,
)
MODULES = {module.settings: module for module in _ALL}


def build_module(network: nn.Module, method: Method, **options: Any) -> RobustModule:
    """The module that trains ``network`` by ``method``; the options are those of ``RobustModule``."""
    return MODULES[type(method)](network, method=method, **options)
