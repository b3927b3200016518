"""Finding a network's weights in a file, however they were wrapped and prefixed, and loading all of them or none."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from robustlit.errors import InputError, nearest
from robustlit.plugins.importing import blamed_on

MAX_ENTRIES = 200_000
MAX_DEPTH = 4
MAX_WEIGHTS = 2**32

_WRAPPERS = {"module", "_orig_mod"}
_TRAINING_ONLY = re.compile(r"([^.]*_)?(loss|criterion|metrics?|acc|accuracy|class_weights?|n_averaged)(_[^.]*)?(\.|$)")
_MEAN = re.compile(r"(^|[._])(means?|mu)$")
_STD = re.compile(r"(^|[._])(stds?|stddev|stdev|sds?|sigma)$")
_NORMALISATION = re.compile(f"{_MEAN.pattern}|{_STD.pattern}|normali[sz]")
_PREPROCESSING = re.compile(r"(input_\w+|norm|preprocess\w*|transforms?)(\.|$)")
_NOT_NORMALISATION = re.compile("running_mean|noise")


@dataclass(frozen=True)
class SavedValue:
    container: str
    """The dotted path of the dict that holds it, with a final dot."""
    value: Any


@dataclass(frozen=True)
class Weights:
    """One complete set of weights for a network, and what else was saved with it."""

    state: dict[str, Any]
    normalisation: dict[str, Any]
    """Entries for which the network has no place, and which look like a normalisation of its input."""
    ignored: tuple[str, ...]

    def load_into(self, network: nn.Module) -> None:
        state = network.state_dict()  # carries the layers' version numbers, which some need in order to load
        state.update(self.state)
        with blamed_on("the weights do not fit the network"):
            network.load_state_dict(state, strict=True)

    def mean_and_std(self) -> tuple[Tensor, Tensor] | None:
        """The saved normalisation, if it is plainly one mean and one deviation for each channel."""
        means, stds = (
            [value for key, value in self.normalisation.items() if pattern.search(key.lower())]
            for pattern in (_MEAN, _STD)
        )
        if not means or not stds or len(means) + len(stds) != len(self.normalisation):
            return None
        for values in (means, stds):
            if not all(isinstance(v, Tensor) and max(v.shape, default=1) == v.numel() <= 4096 for v in values):
                return None
            if not all(_same(values[0], value) for value in values):
                return None
        return means[0].flatten().float(), stds[0].flatten().float()


def flatten(content: Any) -> dict[str, SavedValue]:
    """Every value in nested dicts, under its dotted path less the names that DataParallel and torch.compile add."""
    entries: dict[str, SavedValue] = {}
    level, seen = [("", content)], 0
    for _ in range(MAX_DEPTH):
        below = []
        for container, node in level:
            node = node.state_dict() if isinstance(node, nn.Module) else node
            node = dict(enumerate(node)) if isinstance(node, list | tuple) and not container else node
            if not isinstance(node, Mapping):
                continue
            if (seen := seen + len(node)) > MAX_ENTRIES:
                raise InputError(f"the file has more than the limit of {MAX_ENTRIES:,} entries")
            for key, value in node.items():
                if not isinstance(key, str | int) or len(str(key)) > 1000:
                    continue
                path = _unwrapped(f"{container}{key}")
                if isinstance(value, Mapping | nn.Module) and not path.endswith("_extra_state"):
                    below.append((f"{path}." if path else "", value))
                elif path in entries and not _same(entries[path].value, value):
                    raise InputError(f"the file has two different entries for {path!r}, with and without 'module.'")
                else:
                    entries[path] = SavedValue(container, value)
        level = below
    return entries


def find_weights(entries: dict[str, SavedValue], network: nn.Module, *, key: str | None = None) -> Weights:
    """The one set of entries that fills every parameter and buffer of ``network``, which may be on the meta device."""
    slots = network.state_dict()
    needed = {_unwrapped(name): slot for name, slot in slots.items() if not name.endswith("num_batches_tracked")}
    if not needed:
        raise InputError("the network has no weights to load")
    prefixes = _prefixes(entries, list(needed))
    fitting = [p for p in prefixes if not any(_misfit(entries.get(p + name), slot) for name, slot in needed.items())]
    if not fitting:
        raise InputError(_explain_mismatch(entries, needed, prefixes))
    prefix = _choose(fitting, entries, list(needed), key)
    paths = {name: prefix + _unwrapped(name) for name in slots}
    state = {name: entries[path].value for name, path in paths.items() if path in entries}
    if sum(value.numel() for value in state.values() if isinstance(value, Tensor)) > MAX_WEIGHTS:
        raise InputError(f"the network has more than the limit of {MAX_WEIGHTS:,} weights")

    container = entries[prefix + next(iter(needed))].container
    used = {other + _unwrapped(name) for other in fitting for name in slots}
    spare = {path: entry for path, entry in entries.items() if path not in used}
    normalisation = _normalisation_among(spare, container, prefix)
    ignored = [
        path
        for path, entry in spare.items()
        if entry.container == container and isinstance(entry.value, Tensor) and path not in normalisation
    ]
    for path in ignored:
        if _is_part_of_the_network(path, prefix, container):
            raise InputError(f"the weights do not fit the network: it has no place for {path!r}")
    return Weights(state, normalisation, tuple(ignored))


def _prefixes(entries: dict[str, SavedValue], names: list[str]) -> list[str]:
    """Where the weights might be. Three names are sought, so that a missing one can still be reported."""
    anchors = {names[0], names[len(names) // 2], names[-1]}
    return sorted({path.removesuffix(name) for path in entries for name in anchors if f".{path}".endswith(f".{name}")})


def _choose(fitting: list[str], entries: dict[str, SavedValue], names: list[str], key: str | None) -> str:
    keys = {prefix: prefix.rstrip(".") or "." for prefix in fitting}
    if key is not None:
        chosen = f"{_unwrapped(key).rstrip('.')}.".lstrip(".")
        fitting = [chosen] if chosen in fitting else [prefix for prefix in fitting if prefix.startswith(chosen)]
        if not fitting:
            raise InputError(f"model.key: no weights for this network are under {key!r}; {nearest(key, keys.values())}")
    first = fitting[0]
    if not all(_same(entries[first + name].value, entries[p + name].value) for p in fitting[1:] for name in names):
        choices = " or ".join(f"model.key={keys[prefix]}" for prefix in fitting[:5])
        raise InputError(f"{len(fitting)} different sets of weights fit the network; choose with {choices}")
    return first


def _misfit(entry: SavedValue | None, slot: Any) -> str | None:
    if entry is None:
        return "is missing"
    if not isinstance(slot, Tensor):
        return None
    value = entry.value
    if not isinstance(value, Tensor) or value.is_meta or value.layout != torch.strided:
        return "is not a dense tensor"
    if not is_lazy(slot) and value.shape != slot.shape:
        return f"has shape {tuple(value.shape)}, where the network needs {tuple(slot.shape)}"
    if slot.is_floating_point() and not value.is_floating_point():
        return f"is {value.dtype}, where the network needs floats"
    return None


def _explain_mismatch(entries: dict[str, SavedValue], needed: dict[str, Any], prefixes: list[str]) -> str:
    tensors = [path for path, entry in entries.items() if isinstance(entry.value, Tensor)]
    if not tensors:
        return "the file holds no state dict"
    if not prefixes:
        return (
            f"the weights do not fit the network: it needs entries such as {next(iter(needed))!r}, "
            f"and the file has entries such as {tensors[0]!r}"
        )
    faults = min(
        (
            [
                f"{p + name!r} {fault}"
                for name, slot in needed.items()
                if (fault := _misfit(entries.get(p + name), slot))
            ]
            for p in prefixes[:100]
        ),
        key=len,
    )
    others = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
    return f"the weights do not fit the network: {faults[0]}{others}"


def _normalisation_among(spare: dict[str, SavedValue], container: str, prefix: str) -> dict[str, Any]:
    """Tensors beside the weights that are named like a normalisation; else a mean and a std elsewhere in the file."""
    beside, elsewhere = {}, {}
    for path, entry in spare.items():
        name = path.removeprefix(entry.container).lower()
        named = _NORMALISATION.search(name) and not _NOT_NORMALISATION.search(name) and not _TRAINING_ONLY.match(name)
        if not named and (path.startswith(prefix) or not _PREPROCESSING.match(name)):
            continue
        if isinstance(entry.value, bool | str | None):  # a switch
            continue
        if entry.container == container and isinstance(entry.value, Tensor):
            beside[path] = entry.value
        elif name.endswith(("mean", "std")):
            elsewhere[path] = entry.value
    if not all(path.endswith("sigma") for path in beside):  # on its own, a sigma is a noise level
        return beside
    return elsewhere if len({path.lower().endswith("std") for path in elsewhere}) == 2 else {}


def _is_part_of_the_network(path: str, prefix: str, container: str) -> bool:
    """Whether leaving this entry out could change the logits, as far as its name tells."""
    if path.startswith(prefix):
        return not _TRAINING_ONLY.match(path.removeprefix(prefix))
    parent, _, own = prefix.rstrip(".").rpartition(".")
    sibling = path.removeprefix(f"{parent}." if parent else "").partition(".")[0]
    return prefix != container and path.startswith(parent) and own.isdigit() and sibling.isdigit()


def _unwrapped(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and one.numel() <= MAX_WEIGHTS and torch.equal(one, other)
    return one is other
