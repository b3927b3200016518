"""The data sets that have names, from ``catalogue.toml``, and ImageNet's classes."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

DEFAULT_ROOT = "~/.cache/robustlit"


class PublishedSet(NamedTuple):
    description: str
    role: Literal["data", "shift", "corruptions", "perturbations"] = "data"
    """All of a shift is its test split. The last two are the config's groups whose ``source`` takes the name."""
    folder: str | None = None
    """Where it lies under the root: the folder that its archive unpacks to. Without one, it ships in the package."""
    files: Mapping[str, str] = {}
    """What to download, each with ``md5:...`` or ``sha256:...``. Only a zip, which checks itself, may have none."""
    torchvision: str | None = None
    """The class that downloads and reads it, in place of ``files``, so that existing copies serve."""


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


CATALOGUE = {name: PublishedSet(**entry) for name, entry in tomllib.loads(_read("catalogue.toml")).items()}


def sets_for(*roles: str) -> dict[str, str]:
    """The names of the sets in these roles, with their descriptions."""
    return {name: entry.description for name, entry in CATALOGUE.items() if entry.role in roles}


KNOWN_SETS = sets_for("data", "shift")
"""What `data.name` and `shifts.NAME.name` accept."""


@cache
def wnids(subset: str = "imagenet") -> tuple[str, ...]:
    """The sorted WordNet ids of ``imagenet`` (1,000), ``imagenet_a`` or ``imagenet_r`` (200 each)."""
    rows = (line.split() for line in _read("wnids.txt").splitlines())
    return tuple(wnid for wnid, *subsets in rows if subset == "imagenet" or subset in subsets)
