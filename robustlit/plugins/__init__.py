"""Users' own code, named as ``file.py:Name`` or ``module:Name``. A name in a checkpoint is never imported."""

from robustlit.plugins.extensible import Extensible
from robustlit.plugins.importing import import_function, is_reference
from robustlit.plugins.registry import Named, Registry, checked_arguments

__all__ = ["Extensible", "Named", "Registry", "checked_arguments", "import_function", "is_reference"]
