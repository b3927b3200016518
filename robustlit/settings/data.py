"""Where images come from."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from robustlit.errors import nearest
from robustlit.plugins import Extensible, is_reference
from robustlit.schema import Schema
from robustlit.settings.catalogue import CATALOGUE, DEFAULT_ROOT, KNOWN_SETS
from robustlit.settings.model import Normalisation, Shape, Side

MAX_PACKED = 4096
White = Annotated[int, Field(ge=1, lt=2**32)]
Order = Literal["text", "number", "caseless"]
Packed = Annotated[
    str, Field(pattern=r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$", max_length=MAX_PACKED)
]
"""Bytes in base 64."""


class SourceSettings(Extensible):
    name: str | None = None
    """A known set, which `robustlit list` shows, or your own as `file.py:Name`, with its settings beside this key."""
    root: str = DEFAULT_ROOT
    """Where known sets are kept."""
    download: bool = False
    """Fetch a known set that is not under `root` yet."""
    path: str | None = None
    """Your own set: an `.npz`, folders of classes (also in a `.zip`), or a CSV of labels."""
    limit: int | None = Field(None, ge=1)
    """Evaluate a seeded sample of this size."""
    match: Literal["name", "position"] = "name"
    """`position` declares that the set's first class is the model's first output, and so on, whatever their names."""
    order: Order | None = None
    """How class names sort into the model's outputs, if it states none. `text` is as `ImageFolder` sorts: 10 before 2,
    and Z before a. `number` puts 2 before 10. `caseless` does too, and puts a before Z."""
    white: White | None = None
    """The stored value of full brightness, where the pixels leave it open: 4095 for 12 bits, 255 for floats up to 255,
    1 for integers that are 0 or 1."""
    normalised: bool | None = None
    """Whether the images that your own code gives are normalised, where their values leave it open."""
    normalisation: Normalisation | None = None
    """The `mean` and `std` that they may be normalised with. By default, `model.mean` and `model.std`."""
    mask: Literal["auto", "none", "imagenet_a", "imagenet_r"] = "auto"
    """Which 200 of ImageNet's logits compete. `auto` recognises copies of ImageNet-A and -R."""

    @property
    def title(self) -> str | None:
        """What reports and claims call the set. Other settings make another set of a user's code."""
        settings = ", ".join(f"{key}={value}" for key, value in sorted(self.own_settings.items()))
        return f"{self.name}({settings})" if settings else self.name or self.path

    def expecting(self, stated: Normalisation | None) -> Self:
        """With the model's normalisation, if this is a user's code that has none of its own."""
        return self.model_copy(update={"normalisation": stated}) if self.code and not self.normalisation else self

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        if name in CATALOGUE and name not in KNOWN_SETS:
            raise ValueError(f"{name} holds many test sets: give it as {CATALOGUE[name].role}.source")
        if name is not None and name not in KNOWN_SETS and not is_reference(name):
            raise ValueError(f"unknown data set {name!r}; {nearest(name, KNOWN_SETS)}")
        return name

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.name is not None and self.path is not None:
            raise ValueError(f"give a name or a path, not both ({self.name!r} and {self.path!r})")
        if self.normalised and not self.code:
            raise ValueError("only a set that your own code gives, as name=file.py:Name, can be normalised")
        return self


class Depth(Schema):
    """The scale of a set that is neither 8-bit nor in [0, 1]."""

    white: White
    bits: tuple[int, ...] = Field(max_length=3)
    """How many the brightest value of each split takes."""


class Recorded(Schema):
    """A set that training met. Only the whole of it makes sense of either field."""

    digest: str
    seen: Packed
    """Which of its images training used."""


class Sketch(Schema):
    """Hashes of triples of images, by which a part or an altered copy of a set is recognised."""

    buckets: int = Field(ge=1, lt=2**32)
    triples: Packed


class HeldOut(Schema):
    """What training used and what it held out, so that evaluation leaves the former out or refuses.

    Nothing that is saved of it can be checked against a single image.
    """

    name: str | None = None
    """A known set, or the title of a user's, which is never imported."""
    root: str | None = None
    path: str | None = None
    """Where the training set was."""
    count: int | None = None
    """How many images it had."""
    shape: Shape | None = None
    """What they were brought to."""
    depth: Depth | None = None
    known: tuple[Recorded, ...] = Field((), max_length=4)
    sketches: tuple[Sketch, ...] = Field((), max_length=4)
    share: float | None = Field(None, gt=0, lt=1)
    """The share that was held out of a set with no test split."""
    seed: int = 0
    """The seed that chose it."""
    block: int | None = Field(None, ge=1)
    """The block length that was used."""
    fingerprint: str | None = None
    """A hash of that set's stored images and labels, in order."""
    witnesses: tuple[str, ...] = Field((), exclude=True)
    """Hashes of single training images, which version 0.1.0 wrote. They are read, and never written again."""


class DataSettings(SourceSettings):
    size: Side | tuple[Side, Side] | None = None
    """Bring images to this side, or `[height, width]`, unless the model states its own size."""
    batch_size: int = Field(128, ge=1)
    """Training images in a step, on each device."""
    validation: float = Field(0.1, ge=0, lt=1)
    """The share of the training images that is held out to choose the checkpoint, if the set has no such split."""
    holdout: float = Field(0.2, gt=0, lt=1)
    """The share that training holds out as the test part of a set that has none."""
    block: int | None = Field(None, ge=1)
    """Each run of this many images of a class shows the same object, and stays on one side of every split."""
    split_seed: int | None = None
    """Seeds the splits alone. Training fills it in from `seed`."""
    held_out: HeldOut | None = None
    """Training fills this in, so that its images are kept out of every test. `null` evaluates on all the images."""
    workers: int = Field(0, ge=0)
    """Loader processes for training."""
    augment: tuple[dict[str, Any], ...] = ()
    """An albumentations pipeline for training, such as `[{name: HorizontalFlip, p: 0.5}]`."""


class ShiftSettings(SourceSettings):
    """With neither `name` nor `path`, the shift starts from the clean test set."""

    augment: tuple[dict[str, Any], ...] = ()
    """An albumentations pipeline that is applied to each image."""
    frequencies: dict[str, Annotated[float, Field(ge=0)]] | None = None
    """Relative class frequencies, by class name. Other classes count 1, or 0 if the given ones sum to 1."""

    @model_validator(mode="after")
    def _shifts_something(self) -> Self:
        if not (self.name or self.path or self.augment or self.frequencies):
            raise ValueError("a shift needs a name, a path, augment or frequencies")
        return self
