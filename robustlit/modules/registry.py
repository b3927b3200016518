"""From a method's settings to its module."""

from typing import Any

from torch import nn

from robustlit.modules.base import RobustModule
from robustlit.modules.standard import StandardModule
from robustlit.settings.methods import Method

MODULES: dict[type[Method], type[RobustModule]] = {module.settings: module for module in (StandardModule,)}


def build_module(network: nn.Module, method: Method, **options: Any) -> RobustModule:
    """The module that trains ``network`` by ``method``; the options are those of ``RobustModule``."""
    return MODULES[type(method)](network, method=method, **options)
