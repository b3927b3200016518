"""Which engine bounds a network."""

from collections.abc import Sequence
from typing import get_args

from torch import nn

from robustlit.certify.capture import Capture, UnsupportedNetwork
from robustlit.certify.engine import BoundEngine
from robustlit.certify.lirpa.engine import LirpaEngine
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
    cannot bound the network. Both work from one capture. Raises ``UnsupportedNetwork``, naming the cause, where that
    fails or neither can bound it.
    ``compile`` fuses the native engine's training kernels, and like ``prefer_native`` makes `auto` try it first.
    """
    if engine not in get_args(EngineName):
        raise InputError(f"unknown bound engine {engine!r}; {nearest(engine, get_args(EngineName))}")
    names: list[str] = [engine]
    if engine == "auto":
        names = ["native", "auto_lirpa"] if installed() else ["native"]
        if training and not (compile or prefer_native or _has_dropout(network)):
            names.reverse()
    capture, reasons = Capture(network, shape, training=training), []
    for name in names:
        try:
            return NativeEngine(capture, compile=compile) if name == "native" else LirpaEngine(capture)
        except UnsupportedNetwork as refusal:
            reasons.append(str(refusal))
    if engine == "auto" and not installed():
        reasons.append(f"auto_LiRPA covers more layers: {INSTALL}")
    raise UnsupportedNetwork("; ".join(reasons))


def _has_dropout(network: nn.Module) -> bool:
    kinds = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
    return any(isinstance(module, kinds) and module.p > 0 for module in network.modules())
