"""The native bound engine: it records the network's own forward pass, and bounds what it saw."""

from robustlit.certify.native.engine import NativeEngine

__all__ = ["NativeEngine"]
