"""A group of the config whose ``name`` may be a user's code, which then has its own settings in that group."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any, Self

from pydantic import ConfigDict, ValidationError, model_validator

from robustlit.errors import InputError, nearest
from robustlit.plugins.importing import import_function, is_reference
from robustlit.plugins.registry import checked_arguments
from robustlit.schema import Schema


class Extensible(Schema):
    """Reading one imports nothing. While it names no code, it is as strict as any other group."""

    model_config = ConfigDict(extra="allow")

    name: str | None = None

    @property
    def code(self) -> str | None:
        return self.name if is_reference(self.name) else None

    @property
    def own_settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def arguments(self, key: str, offers: Mapping[str, Any], *, later: Collection[str] = ()) -> dict[str, Any]:
        """Import the code, and check its settings against its parameters, as ``checked_arguments`` does."""
        assert self.code
        maker, fields = import_function(self.code), type(self).model_fields
        parameters = inspect.signature(maker).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for word in self.own_settings:
            advice = nearest(word, [*(name for name in parameters if name not in later), *fields], prefix=f"{key}.")
            # Code that takes any keyword would swallow a misspelling of one of ours.
            if word in later or (word not in parameters and (not takes_any or advice.startswith("did you mean"))):
                raise InputError(f"unknown key '{key}.{word}' for {self.code}; {advice}")
        for word in parameters.keys() & fields.keys() - {"name", "classes", *offers} if self.code == self.name else ():
            if getattr(self, word) != fields[word].default:
                raise InputError(f"{key}.{word} is robustlit's own key; rename that parameter of {self.code}")
        offered = {name: value for name, value in offers.items() if value is not None}
        return checked_arguments(maker, self.own_settings, key=f"{key} {self.code}", offers=offered, later=later)

    def with_saved(self, saved: Mapping[str, Any]) -> tuple[Self, list[str]]:
        """These settings over a checkpoint's, and those of its that the code has no parameter for."""
        parameters = inspect.signature(import_function(str(self.code))).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        unused = [word for word in saved if not (takes_any or word in parameters)]
        taken = {word: saved[word] for word in saved if word not in unused}
        return self.model_copy(update=taken | self.own_settings), unused

    @model_validator(mode="after")
    def _only_code_has_own_settings(self) -> Self:
        for key, value in () if self.code else self.own_settings.items():
            raise ValidationError.from_exception_data("", [{"type": "extra_forbidden", "loc": (key,), "input": value}])
        return self
