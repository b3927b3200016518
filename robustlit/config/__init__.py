"""From recipes, files and dotted overrides to one checked config. Nothing here imports torch."""

from robustlit.config.load import Request, recipes
from robustlit.config.schema import Config

__all__ = ["Config", "Request", "recipes"]
