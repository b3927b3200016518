"""From a method in a config to its module and settings."""

from typing import Any

from torch import nn

from robustlit.errors import InputError
from robustlit.modules.base import MODULES, RobustModule
from robustlit.plugins import Registry
from robustlit.settings.methods import Method, OwnMethod

_REGISTRY: Registry[RobustModule] = Registry("method.name", RobustModule, MODULES)


def build_module(network: nn.Module, method: Method, **options: Any) -> RobustModule:
    """The module that trains ``network`` by ``method``; the options are those of ``RobustModule``."""
    return _module_class(method.name)(network, method=checked_method(method), **options)


def checked_method(method: Method) -> Method:
    """A user's own method as the settings that its module declares, which runs their file. Any other as it is."""
    if not isinstance(method, OwnMethod):
        return method
    settings = _module_class(method.name).settings.parse(method.arguments, source=f"method {method.name}")
    return settings.model_copy(update={"name": method.name})


def _module_class(name: str) -> type[RobustModule]:
    found = _REGISTRY.find(name)
    if not (isinstance(found, type) and issubclass(found, RobustModule)):
        raise InputError(f"method.name {name} is not a subclass of robustlit.modules.RobustModule")
    if found.loss is RobustModule.loss and found.batch_loss is RobustModule.batch_loss:
        raise InputError(f"method.name {name} defines no loss(self, images, labels)")
    return found
