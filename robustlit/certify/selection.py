"""Which engine bounds a network."""

from collections.abc import Sequence
from typing import get_args

from torch import nn

from robustlit.certify.engine import BoundEngine, UnsupportedNetwork
from robustlit.certify.lirpa import LirpaEngine, has_dropout
from robustlit.certify.lirpa_bridge import INSTALL, installed
from robustlit.certify.native import NativeEngine
from robustlit.errors import InputError, nearest
from robustlit.settings.certify import EngineName


def make_engine(
    network: nn.Module,
    shape: Sequence[int],
    *,
    engine: EngineName = "auto",
    training: bool = False,
    compile: bool = False,
    prefer_native: bool = False,
) -> BoundEngine:
    """An engine for (N, *shape) images. Making it leaves the network as it was.

    `auto` prefers auto_LiRPA for training and the native engine for certifying, and takes the other where the first
    cannot bound the network. Raises ``UnsupportedNetwork``, naming the layer, where neither can.
    ``compile`` fuses the native engine's training kernels, and like ``prefer_native`` makes `auto` try it first.
    """
    if engine not in get_args(EngineName):
        raise InputError(f"unknown bound engine {engine!r}; {nearest(engine, get_args(EngineName))}")
    names: list[str] = [engine]
    if engine == "auto":
        names = ["native", "auto_lirpa"] if installed() else ["native"]
        if training and not (compile or prefer_native or has_dropout(network)):
            names.reverse()
    reasons = []
    for name in names:
        try:
            if name == "native":
                return NativeEngine(network, shape, training=training, compile=compile)
            return LirpaEngine(network, shape, training=training)
        except UnsupportedNetwork as refusal:
            reasons.append(str(refusal))
    if engine == "auto" and not installed():
        reasons.append(f"auto_LiRPA covers more layers: {INSTALL}")
    raise UnsupportedNetwork("; ".join(reasons))
