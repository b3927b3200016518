"""A user's metric, as the config names it."""

from typing import Any

from pydantic import ModelWrapValidatorHandler, PrivateAttr, model_validator

from robustlit.measures import Format
from robustlit.plugins import Named


class MetricSettings(Named):
    key: str | None = None
    """Its figures are `SET/KEY`. Defaults to the metric's own `key`, or else to its class's name in snake case."""
    title: str | None = None
    """Its heading in tables. Defaults to the metric's own `title`, or else to the key."""
    higher_is_better: bool | None = None
    """Defaults to the metric's own. One with no direction is shown, and is neither claimed nor ranked."""
    format: Format | None = None
    """`percent`, or decimals such as `.3f`. Defaults to the metric's own `format`, or else to `.3f`."""
    _instance: Any = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _from_instance(cls, given: Any, validate: ModelWrapValidatorHandler["MetricSettings"]) -> "MetricSettings":
        """In Python the metric itself may stand for its name. A saved config then has only its class's name."""
        group = given if isinstance(given, dict) else {"name": given}
        if not hasattr(metric := group.get("name"), "compute") or isinstance(metric, type):
            return validate(given)
        settings = validate(group | {"name": type(metric).__name__})
        if settings.arguments:
            raise ValueError(f"{settings.name} is already made, so it cannot take {', '.join(settings.arguments)}")
        settings._instance = metric
        return settings

    @property
    def instance(self) -> Any:
        return self._instance

    @property
    def definition(self) -> object:
        """All that a config says of what is measured, wherever the code is kept."""
        return self.name.rpartition(":")[2], self.arguments, self.key, self.higher_is_better
