"""From settings to an untrained network that takes [0, 1] images."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from robustlit.errors import InputError
from robustlit.models.architectures import ARCHITECTURES
from robustlit.models.layers import Normalize
from robustlit.plugins.importing import blamed_on, code_behind, import_function
from robustlit.settings.model import DEFAULT_NETWORK, ModelSettings

PerChannel = Sequence[float] | Tensor


def build_network(
    settings: ModelSettings,
    *,
    shape: Sequence[int],
    classes: int,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> nn.Module:
    """A network from (N, *shape) images to (N, classes) logits.

    A built-in network first normalises with the training set's ``mean`` and ``std``, unless the settings give others.
    A user's network is left as it is, unless the settings give a normalisation.
    """
    body = build_body(settings, shape=shape, classes=classes)
    if settings.code:
        return as_stated(body, settings, shape)
    if settings.normalisation:
        mean, std = settings.mean, settings.std
    return behind(normalisation(mean, std, channels=shape[0]), body, flat=True)


def as_stated(body: nn.Module, settings: ModelSettings, shape: Sequence[int] | None) -> nn.Module:
    """A network from elsewhere, behind the normalisation that the settings give, if any."""
    if not settings.normalisation:
        return body
    return behind(normalisation(settings.mean, settings.std, channels=shape[0] if shape else None), body)


def build_body(settings: ModelSettings, *, shape: Sequence[int] | None, classes: int | None) -> nn.Module:
    """The network without any normalisation of ours."""
    if settings.code:
        return _from_code(settings, shape=tuple(shape) if shape else None, num_classes=classes)
    name = settings.name or DEFAULT_NETWORK
    if shape is None or classes is None:
        raise InputError(f"{name} needs the size of its input and output: set model.shape and model.classes")
    channels, height, width = shape
    return ARCHITECTURES[name]((channels, height, width), classes)


def normalisation(mean: PerChannel | None, std: PerChannel | None, *, channels: int | None) -> Normalize:
    means, stds = (
        torch.as_tensor(default if values is None else values, dtype=torch.float32).flatten().cpu()
        for values, default in ((mean, 0), (std, 1))
    )
    channels = channels or max(len(means), len(stds))
    for key, values in (("mean", means), ("std", stds)):
        if len(values) not in (1, channels):
            raise InputError(f"model.{key} has {len(values)} values, but the images have {channels} channel(s)")
    # A channel that is constant in the training set has no scale to undo.
    return Normalize(means.expand(channels), stds.where(stds > 1e-6, 1).expand(channels))


def behind(normalize: Normalize, body: nn.Module, *, flat: bool = False) -> nn.Sequential:
    """``body`` after ``normalize``. A flat result keeps a sequential body's keys; otherwise they gain ``body.``."""
    layers = body.named_children() if flat else [("body", body)]
    return nn.Sequential(OrderedDict([("normalize", normalize), *layers]))


def _from_code(settings: ModelSettings, **offers: object) -> nn.Module:
    title = f"model.{'factory' if settings.factory else 'name'} {settings.code}"
    if isinstance(maker := import_function(str(settings.code)), nn.Module):
        raise InputError(f"{title} is a network; name a function that returns one")
    with blamed_on(f"{title} failed"):
        arguments = settings.arguments("model", offers)
        with code_behind(str(settings.code)).watched():
            network = maker(**arguments)
    if not isinstance(network, nn.Module):
        raise InputError(f"{title} returned {type(network).__name__}, not a torch.nn.Module")
    return network.module if isinstance(network, nn.DataParallel) else network
