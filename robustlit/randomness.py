"""Telling whether a network draws random numbers, by watching the generators: its outputs may differ only rarely."""

import gc
import os
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import compress
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from robustlit.modes import in_eval_mode, seeded_globally
from robustlit.torch_private import Operators, has_hooks
from robustlit.watching import eagerly, is_dense, leaks, leaves

_DrawLog = set[tuple[str, bytes]]
"""The generators that one call drew from: whose each is, and its state."""

_TORCH = "torch"


class Randomness(NamedTuple):
    source: str | None
    """Whose generator it draws from. None where no draw was seen, yet the outputs differ."""
    per_image: bool | None
    """Whether each image of a batch has draws of its own, so that copies in a call are independent. None if unknown."""


def randomness_of(network: nn.Module, images: Tensor) -> Randomness | None:
    """How the network is random in eval mode, on copies of the first image, or None if it is not.

    Draws from a generator that the network seeds alike in every call are constants, and do not count. All generators
    are left as they were.
    """
    with in_eval_mode(network), eagerly(), ExitStack() as restore:
        generators = generators_near(network)
        runs = []
        for seed in range(2):
            with seeded_globally(seed, images.device):
                runs.append(_watch(network, images[[0, 0]], generators, restore))
        (first, draws), (second, others) = runs
        # A draw in just one of the calls is a lazy start, or another thread's.
        if not (draws and others and draws != others):
            return Randomness(None, False) if differ(first, second) else None
    sources = {source for source, _ in draws ^ others}
    with in_eval_mode(network), eagerly():
        per_image = _per_image(network, images, sources, generators)
    if per_image is None and isinstance(first, Tensor) and not differ(first[0], first[-1]):
        per_image = False
    return Randomness(" and ".join(sorted(sources)), per_image)


def generators_near(network: nn.Module) -> list[Any]:
    """Those of Python and NumPy that it might draw from. NumPy's draws are compiled code, and show only in states."""
    found, plain = [np.random.mtrand.get_bit_generator()], ("torch.nn.modules.", "robustlit.")
    if all(type(layer).__module__.startswith(plain) and not has_hooks(layer) for layer in network.modules()):
        return found  # these hold none, and finding every generator takes longer than running a small network
    kinds: list[Any] = [random.Random, np.random.BitGenerator]
    for kind in kinds:
        kinds += [child for child in kind.__subclasses__() if child is not random.SystemRandom]
    everything = gc.get_objects()
    return [*found, *compress(everything, map(set(kinds).__contains__, map(type, everything)))]


def replay(network: nn.Module, images: Tensor, generators: list[Any]) -> tuple[Any, _DrawLog]:
    """The outputs and draws of a call. Each replay draws the same, unless from the system."""
    with eagerly(), seeded_globally(0, images.device), ExitStack() as restore:
        return _watch(network, images.clone(), generators, restore)


def state_of(generator: Any) -> bytes:
    """Of a generator of torch, Python or NumPy."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    with suppress(NotImplementedError):  # it has none
        return pickle.dumps(
            random.Random.getstate(generator) if isinstance(generator, random.Random) else generator.state
        )
    return b""


def global_states(device: torch.device, *, with_torch: bool = True) -> list[bytes]:
    """Changes with any draw from a global generator: a check that is cheap enough to run around real work."""
    return [pickle.dumps((random.getstate(), np.random.get_state(legacy=False))), *[_torch_state(device)] * with_torch]


def differ(first: object, second: object, *, share: float = 1e-5) -> bool:
    """Whether two outputs differ by this share of their size: by default, more than the order of a sum explains."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    one, other = (logits.float().nan_to_num(0, 0, 0) for logits in (first, second))
    return bool((one - other).abs().amax() > share * one.masked_fill(one < -1e8, 0).abs().amax())


def _watch(network: nn.Module, images: Tensor, generators: list[Any], restore: ExitStack) -> tuple[Any, _DrawLog]:
    draws: _DrawLog = set()
    before, torchs = [state_of(generator) for generator in generators], _torch_state(images.device)
    with _torch_draws(draws, restore), _python_draws(draws):
        outputs = network(images)
    if (after := _torch_state(images.device)) != torchs:
        draws.add((_TORCH, after))
    for generator, state in zip(generators, before, strict=True):
        if (after := state_of(generator)) != state:
            draws.add(("Python" if isinstance(generator, random.Random) else "NumPy", after))
            restore.callback(_set_state, generator, state)
    return outputs, draws


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, pickle.loads(state))
    else:
        generator.state = pickle.loads(state)


def _torch_state(device: torch.device) -> bytes:
    states = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return b"".join(state.numpy().tobytes() for state in (torch.get_rng_state(), *states))


@contextmanager
def _python_draws(draws: _DrawLog) -> Iterator[None]:
    """Sees the generators that are made on the spot: those of Python, and any that the system seeds."""
    seen: list[random.Random] = []

    def profile(frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call":
            return
        owner = getattr(function, "__self__", None)
        if function is os.urandom or function is getattr(os, "getrandom", None):
            draws.add(("the operating system", os.urandom(16)))
        elif isinstance(owner, random.Random) and function.__name__ in ("random", "getrandbits") and owner not in seen:
            seen.append(owner)
            draws.add(("Python", state_of(owner)))

    previous: Any = sys.getprofile()
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile's is no function
            previous.enable()


def _may_draw(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


def _torch_draws(draws: _DrawLog, restore: ExitStack) -> Operators:
    """Sees private generators too, and global ones that the network puts back."""

    def see(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not _may_draw(func):
            return func(*args, **kwargs)
        given = leaves([args, *kwargs.values()])
        private = [leaf for leaf in given if isinstance(leaf, torch.Generator)]
        device = kwargs.get("device") or next((leaf.device for leaf in given if isinstance(leaf, Tensor)), "cpu")
        for generator in private:
            restore.callback(generator.set_state, generator.get_state())
        state = partial(state_of, private[0]) if private else partial(_torch_state, torch.device(device))
        before, result = state(), func(*args, **kwargs)
        if state() != before:  # attention and dropout are marked as random even where they draw nothing
            draws.add((_TORCH, before))
        return result

    return Operators(see)


def draw_sizes(sizes: list[int]) -> Operators:
    """Lists how many numbers each of torch's draws gives."""

    def see(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if _may_draw(func):
            sizes.extend(leaf.numel() for leaf in leaves([result])[:1] if isinstance(leaf, Tensor))
        return result

    return Operators(see)


def _per_image(network: nn.Module, images: Tensor, sources: set[str], generators: list[Any]) -> bool | None:
    """What is drawn for each image grows in step with the batch, as does all that is computed from it."""
    sizes, draws = [], []
    for count in (2, 3):
        with seeded_globally(0, images.device), ExitStack() as restore:
            draws.append(_watch(network, images[[0] * count], generators, restore)[1])
            sizes.append([size / count for size in _spread(network, images[[0] * count])])
    grown = {source for source, _ in draws[0] ^ draws[1]}
    if sources - grown - {_TORCH} or (len(sizes[0]) == len(sizes[1]) and sizes[0] != sizes[1]):
        return False
    return True if sources == {_TORCH} and sizes[0] and sizes[0] == sizes[1] else None


def _spread(network: nn.Module, images: Tensor) -> list[int]:
    """The size of everything that depends on a draw."""
    sizes: list[int] = []
    drawn: set[torch.UntypedStorage] = set()

    def is_drawn(value: object) -> bool:
        return is_dense(value) and value.untyped_storage() in drawn

    def see(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if _may_draw(func) or any(map(is_drawn, leaves([args, *kwargs.values()]))):
            outputs = [leaf for leaf in leaves([result]) if is_dense(leaf)]
            drawn.update(map(Tensor.untyped_storage, outputs))
            shared = not outputs or func.overloadpacket is torch.ops.aten.randperm
            sizes.append(1 if shared else outputs[0].numel())
        return result

    with leaks(lambda tensor, _: sizes.extend([1] * is_drawn(tensor))), Operators(see):
        network(images)
    return sizes
