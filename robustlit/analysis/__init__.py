"""The record of what is proved, broken and open, and the pipelines of stages over it."""

from robustlit.analysis.guard import Guarded
from robustlit.analysis.pipeline import Pipeline, Stage
from robustlit.analysis.record import Example, Goal, Record

__all__ = ["Example", "Goal", "Guarded", "Pipeline", "Record", "Stage"]
