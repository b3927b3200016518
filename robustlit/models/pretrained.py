"""Pretrained classifiers from timm and torchvision, with the preprocessing that their weights were validated with."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from torch import nn

from robustlit.errors import InputError, nearest
from robustlit.models.building import behind, normalisation
from robustlit.models.card import Card
from robustlit.models.checks import weights_digest
from robustlit.models.loaded import LoadedModel
from robustlit.plugins.importing import blamed_on
from robustlit.settings.catalogue import wnids
from robustlit.settings.model import Frame, ModelSettings


def load_timm(name: str, settings: ModelSettings) -> LoadedModel:
    """``resnet18``, ``resnet18.a1_in1k``, ``hf-hub:owner/name`` or ``local-dir:path``."""
    if find_spec("timm") is None:
        raise InputError(f"timm:{name} needs timm: pip install 'robustlit[timm]'")
    import timm.data

    if ":" not in name:
        name = name.removeprefix("timm/")
        offered = timm.list_pretrained()
        if name not in offered and name not in (untagged := {tagged.partition(".")[0] for tagged in offered}):
            choices = offered if "." in name else sorted(untagged)
            raise InputError(f"timm has no pretrained model {name!r}; {nearest(name, choices)}")
    with _fetching(f"timm:{name}"):
        body: Any = timm.create_model(name, pretrained=True)
    described = body.pretrained_cfg
    if ":" not in name and described.get("tag"):
        name = f"{described['architecture']}.{described['tag']}"
    if not body.num_classes:
        raise InputError(f"timm:{name} returns features: it has no classifier")

    classes = described.get("label_names")
    if not classes and (subset := timm.data.infer_imagenet_subset(body)):
        classes = timm.data.ImageNetInfo(subset).label_names()
    inputs = timm.data.resolve_model_data_config(body)
    side = min(inputs["input_size"][1:])
    loaded = _assemble(
        f"timm:{name}",
        body,
        settings,
        ModelSettings.parse(
            {
                **{key: inputs[key] for key in ("mean", "std", "interpolation")},
                "shape": inputs["input_size"],
                "resize": max(side, math.floor(side / inputs["crop_pct"])),
                "classes": settings.classes or classes,
            },
            source=f"timm:{name}",
        ),
    )
    return replace(loaded, frame=_frame(inputs, settings))


def _frame(inputs: dict[str, Any], given: ModelSettings) -> Frame | None:
    """None where timm does what torchvision does."""
    _, rows, columns = given.shape or inputs["input_size"]
    mode, share = inputs["crop_mode"], inputs["crop_pct"]
    if mode not in ("squash", "border"):
        if given.resize or (share <= 1 and rows == columns):
            return None
        mode = "center"
    height, width = (
        side * given.resize // min(rows, columns) if given.resize else math.floor(side / share)
        for side in (rows, columns)
    )
    fill = tuple(round(255 * level) for level in given.mean or inputs["mean"]) if mode == "border" else (0,)
    return Frame(mode, (height, width), fill)


def load_torchvision(reference: str, settings: ModelSettings) -> LoadedModel:
    """``resnet50``, for torchvision's default weights, or ``resnet50/IMAGENET1K_V1``."""
    from torchvision import models

    name, _, tag = reference.partition("/")
    if name not in (offered := models.list_models(module=models)):
        raise InputError(f"torchvision has no classifier {name!r}; {nearest(name, offered)}")
    versions = models.get_model_weights(name).__members__
    if (weights := versions.get(tag.upper() or "DEFAULT")) is None:
        raise InputError(f"torchvision's {name} has no weights {tag!r}; choose from {', '.join(versions)}")
    source = f"torchvision:{name}/{weights.name}"
    with _fetching(source):
        # Only given the weights does the builder add what they need, such as Inception's input transform.
        body = models.get_model(name, weights=weights)
    inputs = weights.transforms()
    loaded = _assemble(
        source,
        body,
        settings,
        ModelSettings(
            mean=inputs.mean,
            std=inputs.std,
            shape=(3, inputs.crop_size[0], inputs.crop_size[0]),
            resize=inputs.resize_size[0],
            interpolation=inputs.interpolation.value,
            classes=settings.classes or wnids(),  # torchvision has only English names, and folders go by these
        ),
    )
    if not tag and (others := [f"torchvision:{name}/{other}" for other in versions if versions[other] is not weights]):
        note = f"Took torchvision's default weights, {weights.name}; there is also {', '.join(others)}."
        return replace(loaded, notes=(*loaded.notes, note))
    return loaded


LIBRARIES: dict[str, Callable[[str, ModelSettings], LoadedModel]] = {"timm": load_timm, "torchvision": load_torchvision}


def _assemble(source: str, body: nn.Module, given: ModelSettings, published: ModelSettings) -> LoadedModel:
    assert published.shape is not None and published.resize is not None
    shape = given.shape or published.shape
    normalize = normalisation(given.mean or published.mean, given.std or published.std, channels=shape[0])
    network = behind(normalize, body)
    return LoadedModel(
        network,
        Card(classes=published.classes, shape=shape),
        weights_digest(network),
        resize=_rescaled(published.resize, published.shape, shape),
        interpolation=published.interpolation,
        source=source,
    )


def _rescaled(resize: int, published: Sequence[int], shape: Sequence[int]) -> int:
    """The resize at which a crop of another size keeps the same share of the image."""
    return resize * min(shape[1:]) // min(published[1:])


@contextmanager
def _fetching(source: str) -> Iterator[None]:
    """torch.hub unpickles without restriction unless this variable is set, and announces downloads on stdout."""
    variable = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
    before = os.environ.get(variable)
    os.environ[variable] = "1"
    try:
        with blamed_on(f"cannot download or load {source}"), redirect_stdout(sys.stderr):
            yield
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before
