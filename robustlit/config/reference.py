"""The config reference, made from the schema: ``python -m robustlit.config.reference > docs/config.md``."""

import ast
import inspect
import json
from collections.abc import Iterator
from copy import copy
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from robustlit.config.schema import Config
from robustlit.schema import Schema, schemas_in, tag_of

_INTRODUCTION = """# Config reference

<!-- Generated from the schema by `make reference`. -->

A config is a recipe or a YAML file, then `key=value` overrides, of which the last wins. `evaluate` takes the data,
threat, noise and scenario that they leave out from the checkpoint. A bad key or value is refused before any work.

- `model: cnn7` is short for `model: {name: cnn7}`, and likewise for `data` and `method`. Naming another method drops
  the old one's options.
- Lists and mappings on the command line are YAML, such as `'certify.radii=[0.1, 0.2]'`. `null` removes a threat.
- `${threat.eps}` and `${oc.env:NAME}` are OmegaConf interpolations. Those inside a checkpoint are never resolved.
- Relative paths start from the working directory.
- Files are YAML 1.2 in UTF-8 or UTF-16, of at most 256 KiB, 16 levels and 100,000 values.
"""
# Explained on a page of its own, or filled in by training.
_OPAQUE = ("scenario", "held_out")


def reference() -> str:
    return "\n".join([_INTRODUCTION, *_sections("General", "", Config)])


def _sections(title: str, prefix: str, schema: type[Schema], introduction: str = "") -> Iterator[str]:
    rows, groups = [], {}
    for name, field in _fields(schema).items():
        inner = schemas_in(field.annotation)
        if inner and not prefix and name not in _OPAQUE:
            groups[name] = field, inner
        elif not (name == "name" and prefix == "method."):
            rows.append(f"| `{prefix}{name}` | {_default(field)} | {_meaning(field)} |")
    table = "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows]) + "\n" if rows else ""
    yield from filter(None, [f"## {title}\n", introduction and f"{_one_line(introduction)}\n", table])
    for name, (field, members) in groups.items():
        origin = get_origin(field.annotation)
        key = f"{name}.NAME." if origin is dict else f"{name}[]." if origin is tuple else f"{name}."
        for member in members:
            if len(members) > 1:
                yield from _sections(f"{name}.name={tag_of(member)}", key, member, member.__doc__ or "")
            else:
                yield from _sections(name, key, member, field.description or "")


def _fields(schema: type[Schema]) -> dict[str, FieldInfo]:
    """Each described by the string below it. Pydantic can do that at import, but every command would wait for it."""
    fields = {name: copy(field) for name, field in schema.model_fields.items()}
    for base in reversed([base for base in schema.__mro__ if issubclass(base, Schema)]):
        definition: Any = ast.parse(inspect.getsource(base)).body[0]
        for line in pairwise(definition.body):
            match line:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))) if name in fields:
                    fields[name].description = text
    return fields


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = to_jsonable_python(field.default)
    return "" if value in (None, [], {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _meaning(field: FieldInfo) -> str:
    choices = ", ".join(f"`{choice}`" for choice in _choices(field.annotation))
    described = _one_line(field.description or "")
    return f"{choices}. {described}".strip() if "," in choices else described


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return [choice for choice in get_args(annotation) if isinstance(choice, str)]
    return [choice for argument in get_args(annotation) for choice in _choices(argument)]


def _one_line(text: str) -> str:
    return " ".join(text.split()).replace("``", "`").replace("|", "\\|")


if __name__ == "__main__":
    print(reference(), end="")
