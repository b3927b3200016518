"""Which network to build, and what a model from elsewhere expects of its input."""

from collections import Counter
from math import prod
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from robustlit.errors import nearest
from robustlit.plugins import Extensible, is_reference
from robustlit.schema import Schema

NETWORKS = {
    "small_cnn": "2 convolutions and 2 linear layers (Wong et al., 2018); the quickest to train and certify",
    "small_cnn_bn": "the same with batch norm, which certified training at a large radius needs",
    "large_cnn": "4 convolutions and 3 linear layers (Wong et al., 2018)",
    "cnn7": "5 convolutions and 2 linear layers with batch norm, usual in certified training (Shi et al., 2021)",
    "resnet20": "CIFAR ResNet of depth 20 (He et al., 2016)",
    "resnet32": "CIFAR ResNet of depth 32",
    "resnet56": "CIFAR ResNet of depth 56",
    "resnet110": "CIFAR ResNet of depth 110, usual in randomized smoothing (Cohen et al., 2019)",
    "mlp": "2 hidden layers of 256 units",
}
DEFAULT_NETWORK = "small_cnn"
MAX_SIDE = 4096
MAX_INPUT_VALUES = 2**23

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Side = Annotated[PositiveInt, Field(le=MAX_SIDE)]


def _within_limit(shape: tuple[int, int, int]) -> tuple[int, int, int]:
    if prod(shape) > MAX_INPUT_VALUES:
        raise ValueError(f"an input of this shape has more than the limit of {MAX_INPUT_VALUES:,} values")
    return shape


Shape = Annotated[tuple[Side, Side, Side], AfterValidator(_within_limit)]


class Frame(NamedTuple):
    """A box that clean images are resized to, by timm's rules. Where they then fall short of the crop, it is padded."""

    mode: Literal["center", "squash", "border"]
    """The image covers the box, is stretched to it, or lies inside it."""
    size: tuple[int, int]
    fill: tuple[int, ...] = (0,)
    """The padding from 0 to 255: one level, or one a channel."""


def _listed(value: Any) -> Any:
    value = value.flatten().tolist() if hasattr(value, "flatten") else value
    return (value,) if isinstance(value, int | float) else value


def _in_pixel_units(values: tuple[float, ...]) -> tuple[float, ...]:
    if max(values) > 1:
        raise ValueError(f"pixels lie in [0, 1], so {max(values):g} is out of scale; divide by 255")
    return values


Mean = Annotated[tuple[float, ...], BeforeValidator(_listed), Field(min_length=1), AfterValidator(_in_pixel_units)]
Std = Annotated[
    tuple[PositiveFloat, ...], BeforeValidator(_listed), Field(min_length=1), AfterValidator(_in_pixel_units)
]


class Normalisation(Schema):
    mean: Mean = (0,)
    std: Std = (1,)


class ModelSettings(Extensible):
    name: str | None = None
    """A built-in network, which `robustlit list` shows, or your own as `file.py:Name`, with its settings beside this
    key. Training defaults to `small_cnn`."""
    factory: str | None = None
    """Also names your own network, and takes precedence over `name`."""
    mean: Mean | None = None
    """The mean that the network expects to be subtracted from [0, 1] pixels: one number, or one a channel."""
    std: Std | None = None
    """What it expects them to be divided by after that."""
    classes: Annotated[tuple[str, ...], Field(min_length=2)] | None = None
    """The class names of a model from elsewhere, in the order of its logits."""
    shape: Shape | None = None
    """Its input: `[channels, height, width]`."""
    resize: Side | None = None
    """The shorter side that clean images are resized to, before the centre crop to `shape`."""
    interpolation: Interpolation | None = None
    """The filter of that resize."""
    key: str | None = None
    """Which weights to take from a file that holds several sets, such as `state_dict_ema`."""
    trust: bool = False
    """Load a file that can run code, such as a pickled module or a `torch.export` program. Only for files you trust."""

    @property
    def code(self) -> str | None:
        return self.factory or super().code

    @property
    def normalisation(self) -> Normalisation | None:
        return Normalisation(mean=self.mean or (0,), std=self.std or (1,)) if self.mean or self.std else None

    @field_validator("name")
    @classmethod
    def _is_built_in(cls, name: str | None) -> str | None:
        if name is not None and name not in NETWORKS and not is_reference(name):
            raise ValueError(f"no built-in network is called {name!r}; {nearest(name, NETWORKS)}")
        return name

    @field_validator("classes")
    @classmethod
    def _are_distinct(cls, classes: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if repeated := [name for name, count in Counter(classes or ()).items() if count > 1]:
            raise ValueError(f"the class {repeated[0]!r} is listed twice")
        return classes

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if self.resize and self.shape and self.resize < min(self.shape[1:]):
            raise ValueError(f"resize={self.resize} is smaller than the crop of {self.shape[1]}x{self.shape[2]}")
        return self
