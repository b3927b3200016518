"""Lightning callbacks and plugins, which also work in your own Trainer."""

from robustlit.callbacks.checkpoints import AtomicCheckpointIO, RunCheckpoints
from robustlit.callbacks.evaluate import EvaluateCheckpoints

__all__ = ["AtomicCheckpointIO", "EvaluateCheckpoints", "RunCheckpoints"]
