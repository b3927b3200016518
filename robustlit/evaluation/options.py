"""An evaluator from the arguments that Python users give."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, TypeVar

from torch import Tensor, nn

from robustlit.data import ImageSet, Preprocessing, as_image_set, match_to_model, numbered
from robustlit.errors import InputError
from robustlit.evaluation.evaluator import Evaluator
from robustlit.models import Card, check_network
from robustlit.settings.data import HeldOut, ShiftSettings, SourceSettings
from robustlit.settings.evaluation import EvaluationSettings

Settings = TypeVar("Settings", bound=EvaluationSettings)

_MAIN_KEYS = {"certify": "method", "attack": "suite", "corruptions": "source", "perturbations": "source"}


def evaluator_for(
    network: nn.Module,
    data: Any,
    *,
    card: Card,
    preprocessing: Preprocessing,
    classes: Sequence[str] | None = None,
    limit: int | None = None,
    shifts: Mapping[str, Any] | None = None,
    attacks: Sequence[Callable[..., Tensor]] = (),
    for_curves: int | None = None,
    **options: Any,
) -> Evaluator:
    """``options`` are the config's keys, as dicts or settings; ``attack="strong"`` is short for its main key.

    What they leave out comes from ``card``. ``for_curves`` is the sample size of a cheap, repeated evaluation.
    """
    options |= {
        group: {key: options[group]}
        for group, key in _MAIN_KEYS.items()
        if isinstance(options.get(group), str | PathLike)
    }
    described = {name: shift for name, shift in (shifts or {}).items() if isinstance(shift, Mapping | ShiftSettings)}
    read = partial(as_image_set, held_out=_held_out(card))
    given = {name: read(shift) for name, shift in (shifts or {}).items() if name not in described}
    inherited = {"threat": card.threat, "scenario": card.scenarios if options.get("threat", card.threat) else ()}
    settings = with_noise_of(card, EvaluationSettings.parse(inherited | options | {"shifts": described}))
    refuse_training_baseline(settings)
    clean = fit_to_network(read(data), network, classes=classes or card.classes, preprocessing=preprocessing)
    return Evaluator(
        clean,
        settings.for_curves(for_curves) if for_curves else settings,
        source=SourceSettings.parse({"limit": limit}),
        preprocessing=preprocessing,
        shifts=given,
        attacks=attacks,
        cap=for_curves,
    )


def _held_out(card: Card) -> HeldOut | None:
    record = data.get("held_out") if isinstance(data := card.config.get("data"), dict) else None
    return HeldOut.parse(record, source="the checkpoint's data.held_out") if record else None


def with_noise_of(card: Card, settings: Settings) -> Settings:
    """A noise-trained network is deployed smoothed, at its own sigma unless another is given."""
    certify = settings.certify.model_copy(update={"sigma": settings.certify.sigma or card.sigma})
    return settings.model_copy(update={"certify": certify})


def refuse_training_baseline(settings: EvaluationSettings) -> None:
    if settings.corruptions.baseline == "standard":
        raise InputError("corruptions.baseline=standard trains a model; here, name a checkpoint or a report")


def fit_to_network(
    images: ImageSet,
    network: nn.Module,
    *,
    classes: Sequence[str] | None,
    preprocessing: Preprocessing,
    by_position: bool = False,
) -> ImageSet:
    """A network with no class names takes the set's own, if it has as many outputs, and else numbers."""
    images = match_to_model(images, classes=classes, preprocessing=preprocessing, by_position=by_position)
    outputs = check_network(network, images.shape, len(classes) if classes else None)
    if outputs == len(images.classes):
        return images
    return match_to_model(images, classes=numbered(outputs), by_position=by_position)
