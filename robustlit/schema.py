"""The base of every value that users type or robustlit saves: frozen, typed, and strict about unknown keys."""

from fractions import Fraction
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Schema(BaseModel):
    """The string below a field is its entry in the config reference."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )


def _divide(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if not (isinstance(value, str) and "/" in value):
        return value
    top, _, bottom = value.partition("/")
    try:
        return float(Fraction(float(top)) / Fraction(float(bottom)))
    except (ValueError, ArithmeticError):
        raise ValueError("expected a number, or a fraction such as 8/255") from None


Radius = Annotated[float, BeforeValidator(_divide), Field(ge=0)]
"""A length in [0, 1] pixel units; ``"8/255"`` is accepted."""

Share = Annotated[float, Field(ge=0, le=1)]
