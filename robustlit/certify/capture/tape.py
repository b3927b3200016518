"""Record one real forward pass, by watching the operators that PyTorch dispatches.

What is recorded is what ran, so overridden ``forward`` methods, hooks, parametrizations, shared modules, custom
autograd functions, TorchScript and exported programs need no case of their own, and the weights on the tape carry
their autograd history.
"""

from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robustlit.certify.capture.circular import pad_by_concatenating
from robustlit.certify.capture.memory import Block, Memory, Value
from robustlit.certify.capture.refusals import EARLIER_CALL, KeepsState, UnsupportedNetwork, unboundable
from robustlit.torch_private import Operators, running_modules, schema_of, seal, unseal
from robustlit.watching import Calls, by_name, each_leaf, eagerly, is_dense, leaks, leaves

_SHAPE_ONLY = {
    *("_assert_tensor_metadata", "_has_compatible_shallow_copy_type", "is_same_size", "is_set_to", "is_pinned"),
    *(name for fill in ("empty", "zeros", "ones", "full") for name in (f"{fill}_like", f"new_{fill}")),
    *("new_empty_strided", "rand_like", "randn_like"),
}
"""Operators that read a tensor's shape, but not its values."""
_EXPOSED = "it hands the memory of a value to code outside PyTorch, which may read or change it unseen"


class Entry(NamedTuple):
    """One operator that read a value derived from the image. One that wrote in place is told as if it had not."""

    name: str
    given: dict[str, Any]
    """Every argument, by the name in the operator's schema, with a ``Value`` for each that depends on the image."""
    results: list[Value]
    layer: str

    @property
    def doubt(self) -> str:
        """State comes before any other, since it rules out smoothing too."""
        doubts = [value.doubt for value in self.varying if value.doubt]
        return EARLIER_CALL if EARLIER_CALL in doubts else next(iter(doubts), "")

    @property
    def varying(self) -> list[Value]:
        return [leaf for leaf in leaves(self.given.values()) if isinstance(leaf, Value)]


class Tape(NamedTuple):
    image: Value
    entries: list[Entry]
    """Those that the output depends on, in the order that they ran."""
    output: Value
    logits: Tensor


def record(network: nn.Module, images: Tensor, *, sealed: bool = True, history: Memory | None = None) -> Tape:
    """Run the network once, and refuse it if any value of the image's leaves the tape's sight.

    ``sealed`` watches the memory of all activations, which keeps them alive. With a ``history`` of earlier calls,
    state that outlives a call is refused, and the tape holds copies of its constants as they were when read.
    """
    images = images.clone()  # the network may write to its input
    recorder = _Recorder(network, history, sealed=sealed)
    image = recorder.start(images)
    try:
        with eagerly(), leaks(recorder.leak), Calls(pad_by_concatenating), Operators(recorder.see):
            logits = network(images)
    finally:
        recorder.finish()
    block = recorder.memory.find(logits)
    if block and block.varies and block.read(logits).doubt == EARLIER_CALL:
        layers = (entry.layer for entry in recorder.entries if entry.doubt == EARLIER_CALL)
        raise unboundable(next(layers, recorder.whole), EARLIER_CALL)
    if recorder.refusal:
        raise recorder.refusal
    if not are_logits(logits, images):
        raise UnsupportedNetwork("bounds need a network that returns one (N, K) tensor of logits, with K of 2 or more")
    if not (block and block.varies):
        raise unboundable(recorder.whole, "its logits cannot be traced back to the image")
    output = block.read(logits)
    entries = _leading_to(output, recorder.entries)
    if output.doubt:
        raise unboundable(recorder.whole, output.doubt)
    return Tape(image, entries, output, logits)


def keeps_tensors(network: nn.Module, images: Tensor) -> bool:
    """Whether the logits depend on a tensor that an earlier call changed, whatever else may be beyond a bound."""
    history = Memory()
    for _ in range(3):
        try:
            record(network, images, sealed=False, history=history)
        except UnsupportedNetwork as refusal:
            if isinstance(refusal, KeepsState):
                return True
    return False


def are_logits(output: object, images: Tensor) -> bool:
    return is_dense(output) and output.dim() == 2 and len(output) == len(images) and output.shape[1] > 1


