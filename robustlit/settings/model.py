"""Which network to build."""

from robustlit.schema import Schema


class ModelSettings(Schema):
    name: str | None = None
    """A built-in network; `robustlit list` shows them."""
    factory: str | None = None
    """`file.py:function` or `module:function`, which returns your own network."""
