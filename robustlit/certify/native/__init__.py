"""The native bound engine: it bounds the captured graph of a network of ReLUs and pools."""

from robustlit.certify.native.engine import NativeEngine

__all__ = ["NativeEngine"]