def outline(tape: Tape) -> list[tuple[str, list[int]]]:
    """Which operators ran, and which of the earlier results each read."""
    values = [tape.image, *(value for entry in tape.entries for value in entry.results)]
    places = {value: place for place, value in enumerate(values)}
    return [(entry.name, [places[value] for value in entry.varying]) for entry in tape.entries]


def _leading_to(output: Value, entries: list[Entry]) -> list[Entry]:
    needed, kept = {output}, []
    for entry in reversed(entries):
        if not needed.isdisjoint(entry.results):
            kept.append(entry)
            needed.update(entry.varying)
    for entry in reversed(kept):
        if entry.doubt:
            raise unboundable(entry.layer, entry.doubt)
    return kept[::-1]


class _Recorder:
    """It never raises within the forward pass, where the network might catch the refusal."""

    def __init__(self, network: nn.Module, history: Memory | None, *, sealed: bool) -> None:
        self.memory, self.auditing, self.sealing = history or Memory(), history is not None, sealed
        self.entries: list[Entry] = []
        self.refusal: UnsupportedNetwork | None = None
        self.whole = f"the forward method of {type(network).__name__}"
        self._names = {id(module): name for name, module in network.named_modules()}
        self._sealed: dict[Block, tuple[Tensor, str]] = {}
        self._readers: dict[Block | None, list[Entry]] = defaultdict(list)  # of each block of constants

    def start(self, images: Tensor) -> Value:
        self.memory.begin_call()
        block, image = self.memory.block(images, made=True), Value.of(images)
        block.view(images, image, 0)
        self._seal(block, images, self.whole)
        return image

    def finish(self) -> None:
        for block in list(self._sealed):
            self._unseal(block)

    def leak(self, tensor: object, way: str) -> None:
        if (block := self.memory.find(tensor)) and block.varies:
            self._refuse(block.doubt or f"it takes values out of PyTorch with {way}")

    def see(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, given = func.overloadpacket.__name__, by_name(func, args, kwargs)
        read = [] if name in _SHAPE_ONLY else [leaf for leaf in leaves(given.values()) if _has_memory(leaf)]
        blocks = [self.memory.block(tensor, made=name == "lift_fresh") for tensor in read]
        for block, tensor in zip(blocks, read, strict=True):
            self._unseal(block)
            self.memory.note_read(block, tensor)
        written = _written(func, given)
        for tensor in written:
            self._spare_constants(self.memory.block(tensor))
        layer = self._running_layer()
        if any(block.varies for block in blocks):
            result = self._record(func, args, kwargs, given, written, layer)
            for tensor in _updated_statistics(name, given) if self.auditing else ():
                self.memory.block(tensor).doubt = "it reads running statistics that it updates from the batch"
        else:
            result = self._run_on_constants(func, args, kwargs, written)
        for tensor in read + [leaf for leaf in leaves([result]) if is_dense(leaf)]:
            self._seal(self.memory.block(tensor, made=True), tensor, layer)
        return result

    def _record(
        self, func: Any, args: Any, kwargs: Any, given: dict[str, Any], written: list[Tensor], layer: str
    ) -> Any:
        name = func.overloadpacket.__name__
        makes_view = func.is_view or torch.Tag.inplace_view in func.tags or name.startswith("unsafe_split")
        source = self.memory.find(args[0]) if makes_view else None
        age = source.age(args[0]) if source else 0
        entry = Entry(name.removesuffix("_"), {}, [], layer)
        for argument in schema_of(func).arguments:
            if not argument.is_out:
                entry.given[argument.name] = each_leaf(
                    lambda leaf: self._stand_in(leaf, entry, written, lazily=bool(source)), given[argument.name]
                )
        result = func(*args, **kwargs)
        outputs = [leaf for leaf in leaves([result]) if leaf is not None]
        if reason := _escape(func, entry, outputs):
            self._refuse(entry.doubt or reason)
            return result
        for tensor in outputs + [tensor for tensor in written if not any(tensor is output for output in outputs)]:
            entry.results.append(value := Value.of(tensor, entry.doubt))
            if not tensor.numel():
                continue
            block = self.memory.block(tensor, made=True)
            if any(tensor is target for target in written):
                block.write(tensor, value)
                if not (block.made_in == self.memory.call and tensor.untyped_storage().resizable()):
                    block.doubt = "it keeps a value of the image's in memory that outlives the call, and reads it there"
            else:
                block.view(tensor, value, age if source else len(block.writes))
        if self.sealing and ("batch_norm" in name or "dropout" in name):
            for value, tensor in zip([entry.varying[0], *entry.results], [args[0], *outputs], strict=False):
                value.tensor = tensor
        self.entries.append(entry)
        return result

    def _stand_in(self, argument: Any, entry: Entry, written: list[Tensor], *, lazily: bool) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if not is_dense(argument) or type(argument).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return Value.of(argument, "it computes with a sparse or otherwise unusual kind of tensor")
        if (block := self.memory.find(argument)) and block.varies:
            return block.read(argument, lazily=lazily)
        if self.auditing or any(block is self.memory.find(target) for target in written):
            return argument.clone()
        self._readers[block].append(entry)
        return argument

    def _run_on_constants(self, func: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        """A write that changes nothing after the first call, such as masking the weights, is harmless."""
        lasting = [tensor for tensor in written if self.memory.call and self.memory.block(tensor).made_in in (None, 0)]
        before = [tensor.clone() for tensor in lasting]
        result = func(*args, **kwargs)
        for tensor, old in zip(lasting, before, strict=True):
            if not torch.equal(tensor, old):
                self.memory.block(tensor).doubt = EARLIER_CALL
        return result

    def _spare_constants(self, block: Block) -> None:
        """Give the entries that read this block copies, since it is about to be overwritten."""
        for entry in self._readers.pop(block, ()):
            for name, argument in entry.given.items():
                entry.given[name] = each_leaf(lambda x: x.clone() if self.memory.find(x) is block else x, argument)

    def _seal(self, block: Block, tensor: Tensor, layer: str) -> None:
        if self.sealing and block.views and not block.doubt and block not in self._sealed and tensor.numel():
            with suppress(RuntimeError):  # an allocator may not allow it, and then only the known ways out are seen
                seal(tensor)
                self._sealed[block] = tensor.detach(), layer

    def _unseal(self, block: Block) -> None:
        if held := self._sealed.pop(block, None):
            tensor, layer = held
            if not unseal(tensor):
                self.refusal = self.refusal or unboundable(f"what follows {layer}", _EXPOSED)

    def _refuse(self, reason: str) -> None:
        if not self.refusal or (reason == EARLIER_CALL and not isinstance(self.refusal, KeepsState)):
            self.refusal = unboundable(self._running_layer(), reason)

    def _running_layer(self) -> str:
        """The innermost of the network's modules on the call stack."""
        for module in running_modules():
            if name := self._names.get(id(module)):
                return f"layer {name!r} ({type(module).__name__})"
        return self.whole


def _escape(func: Any, entry: Entry, outputs: list[Any]) -> str:
    """Whether Python may learn something of the image from this operator, and then branch on it."""
    if func.namespace != "aten":
        return f"it uses the custom operator {func.name()}"
    if not all(map(is_dense, outputs)):
        return "it reads a value that depends on the image, as item() or an if does"
    selectors = leaves(entry.given.get("indices", entry.varying))
    if torch.Tag.dynamic_output_shape in func.tags and any(isinstance(leaf, Value) for leaf in selectors):
        return f"the shape that its {entry.name} gives depends on the image"
    return ""


def _has_memory(value: object) -> bool:
    return is_dense(value) and value.numel() > 0


def _written(func: Any, given: dict[str, Any]) -> list[Tensor]:
    if not schema_of(func).is_mutable or torch.Tag.inplace_view in func.tags:
        return []
    names = [argument.name for argument in schema_of(func).arguments if argument.alias_info and argument.is_write]
    return [leaf for leaf in leaves([given[name] for name in names]) if is_dense(leaf)]


def _updated_statistics(name: str, given: dict[str, Any]) -> list[Tensor]:
    """Batch norm writes to them without saying so in its schema."""
    updates = "batch_norm" in name and given.get("training", name == "batch_norm_update_stats")
    return [given[key] for key in ("running_mean", "running_var") if updates and _has_memory(given.get(key))]
