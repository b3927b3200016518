"""The base of every value that users type or robustlit saves: frozen, typed, and strict about unknown keys."""

import re
import reprlib
from typing import TYPE_CHECKING, Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from robustlit.errors import InputError, nearest

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails


class Schema(BaseModel):
    """The string below a field is its entry in the config reference."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _blank_is_empty(cls, tree: Any) -> Any:
        """YAML reads a key with nothing after it as null, where a user means no text or no entries."""
        if not isinstance(tree, dict):
            return tree
        fields = cls.model_fields
        blank = [key for key, value in tree.items() if value is None and key in fields]
        return tree | {key: fields[key].default for key in blank if fields[key].default in ("", (), {})}

    @classmethod
    def parse(cls, tree: Any, *, source: str = "") -> Self:
        """Validate what a user gave. A failure is one line that names the key, and the nearest valid choice."""
        try:
            return cls.model_validate(tree)
        except ValidationError as error:
            # A misspelt key also leaves its namesake missing; the misspelling is the cause.
            problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
            raise InputError(f"{source}{': ' if source else ''}{_explain(cls, problem)}") from error


def schemas_in(annotation: Any) -> list[type[Schema]]:
    """The schemas that a field's type mentions, through unions and containers."""
    if isinstance(annotation, type) and issubclass(annotation, Schema):
        return [annotation]
    return [schema for argument in get_args(annotation) for schema in schemas_in(argument)]


def _explain(root: type[Schema], problem: "ErrorDetails") -> str:
    path, holders = [], [root]
    for part in problem["loc"][: -1 if problem["type"] == "extra_forbidden" else None]:
        # Pydantic also lists the member of a union that it tried, which is no key.
        members = [holder for holder in holders if len(holders) > 1 and tag_of(holder) == part]
        fields = [holder.model_fields[part] for holder in holders if part in holder.model_fields]
        if members:
            holders = members
        elif holders or isinstance(part, int):
            path.append(str(part))
            holders = schemas_in(fields[0].annotation) if fields else holders
    key, value, context = ".".join(path), problem["input"], problem.get("ctx", {})
    match problem["type"]:
        case "extra_forbidden":
            prefix = f"{key}." if key else ""
            word, known = str(problem["loc"][-1]), [name for holder in holders for name in holder.model_fields]
            return f"unknown key {prefix + word!r}; {nearest(word, known, prefix=prefix)}"
        case "missing":
            return f"{key} is required"
        case "union_tag_not_found":
            return f"{key}.name is required"
        case "union_tag_invalid":
            return f"{key}.name cannot be {context['tag']!r}; {nearest(context['tag'], map(tag_of, holders))}"
        case "literal_error":
            choices = re.findall(r"'([^']*)'", context["expected"]) or [context["expected"]]
            return f"{key} cannot be {value!r}; {nearest(str(value), choices)}"
        case "value_error":
            return f"{key}{': ' if key else ''}{context['error']}"
        case "model_type" | "model_attributes_type":
            known = [name for holder in holders for name in holder.model_fields]
            return f"{key or 'it'} is a group of keys ({', '.join(dict.fromkeys(known))}), not {reprlib.repr(value)}"
    return f"{key} cannot be {reprlib.repr(value)}: {problem['msg'][0].lower()}{problem['msg'][1:]}"


def tag_of(schema: type[Schema]) -> str:
    return str(schema.model_fields["name"].default) if "name" in schema.model_fields else ""


def _divide(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if not (isinstance(value, str) and "/" in value):
        return value
    top, _, bottom = value.partition("/")
    try:
        return float(top) / float(bottom)
    except (ValueError, ArithmeticError):
        raise ValueError("expected a number, or a fraction such as 8/255") from None


Radius = Annotated[float, BeforeValidator(_divide), Field(ge=0)]
"""A length in [0, 1] pixel units; ``"8/255"`` is accepted."""

Share = Annotated[float, Field(ge=0, le=1)]
