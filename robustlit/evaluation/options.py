"""An evaluator from the arguments that Python users give."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from robustlit.data import ImageSet, Preprocessing, as_image_set, match_to_model
from robustlit.data.classes import match_to_clean, match_to_outputs
from robustlit.data.normalised import Denormaliser
from robustlit.data.record import record_in
from robustlit.errors import InputError
from robustlit.evaluation.evaluator import Evaluator
from robustlit.models import Card, check_network
from robustlit.models.normalising import leading_normalisation
from robustlit.plugins import is_reference
from robustlit.settings.data import DataSettings, HeldOut, Order, ShiftSettings, SourceSettings
from robustlit.settings.evaluation import EvaluationSettings
from robustlit.settings.model import Normalisation

Settings = TypeVar("Settings", bound=EvaluationSettings)

_MAIN_KEYS = {"certify": "method", "attack": "suite", "corruptions": "source", "perturbations": "source"}
# A checkpoint is untrusted: it may say which images to read, but not what to download, import or upload.
_INHERITED_DATA = ("name", "path", "root", "size", "block", "split_seed", "held_out")
_ABOUT_ITS_OWN_SET = ("match", "mask", "white", "normalised", "normalisation")


def evaluator_for(
    network: nn.Module,
    data: Any,
    *,
    card: Card,
    preprocessing: Preprocessing,
    classes: Sequence[str] | None = None,
    order: Order | None = None,
    white: int | None = None,
    normalisation: Normalisation | None = None,
    normalised: bool | None = None,
    held_out: HeldOut | Literal["card"] | None = "card",
    limit: int | None = None,
    shifts: Mapping[str, Any] | None = None,
    attacks: Sequence[Callable[..., Tensor]] = (),
    for_curves: int | None = None,
    **options: Any,
) -> Evaluator:
    """``options`` are the config's keys, as dicts or settings; ``attack="strong"`` is short for its main key.

    What they leave out comes from ``card``. ``for_curves`` is the sample size of a cheap, repeated evaluation.
    ``normalisation`` is what the images may have had; by default, that of the network's first layer.
    """
    options |= {
        group: {key: options[group]}
        for group, key in _MAIN_KEYS.items()
        if isinstance(options.get(group), str | PathLike)
    }
    if card.model and not card.config:  # stated on a module, and so for the user's own loaders
        normalisation = normalisation or card.model.normalisation
    known, found = normalisation or leading_normalisation(network), normalisation is None
    if not isinstance(normalised, bool | None) or (normalised and not known):
        raise InputError("normalised is True or False, and True needs model={'mean': ..., 'std': ...}")
    described = {
        name: ShiftSettings.parse(shift, source=f"shifts.{name}").expecting(normalisation)
        for name, shift in (shifts or {}).items()
        if isinstance(shift, Mapping | ShiftSettings)
    }
    inherited = {"threat": card.threat, "scenario": card.scenarios if options.get("threat", card.threat) else ()}
    settings = with_noise_of(card, EvaluationSettings.parse(inherited | options | {"shifts": described}))
    if isinstance(options.get("threat"), Mapping):  # and so not one that was read from a checkpoint or a report
        settings = settings.with_threat_imported()
    refuse_training_baseline(settings)
    record = record_in(card.config, card.shape) if held_out == "card" else held_out
    restore = Denormaliser(known.mean, known.std, normalised=normalised, presume_plain=found) if known else None
    images = as_image_set(data, held_out=record, white=white, order=order, restore=restore)
    clean = fit_to_network(images, network, classes=classes or card.classes, preprocessing=preprocessing)
    given, plain = {}, found and not (restore and restore.normalised)
    for name, shift in (shifts or {}).items():
        if name not in described:
            restore = Denormaliser(known.mean, known.std, presume_plain=plain, in_doubt=normalised) if known else None
            given[name] = match_to_clean(as_image_set(shift, held_out=record, like=clean, restore=restore), clean)
    return Evaluator(
        clean,
        settings.for_curves(for_curves) if for_curves else settings,
        source=SourceSettings.parse({"limit": limit}),
        preprocessing=preprocessing,
        shifts=given,
        attacks=attacks,
        cap=for_curves,
    )


def inherited_data(card: Card, asked: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint adds to the user's keys, ``asked``. A set that code gives must be named again, in any file."""
    if not isinstance(saved := card.config.get("data"), dict):
        return {}
    keys, own_set = [*_INHERITED_DATA], not (asked.get("name") or asked.get("path"))
    if is_reference(code := str(saved.get("name"))):
        if own_set:
            raise InputError(
                f"the model's data set is a custom one (it names {code!r}), and a checkpoint cannot import code; "
                "name it again as data.name=file.py:Name, or give another set"
            )
        if own_set := str(asked.get("name")).endswith(f":{code.rpartition(':')[2]}"):
            keys += [key for key in saved if key not in DataSettings.model_fields]
        saved = saved | {"name": asked.get("name") if own_set else None}
    return {key: saved[key] for key in (*keys, *(_ABOUT_ITS_OWN_SET if own_set else ())) if key in saved}


def with_record_of(card: Card, data: DataSettings, asked: Mapping[str, Any]) -> DataSettings:
    """The model's own record of its training images counts, unless the user's keys, ``asked``, set it to null."""
    record = record_in(card.config, card.shape)
    # Version 0.1.0 saved a null for every set with a test split, which nobody asked for.
    saved_null = record and not (record.fingerprint or record.known) and asked.get("split_seed") is not None
    if asked.get("held_out", True) is None and not saved_null:
        return data
    if record is None and data.held_out and not (data.held_out.name or data.held_out.path):
        record = data.held_out.model_copy(update={"path": data.path})
    return data.model_copy(update={"held_out": record or data.held_out})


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
    return images if classes else match_to_outputs(images, outputs, by_position=by_position)
