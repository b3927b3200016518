"""A user's threat as a config, a checkpoint or a report states it: described and compared without its code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict

from robustlit.errors import InputError
from robustlit.threat.base import Threat
from robustlit.threat.users import threat_class

if TYPE_CHECKING:
    from torch import Tensor

    from robustlit.threat.region import Region


class NamedThreat(Threat):
    model_config = ConfigDict(extra="allow")

    name: str

    @classmethod
    def answers_to(cls, keys: Mapping[str, Any]) -> bool:
        return keys.get("name") is not None

    def around(self, images: Tensor) -> Region:
        raise self.not_imported()

    def l2_per_eps(self, shape: Sequence[int]) -> float:
        raise self.not_imported()

    def why_unprovable(self, *, smoothed: bool = False) -> str:
        return ""  # only its code can tell

    def not_imported(self) -> InputError:
        return InputError(
            f"the threat {self} is a user's code, which is never imported from a saved file; name it again with "
            f"threat.name=FILE.py:{self.title}, choose a ball with threat.norm and threat.eps, or set threat=null"
        )

    def imported(self) -> Threat:
        """With its code, which this runs: only for a threat that the user has just named."""
        return self.built_as(threat_class(self.name, Threat))

    def built_as(self, kind: type[Threat]) -> Threat:
        return kind.parse(self.model_dump(), source=f"threat {self.name}")


def inherited(saved: Threat | None, asked: Any) -> dict[str, Any] | None:
    """The keys that a checkpoint's threat puts below the ``asked`` ones. Its name is never among them."""
    if not isinstance(saved, NamedThreat):
        return saved.model_dump() if saved else None
    if isinstance(asked, Mapping) and not asked.get("norm"):
        if not asked.get("name"):
            raise saved.not_imported()
        if str(asked["name"]).endswith(f":{saved.title}"):
            return saved.model_dump() | {"name": asked["name"]}
    return None
