"""Train robust image classifiers, and bracket any classifier's robustness between proof and attack."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robustlit.commands.api import evaluate
    from robustlit.evaluation.report import Report
    from robustlit.models import load_model
    from robustlit.scenario import Scenario
    from robustlit.threat import Threat

__all__ = ["Report", "Scenario", "Threat", "evaluate", "load_model"]

# Imported on first use, so that the command line answers before torch has loaded.
_HOMES = {
    "Report": "evaluation.report",
    "Scenario": "scenario",
    "Threat": "threat",
    "evaluate": "commands.api",
    "load_model": "models",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'robustlit' has no attribute {name!r}")
    return getattr(import_module(f"robustlit.{_HOMES[name]}"), name)
