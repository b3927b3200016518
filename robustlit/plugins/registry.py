"""From a built-in name or a user's ``file.py:Name`` to the thing itself, with its settings checked."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, get_type_hints

from pydantic import ConfigDict, create_model, model_validator

from robustlit.errors import InputError, nearest
from robustlit.plugins.importing import blamed_on, code_behind, import_function, is_reference
from robustlit.schema import Schema

T = TypeVar("T")


class Named(Schema):
    """A name alone, or a group of ``name`` and that thing's own settings. Reading one imports nothing."""

    model_config = ConfigDict(extra="allow")

    name: str
    """A built-in name, `file.py:Name` or `module:Name`. The other keys of the group are its own settings."""

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


@dataclass(frozen=True)
class Registry(Generic[T]):
    """The classes or functions that one key of the config can name. Each gives a ``base``."""

    key: str
    base: type[T]
    built_in: Mapping[str, Callable[..., T]] = field(default_factory=dict)

    def find(self, name: str) -> Callable[..., T]:
        if name in self.built_in:
            return self.built_in[name]
        if is_reference(name):
            return import_function(name)
        choices = f"{nearest(name, self.built_in)} Name your own as" if self.built_in else "name it as"
        raise InputError(f"{self.key} cannot be {name!r}; {choices} file.py:Name or module:Name")

    def build(self, named: Named, **offers: Any) -> T:
        """Call it with its checked settings, and with those ``offers`` that it has a parameter for."""
        maker = self.find(named.name)
        arguments = checked_arguments(maker, named.arguments, key=f"{self.key} {named.name}", offers=offers)
        if not is_reference(named.name):
            return maker(**arguments)
        with blamed_on(f"{self.key} {named.name} failed"), code_behind(named.name).watched():
            made = maker(**arguments)
        if not isinstance(made, self.base):
            raise InputError(f"{self.key} {named.name} gives a {type(made).__name__}, not a {self.base.__name__}")
        return made


class _Arguments(Schema):
    model_config = ConfigDict(arbitrary_types_allowed=True, protected_namespaces=(), allow_inf_nan=True)


def checked_arguments(
    maker: Callable[..., Any],
    given: Mapping[str, Any],
    *,
    key: str,
    offers: Mapping[str, Any] | None = None,
    later: Collection[str] = (),
) -> dict[str, Any]:
    """The keywords for a call of ``maker``: ``given``, checked against its parameters and their types,
    and the ``offers`` that it asks for. The parameters in ``later`` are the caller's to fill.
    """
    parameters = inspect.signature(maker).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in later}
    taken = {name: value for name, value in (offers or {}).items() if name in named and name not in given}
    hints = type_hints(maker)
    fields: dict[str, Any] = {
        name: (hints.get(name, Any) if name in given else Any, ... if p.default is p.empty else None)
        for name, p in named.items()
        if name not in taken
    }
    # A function that takes any keyword judges the unknown ones itself.
    open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters)
    known = {name: value for name, value in given.items() if name in named or not open_ended}
    checked = create_model("Arguments", __base__=_Arguments, **fields).parse(known, source=key)
    values = {name: getattr(checked, name) for name in known}
    # The command line leaves 1e-3 as text. Where a parameter has no type, a number for a default shows what is meant.
    for name in known.keys() - hints.keys():
        if isinstance(values[name], str) and type(named[name].default) in (int, float):
            with blamed_on(f"{key}: {name} must be a number"):
                values[name] = float(values[name])
    return taken | dict(given) | values


def type_hints(maker: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_type_hints(maker.__init__ if isinstance(maker, type) else maker)  # type: ignore[misc]
    except (NameError, TypeError):  # types that are imported only for a type checker
        return {}
