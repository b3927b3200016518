"""From whatever a user calls a model to a checked network that takes [0, 1] images."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robustlit.errors import InputError, about, nearest
from robustlit.models.building import as_stated, behind, build_body, normalisation
from robustlit.models.card import Card, card_of
from robustlit.models.checks import check_network, check_weights
from robustlit.models.layers import Normalize
from robustlit.models.loaded import LoadedModel
from robustlit.models.normalising import refuse_normalising_twice
from robustlit.models.pretrained import LIBRARIES
from robustlit.models.reading import NeedsTrust, read_model_file
from robustlit.models.state_dicts import SavedValue, Weights, find_weights, flatten
from robustlit.modes import keeping_random_state
from robustlit.plugins.importing import import_function
from robustlit.settings.model import DEFAULT_NETWORK, ModelSettings


def load_model(
    source: str | Path,
    settings: ModelSettings | None = None,
    *,
    shape: Sequence[int] | None = None,
    classes: int | None = None,
) -> LoadedModel:
    """Load a checkpoint, a state dict, a trusted program, ``timm:NAME`` or ``torchvision:NAME``.

    ``settings`` must be the user's own: only they can name a factory or grant trust. ``shape`` and ``classes`` describe
    the data, and stand in where neither the source nor the settings give them.
    """
    settings = settings or ModelSettings()
    library, colon, name = str(source).partition(":")
    with keeping_random_state(torch.device("cpu")):  # building a network draws weights
        if colon and library in LIBRARIES:
            if settings.code or settings.name:
                raise InputError(f"{source} brings its own network; leave out model.name and model.factory")
            loaded = LIBRARIES[library](name, settings)
        else:
            loaded = _load_file(Path(source).expanduser(), settings, shape, classes)
    card = loaded.card
    with about(source):
        if shape := card.shape or shape:
            check_network(loaded.network, shape, len(card.classes) if card.classes else None)
            if settings.normalisation and not card.method:  # one of ours is what it was trained as
                refuse_normalising_twice(loaded.network, shape)
        else:
            check_weights(loaded.network)
    return replace(
        loaded,
        network=loaded.network.eval(),
        source=loaded.source or str(source),
        resize=settings.resize or loaded.resize,
        interpolation=settings.interpolation or loaded.interpolation,
    )


def read_card(source: str | Path) -> Card:
    """The card of one of our checkpoints, without building a network; an empty card for any other model."""
    library, colon, _ = str(source).partition(":")
    if colon and library in LIBRARIES:
        return Card()
    try:
        content, _ = read_model_file(Path(source).expanduser())
    except NeedsTrust:
        return Card()
    return card_of(content, source=str(source)) or Card()


def _load_file(path: Path, settings: ModelSettings, shape: Sequence[int] | None, classes: int | None) -> LoadedModel:
    if settings.code:
        import_function(settings.code)  # a mistake in it is not the file's, and is quick to find
    content, sha256 = read_model_file(path, trust=settings.trust)
    own = card_of(content, source=str(path))
    card = own or Card()
    with about(path):
        if own and own.shape and settings.shape not in (None, own.shape):
            raise InputError(f"it was trained on images of shape {own.shape}; leave out model.shape")
        card = card.model_copy(
            update={"shape": settings.shape or card.shape, "classes": settings.classes or card.classes}
        )
        shape, classes = card.shape or shape, len(card.classes) if card.classes else classes
        notes: tuple[str, ...] = ()
        if own:
            network, notes = _from_checkpoint(content, own, settings, shape, classes)
        elif isinstance(content, torch.export.ExportedProgram):
            from robustlit.models.exported import input_shape, network_of

            card = card.model_copy(update={"shape": settings.shape or input_shape(content)})
            network = as_stated(network_of(content), settings, card.shape)
        elif settings.code or settings.name:
            network, notes = _from_state_dict(flatten(content), settings, shape, classes, own=False)
        else:
            network = as_stated(_whole_module(content, settings.key), settings, shape)
    step = content.get("global_step") if isinstance(content, dict) else None
    return LoadedModel(
        network,
        card,
        sha256,
        step=step if type(step) is int else None,
        resize=card.model.resize if card.model else None,
        interpolation=card.model.interpolation if card.model else None,
        notes=notes,
    )


def _from_checkpoint(
    content: dict[str, Any], card: Card, settings: ModelSettings, shape: Sequence[int] | None, classes: int | None
) -> tuple[nn.Module, tuple[str, ...]]:
    if not (settings.code or settings.name):
        if card.model is None or card.model.code:
            made = f" (it names {card.model.code!r})" if card.model else ""
            raise InputError(
                f"its network is a custom one{made}, and a checkpoint cannot import code; "
                "add model.factory=file.py:function or model.name=file.py:Name"
            )
        settings = settings.model_copy(update={"name": card.model.name or DEFAULT_NETWORK})
    notes = []
    if card.model and settings.code:
        settings, unused = settings.with_saved(card.model.own_settings)
        notes = [f"It was trained with model.{key}, which {settings.code} does not take." for key in unused]
    entries = {
        path.removeprefix("network."): entry
        for path, entry in flatten(content.get("state_dict")).items()
        if path.startswith("network.")
    }
    normalised = card.model and (card.model.normalisation or not card.model.code)
    if normalised and "normalize.mean" not in entries:
        raise InputError("the weights do not fit the network: its normalisation is missing")
    return _from_state_dict(entries, settings, shape, classes, own=True)[0], tuple(notes)


def _from_state_dict(
    entries: dict[str, SavedValue],
    settings: ModelSettings,
    shape: Sequence[int] | None,
    classes: int | None,
    *,
    own: bool,
) -> tuple[nn.Module, tuple[str, ...]]:
    if settings.code:
        body, weights = _from_factory(entries, settings, shape, classes)
    else:
        with torch.device("meta"):  # a card can claim any size: allocate only what the file turns out to fill
            weights = find_weights(entries, build_body(settings, shape=shape, classes=classes), key=settings.key)
        body = build_body(settings, shape=shape, classes=classes)
    if own and weights.ignored:
        raise InputError(f"the weights do not fit the network: it has no place for {weights.ignored[0]!r}")
    weights.load_into(body)

    channels = shape[0] if shape else None
    notes = [f"Not part of the network, and left out: {_listed(weights.ignored)}."] if weights.ignored else []
    if own:
        normalize = _trained_normalisation(weights, settings, channels)
    elif settings.normalisation:
        normalize = normalisation(settings.mean, settings.std, channels=channels)
        if weights.normalisation:
            notes.append(f"model.mean and model.std are used in place of {_listed(list(weights.normalisation))}.")
    elif weights.normalisation:
        normalize = _saved_normalisation(weights, settings, channels)
        notes.append(f"The first layer normalises with {_listed(list(weights.normalisation))}.")
    elif settings.code:
        normalize = None
    else:
        normalize = normalisation(None, None, channels=channels)
        notes.append("The file gives no normalisation, so none is applied; model.mean and model.std add one.")
    return body if normalize is None else behind(normalize, body, flat=not settings.code), tuple(notes)


def _from_factory(
    entries: dict[str, SavedValue], settings: ModelSettings, shape: Sequence[int] | None, classes: int | None
) -> tuple[nn.Module, Weights]:
    """A test set may lack some of the model's classes, and then the factory's own default may fit."""
    body = build_body(settings, shape=shape, classes=classes).cpu().float()
    try:
        return body, find_weights(entries, body, key=settings.key)
    except InputError:
        with suppress(InputError):
            if classes is not None:
                return _from_factory(entries, settings, shape, None)
        raise


def _trained_normalisation(weights: Weights, settings: ModelSettings, channels: int | None) -> Normalize | None:
    """The layer that training put first, which the settings may repeat but not contradict."""
    saved = weights.mean_and_std()
    if weights.normalisation and (saved is None or set(weights.normalisation) != {"normalize.mean", "normalize.std"}):
        raise InputError(f"the weights do not fit the network: it has no place for {_listed([*weights.normalisation])}")
    if settings.normalisation:
        given = normalisation(settings.mean, settings.std, channels=channels)
        if saved is None or not given.agrees_with(*saved):
            raise InputError("it was trained with another normalisation; leave out model.mean and model.std")
    return None if saved is None else Normalize(*saved)


def _saved_normalisation(weights: Weights, settings: ModelSettings, channels: int | None) -> Normalize:
    """A built-in network cannot have normalised already. A factory's can, unseen, so there the user must say."""
    saved = weights.mean_and_std()
    in_pixel_units = saved is not None and all(bool(((v >= 0) & (v <= 1)).all()) for v in saved)
    values = "model.mean and model.std, for [0, 1] pixels,"
    if saved is not None and in_pixel_units and bool((saved[1] > 1e-6).all()):
        if not settings.code:
            return normalisation(*saved, channels=channels)
        mean, std = (",".join(f"{value:.7g}" for value in vector.tolist()) for vector in saved)
        values = f"'model.mean=[{mean}]' 'model.std=[{std}]'"
    raise InputError(
        f"it holds a normalisation that the network lacks ({_listed(list(weights.normalisation))}); "
        f"add {values} to apply it, or model.mean=0 if it is not needed"
    )


def _whole_module(content: Any, key: str | None) -> nn.Module:
    holder = content if isinstance(content, dict) else {"": content}
    modules = {str(name): value for name, value in holder.items() if isinstance(value, nn.Module)}
    if not modules:
        raise InputError(
            "a state dict does not say what its network is; add model.factory=file.py:function or model.name"
        )
    if key is not None and key not in modules:
        raise InputError(f"model.key: it holds no network under {key!r}; {nearest(key, modules)}")
    if key is None and len(modules) > 1:
        raise InputError(f"it holds several networks; choose with {' or '.join(f'model.key={k}' for k in modules)}")
    module = modules[key if key is not None else next(iter(modules))]
    return (module.module if isinstance(module, nn.DataParallel) else module).float()


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
