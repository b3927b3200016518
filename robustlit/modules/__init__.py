"""LightningModules: one base, and a method is a loss."""

from robustlit.modules.base import RobustModule
from robustlit.modules.registry import build_module
from robustlit.modules.standard import StandardModule

__all__ = ["RobustModule", "StandardModule", "build_module"]
