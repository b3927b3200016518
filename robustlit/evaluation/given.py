"""The network and the data as a Python user gives them, to ``robustlit.evaluate`` or to the callback."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from robustlit.data import Preprocessing
from robustlit.errors import InputError
from robustlit.evaluation.evaluator import Evaluator
from robustlit.evaluation.options import evaluator_for
from robustlit.models import LoadedModel, network_and_card, weights_digest
from robustlit.models.normalising import normalising, refuse_normalising_twice
from robustlit.schema import Schema
from robustlit.settings.model import ModelSettings


class _Stated(Schema):
    """So that a refusal names the key as the config has it."""

    model: ModelSettings


def prepared(
    network: nn.Module | LoadedModel,
    data: Any,
    *,
    model: Mapping[str, Any] | ModelSettings | None = None,
    **options: Any,
) -> tuple[LoadedModel, Evaluator]:
    """The network as one that takes [0, 1] images, with the given weights and not a copy, and its evaluator."""
    stated = _Stated.parse({"model": model or {}}).model
    loaded = _described(_as_loaded(network), stated)
    if stated.classes and tuple(options.get("classes") or stated.classes) != stated.classes:
        raise InputError("classes and model.classes differ; give one of them")
    options |= {"card": loaded.card, "preprocessing": preprocessing_of(loaded), "normalisation": stated.normalisation}
    evaluator = evaluator_for(loaded.network, data, **options)
    shape = evaluator.suite.clean.images.shape
    if getattr(network, "added_normalisation", False):
        refuse_normalising_twice(loaded.network, shape)
    whole = normalising(loaded.network, stated.normalisation, shape)
    if whole is not loaded.network:
        loaded = replace(loaded, network=whole, sha256=weights_digest(whole))
    return loaded, evaluator


def preprocessing_of(loaded: LoadedModel) -> Preprocessing:
    return Preprocessing(loaded.card.shape, loaded.resize, loaded.interpolation or "bilinear", loaded.frame)


def _described(loaded: LoadedModel, stated: ModelSettings) -> LoadedModel:
    if keys := [key for key in ("name", "factory", "key", "trust") if getattr(stated, key)]:
        raise InputError(f"model.{keys[0]} is for reading a file, and this network is built; give it to load_model")
    card = loaded.card
    if card.shape and stated.shape not in (None, card.shape):
        raise InputError(f"the model takes images of shape {card.shape}; leave out model.shape")
    if loaded.frame and stated.resize:
        raise InputError("this model has a crop of its own, so give model.resize to load_model")
    return replace(
        loaded,
        card=card.model_copy(update={"shape": stated.shape or card.shape, "classes": stated.classes or card.classes}),
        resize=stated.resize or loaded.resize,
        interpolation=stated.interpolation or loaded.interpolation,
    )


def _as_loaded(network: nn.Module | LoadedModel) -> LoadedModel:
    if isinstance(network, LoadedModel):
        return network
    if not isinstance(network, nn.Module):
        raise InputError(
            f"expected a torch.nn.Module, not a {type(network).__name__}; robustlit.load_model reads files"
        )
    plain, card = network_and_card(network)
    return LoadedModel(plain, card, weights_digest(plain), source=type(network).__name__)
