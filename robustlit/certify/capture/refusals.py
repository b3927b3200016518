"""Saying why a network cannot be bounded."""

from robustlit.errors import InputError


class UnsupportedNetwork(InputError):
    """An engine cannot bound this network soundly; the message names the layer."""


class OnlyForTraining(UnsupportedNetwork):
    """It uses batch statistics or reduced precision, under which nothing is proved."""


class KeepsState(UnsupportedNetwork):
    """A tensor carries something from one call to the next."""


MISMATCH = "the graph that was captured does not give the network's logits, so the network cannot be certified"
EARLIER_CALL = "it keeps state between calls: it reads a tensor that an earlier call changed"
BATCH_STATISTICS = "it normalises by the statistics of the batch, so one image's logits depend on the others"
PRECISION = "it changes precision"
_KINDS = {EARLIER_CALL: KeepsState, BATCH_STATISTICS: OnlyForTraining, PRECISION: OnlyForTraining}


def unboundable(where: str, reason: str) -> UnsupportedNetwork:
    kind = _KINDS.get(reason, UnsupportedNetwork)
    return kind(f"neither the native engine nor auto_LiRPA can bound {where}: {reason}")
