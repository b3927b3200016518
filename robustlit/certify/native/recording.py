"""Turn one real forward pass into a graph, by watching the operators that PyTorch dispatches.

What is recorded is what ran, so overridden ``forward`` methods, hooks, parametrizations, shared modules, TorchScript
and exported programs need no case of their own, and the weights in the graph carry their autograd history. Whatever
touches a value derived from the image must have a rule, or the network is refused: no layer can be skipped.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from robustlit.certify.engine import UnsupportedNetwork
from robustlit.certify.exactness import running_layer
from robustlit.certify.native.graph import IMAGE, Graph, Op, Reshape, Step, ancestry
from robustlit.certify.native.rules import RULES, SHAPE_ONLY, Call, Refusal

_STALE = -1


class Recording(NamedTuple):
    graph: Graph
    logits: Tensor


def record(network: nn.Module, images: Tensor, *, training: bool) -> Recording:
    """Run the network once. Batch statistics, random masks and reduced precision are refused unless ``training``."""
    gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(gradients):  # inference mode dispatches other operators
        images = images.clone()  # the network may write to its input
        recorder = _Recorder(network, images, training)
        with _NoEscape(recorder), recorder:
            logits = network(images)
    if not (isinstance(logits, Tensor) and logits.dim() == 2 and logits.shape[1] > 1):
        raise UnsupportedNetwork("bounds need a network that returns one (N, K) tensor of logits, with K of 2 or more")
    output = recorder.numbers.get(id(logits), _STALE)
    if output == _STALE:
        raise UnsupportedNetwork("the native engine cannot follow how the network gets its logits from the image")
    graph = ancestry(recorder.graph, output)
    if any(number in graph and number != output for number in recorder.log_softmaxes):
        raise UnsupportedNetwork("the native engine bounds log_softmax only as the network's last operation")
    for finish in recorder.afterwards:
        finish()
    return Recording(graph, logits)


class _Recorder(TorchDispatchMode):
    def __init__(self, network: nn.Module, images: Tensor, training: bool) -> None:
        super().__init__()
        self.network, self.training, self.count = network, training, len(images)
        shape = tuple(images.shape[1:])
        self.graph: Graph = {IMAGE: Step(Reshape(shape), (), shape)}
        self.numbers: dict[int, int] = {}
        self.by_storage: dict[int, list[Tensor]] = {}  # also keeps the tensors alive, and so their ids unique
        self.log_softmaxes: list[int] = []
        self.afterwards: list[Any] = []
        self._track(images, IMAGE)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first call imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        varying = [leaf for leaf in tree_leaves((args, kwargs)) if self.varies(leaf)]
        if not varying or name in SHAPE_ONLY:
            return func(*args, **kwargs)
        in_place = name.endswith("_")
        try:
            rule = RULES.get(name.removesuffix("_"))
            if rule is None or "out" in kwargs:
                raise Refusal(f"it uses {name}")
            sources = tuple(self.numbers.get(id(tensor), _STALE) for tensor in varying)
            if _STALE in sources:
                raise Refusal("it reads memory that was changed in place through another view")
            given = _by_name(func, args, kwargs)
            if in_place and not self.varies(args[0]):
                given["self"] = args[0].clone()
            result = func(*args, **kwargs)
            results = tree_leaves(result)
            output = results[0]
            if output.shape[:1] != (self.count,) or not output.is_floating_point():
                raise Refusal(f"its {name} does not give one row of floats for each image")
            call = Call(func, given, varying, results, self.training, self.afterwards)
            number = self._add(rule(call), sources, tuple(output.shape[1:]))
        except Refusal as refusal:
            raise self.refusal(str(refusal)) from None
        if name == "_log_softmax":
            self.log_softmaxes.append(number)
        if in_place:
            before = self.numbers.get(id(output))
            for alias in self.by_storage.get(_address(output), ()):
                same = self.numbers[id(alias)] == before and alias.is_set_to(output)
                self.numbers[id(alias)] = number if same else _STALE
        self._track(output, number)
        for extra in results[1:]:  # such as the indices of a max pool
            self._track(extra, _STALE)
        return result

    def varies(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.layout == torch.strided and _address(value) in self.by_storage

    def refusal(self, reason: str) -> UnsupportedNetwork:
        return UnsupportedNetwork(f"the native engine cannot bound {running_layer(self.network)}: {reason}")

    def _add(self, ops: list[Op | None], sources: tuple[int, ...], shape: tuple[int, ...]) -> int:
        """A rule gives no operation for a copy, and else its own, after any that prepare each of its inputs."""
        if not ops:
            return sources[0]
        *first, last = ops
        inputs = list(sources)
        for position, op in enumerate(first):
            if op is not None:
                inputs[position] = self._append(op, (sources[position],), self.graph[sources[position]].shape)
        assert last is not None
        return self._append(last, tuple(inputs), shape)

    def _append(self, op: Op, inputs: tuple[int, ...], shape: tuple[int, ...]) -> int:
        self.graph[len(self.graph)] = Step(op, inputs, shape)
        return len(self.graph) - 1

    def _track(self, tensor: Tensor, number: int) -> None:
        if tensor.numel():
            self.numbers[id(tensor)] = number
            self.by_storage.setdefault(_address(tensor), []).append(tensor)


class _NoEscape(TorchFunctionMode):
    """Catches the few ways of reading a tensor that dispatch no operator."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("numpy", "tolist", "__array__", "__dlpack__") and self.recorder.varies(args[0]):
            raise self.recorder.refusal(f"it takes values out of PyTorch with {name}")
        return func(*args, **(kwargs or {}))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    parameters = func._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs
