"""Running a network forwards only, as fast as it will go."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, partial
from operator import add
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_eval

from robustlit.certify.capture.graph import may_see_only_padding
from robustlit.certify.capture.state import held_by, state_read_by
from robustlit.certify.capture.tape import keeps_tensors, outline, record
from robustlit.certify.heap import keep_freed_memory
from robustlit.errors import InputError
from robustlit.randomness import (
    Randomness,
    differ,
    draw_sizes,
    generators_near,
    global_states,
    randomness_of,
    replay,
    state_of,
)
from robustlit.seeding import generator_for
from robustlit.settings.certify import Precision
from robustlit.torch_private import has_hooks
from robustlit.watching import eagerly, is_dense

_CHANGES = "smoothing cannot certify a network that changes from call to call; does it keep state?"
_MIXES = "smoothing cannot certify a network whose logits for an image depend on the rest of its batch"


def resolve_precision(precision: Precision, device: torch.device) -> str:
    """The name of the type that the network computes in on this device."""
    if precision != "half":
        return precision
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return "bfloat16" if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "float32"


class Runner:
    """A convolutional network runs as a channels-last copy with its batch norm folded in, and any other as it is.

    Each change is kept only if the logits stay the same on a probe. Call it in eval mode, without gradients.
    """

    def __init__(self, network: nn.Module, images: Tensor, precision: str) -> None:
        self.network, self.dtype = network, getattr(torch, precision)
        keep_freed_memory()
        probe = torch.randn(4, *images.shape[1:], generator=generator_for("probe")).to(images) / 2 + 0.5
        expected = network(probe.clone())
        if not isinstance(expected, Tensor) or expected.ndim != 2 or expected.shape[1] < 2:
            raise InputError("smoothing needs a network that gives (N, K) logits, for two classes or more")
        self.classes = expected.shape[1]
        self.randomness = _randomness_within_limits(network, probe)
        self.shares_draws = bool(self.randomness and not self.randomness.per_image)
        """Whether the copies in one call may share a draw of the network's, and so not vote independently."""
        self._draws_an_image = self._watched(probe.clone())[1] if self.randomness else []
        convolutions = [module for module in network.modules() if type(module) is nn.Conv2d]
        fragile = any(may_see_only_padding(layer.stride, layer.padding, layer.dilation) for layer in convolutions)
        if self.randomness or fragile or not convolutions:
            return
        changes: list[Callable[[nn.Module], nn.Module]] = [_ChannelsLast, partial(fold_batch_norm, probe=probe)]
        for change in changes:
            # Users' code fails in any way under copying, tracing or another layout, and then just runs unchanged.
            with suppress(Exception):
                changed = change(deepcopy(self.network))
                if (changed(probe.clone()) - expected).abs().max() <= 1e-4 * expected.abs().max():
                    self.network = changed
        if self.network is not network and self.dtype != torch.float32:
            for module in self.network.modules():
                if type(module) in (nn.Conv2d, nn.Linear):
                    module.to(self.dtype)

    def __call__(self, images: Tensor) -> Tensor:
        if self.shares_draws or not self.randomness:
            return self._run(images)
        logits, draws = self._watched(images)
        self.shares_draws = draws != self._draws_an_image  # it may draw more on some images than on the probe
        return logits

    def generator_states(self, device: torch.device) -> list[bytes]:
        """Of the generators that it is not known to draw from for each image."""
        return global_states(device, with_torch=not self.randomness) + list(map(state_of, self._generators))

    @cached_property
    def _generators(self) -> list[Any]:
        """Found late, since a copy of the network has its own."""
        held = [] if self.randomness else held_by(self.network)
        return generators_near(self.network) + [value for value in held if isinstance(value, torch.Generator)]

    def _watched(self, images: Tensor) -> tuple[Tensor, list[float]]:
        sizes: list[int] = []
        with eagerly(), draw_sizes(sizes):
            logits = self._run(images)
        return logits, [size / len(images) for size in sizes]

    def _run(self, images: Tensor) -> Tensor:
        half = self.dtype != torch.float32
        with torch.autocast(images.device.type, dtype=self.dtype if half else None, enabled=half):
            return self.network(images)


def _randomness_within_limits(network: nn.Module, probe: Tensor) -> Randomness | None:
    """Refuse a network whose votes could not be made independent draws from one distribution."""
    randomness = randomness_of(network, probe)
    if name := state_read_by(network, probe):
        raise InputError(f"smoothing cannot certify a network that keeps state between calls, as in {name!r}")
    if not randomness.source if randomness else keeps_tensors(network, probe):
        raise InputError(_CHANGES)
    if randomness and randomness.per_image is False:
        raise InputError(
            f"smoothing needs independent votes, but the network draws random numbers from {randomness.source} that "
            "the images of a batch share; draw them for each image, or not in eval mode"
        )
    if randomness:
        _check_beside_draws(network, probe)
        return randomness
    logits, among_others = (network(batch) for batch in (probe.clone(), torch.cat([probe[:1], 2 * probe[1:]])))
    if differ(logits[:1], among_others[:1], share=1e-3) or differ(logits, network(probe.flip(0)).flip(0), share=1e-3):
        raise InputError(_MIXES)
    return None


def _check_beside_draws(network: nn.Module, probe: Tensor) -> None:
    """Given the same draws, a random network must be as fixed a function of each image as any other."""

    def totals() -> list[str]:
        tensors = [value for value in held_by(network) if is_dense(value) and not isinstance(value, nn.Parameter)]
        return [repr(tensor.sum().item()) for tensor in tensors if not (tensor.is_meta or tensor.is_quantized)]

    generators = generators_near(network)
    (logits, draws), before = replay(network, probe, generators), totals()
    again, same_draws = replay(network, probe, generators)
    if draws == same_draws and (differ(logits, again) or (totals() != before and keeps_tensors(network, probe))):
        raise InputError(_CHANGES)
    among_others, same_draws = replay(network, torch.cat([probe[:1], 2 * probe[1:-1], probe[-1:]]), generators)
    if draws == same_draws and differ(logits[[0, -1]], among_others[[0, -1]], share=1e-3):
        raise InputError(_MIXES)


class _ChannelsLast(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        for module in network.modules():
            if type(module) is nn.Conv2d:
                module.weight.data = module.weight.data.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.to(memory_format=torch.channels_last))


def fold_batch_norm(network: nn.Module, probe: Tensor) -> nn.Module:
    """Merge each batch norm into the convolution that alone feeds it, and let ReLUs overwrite what only they read."""
    traced = fx.symbolic_trace(network)
    # Tracing drops hooks and some writes, which may matter on other images than the probe.
    if any(map(has_hooks, network.modules())) or outline(record(traced, probe)) != outline(record(network, probe)):
        return network
    modules = {node: traced.get_submodule(str(node.target)) for node in traced.graph.find_nodes(op="call_module")}
    calls = Counter(modules.values())
    for node, norm in modules.items():
        if type(norm) is not nn.BatchNorm2d or norm.running_mean is None:
            continue
        source = node.all_input_nodes[0]
        convolution = modules.get(source)
        if type(convolution) is nn.Conv2d and len(source.users) == 1 and calls[convolution] == 1:
            traced.add_submodule(str(source.target), fuse_conv_bn_eval(convolution, norm))
            node.replace_all_uses_with(source)
            traced.graph.erase_node(node)
    for node, module in modules.items():
        source = node.all_input_nodes[0] if type(module) is nn.ReLU else None
        if source and len(source.users) == 1 and (source.target is add or type(modules.get(source)) is nn.Conv2d):
            node.op, node.target, node.args, node.kwargs = "call_function", torch.relu_, (source,), {}
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced
