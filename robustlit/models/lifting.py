"""Turning an exported graph of ATen operators back into the ``torch.nn`` layers that verifiers know."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from robustlit.torch_private import is_operator, schema_of
from robustlit.watching import by_name

Arguments = dict[str, Any]


def as_plain_layers(module: fx.GraphModule) -> fx.GraphModule | None:
    """The same function in float32 and for any batch size; None unless every operator has an exact counterpart."""
    graph, parts = fx.Graph(), nn.Module()
    values: dict[fx.Node, Any] = {}  # a node of the new graph, or a stored tensor

    def traced(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        parts.register_buffer(name := f"constant{len(graph.nodes)}", value.detach().float())
        return graph.get_attr(name)

    for node in module.graph.nodes:
        if node.op == "placeholder":
            values[node] = graph.placeholder("images")
        elif node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node.op == "output":
            graph.output(values[node.args[0]])
        elif not is_operator(node.target):
            return None
        elif (name := node.target.overloadpacket.__name__) == "sym_size":
            values[node] = None  # fit only for a reshape, which goes by the traced shapes
        else:
            given: Any = fx.node.map_arg(by_name(node.target, node.args, node.kwargs), values.__getitem__)
            source, *rest = given.values()
            if name not in _RESHAPES and any(values[operand] is None for operand in node.all_input_nodes):
                return None
            if name.endswith("_") and not _is_sole_reader(node):
                return None
            name = name.removesuffix("_")
            if name in _ARITHMETIC:
                if not _is_plain_arithmetic(node, given):
                    return None
                values[node] = graph.call_function(_ARITHMETIC[name], (traced(source), traced(rest[0])))
            elif not isinstance(source, fx.Node) or any(isinstance(value, fx.Node) for value in rest):
                return None
            elif name in _IDENTITIES:
                values[node] = source
            elif (layer := _layer(name, node, given)) is not None:
                parts.add_module(key := f"layer{len(graph.nodes)}", layer)
                values[node] = graph.call_module(key, (source,))
            else:
                return None
    return fx.GraphModule(parts, graph).float().eval()


_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_RESHAPES = {"flatten", "view", "reshape"}
# A program whose dropout is active has been refused before.
_IDENTITIES = {"dropout", "feature_dropout", "contiguous", "clone"}


def _is_sole_reader(node: fx.Node) -> bool:
    """Whether nothing else can see what this in-place operator overwrites, directly or through a view."""
    source: Any = node.args[0]
    while len(source.users) == 1 and source.op == "call_function":
        if (
            source.target.overloadpacket.__name__.removesuffix("_") not in _IDENTITIES
            and not schema_of(source.target).returns[0].alias_info
        ):
            return True
        source = source.args[0]
    return False


def _is_plain_arithmetic(node: fx.Node, given: Arguments) -> bool:
    """Whether it acts on each image alone: a constant must not have a row for each image of the traced batch."""
    operands, rank = (given["self"], given["other"]), node.meta["val"].ndim
    return (
        given.get("alpha", 1) == 1
        and given.get("rounding_mode") is None
        and all(isinstance(operand, fx.Node | Tensor | int | float) for operand in operands)
        and any(isinstance(operand, fx.Node) for operand in operands)
        and all(operand.ndim < rank or len(operand) == 1 for operand in operands if isinstance(operand, Tensor))
        and all(arg.meta["val"].ndim == rank for arg in node.all_input_nodes if arg.op != "get_attr")
    )


def _layer(name: str, node: fx.Node, given: Arguments) -> nn.Module | None:
    if name in _RESHAPES:
        before, after = node.all_input_nodes[0].meta["val"].shape, node.meta["val"].shape
        return nn.Flatten() if len(after) == 2 and str(after[0]) == str(before[0]) else None
    if name == "mean" and node.all_input_nodes[0].meta["val"].ndim == 4:
        if {axis % 4 for axis in given.get("dim") or ()} != {2, 3}:
            return None
        return nn.AdaptiveAvgPool2d(1) if given["keepdim"] else nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    if name == "batch_norm":
        return _batch_norm(given, rank=node.meta["val"].ndim)
    return _LAYERS[name](given) if name in _LAYERS else None


def _filled(layer: nn.Module, given: Arguments, *names: str) -> nn.Module:
    for name in names:
        if given[name] is not None:
            getattr(layer, name).data = given[name].detach()
    return layer


def _conv(given: Arguments) -> nn.Module:
    outputs, inputs, *kernel = given["weight"].shape
    options = {name: _pair(given[name]) for name in ("stride", "padding", "dilation")}
    groups, bias = given["groups"], given["bias"] is not None
    layer = nn.Conv2d(inputs * groups, outputs, _pair(kernel), groups=groups, bias=bias, **options)
    return _filled(layer, given, "weight", "bias")


def _linear(given: Arguments) -> nn.Module | None:
    if given["weight"].ndim != 2:
        return None
    outputs, inputs = given["weight"].shape
    return _filled(nn.Linear(inputs, outputs, bias=given["bias"] is not None), given, "weight", "bias")


def _batch_norm(given: Arguments, *, rank: int) -> nn.Module | None:
    if rank not in (2, 4):
        return None
    layer = (nn.BatchNorm2d if rank == 4 else nn.BatchNorm1d)(len(given["running_mean"]), eps=given["eps"])
    return _filled(layer, given, "weight", "bias", "running_mean", "running_var")


def _window(given: Arguments) -> Arguments:
    size = _pair(given["kernel_size"])
    stride = _pair(given["stride"] or size)
    return {"kernel_size": size, "stride": stride, "padding": _pair(given["padding"]), "ceil_mode": given["ceil_mode"]}


def _pair(value: Any) -> Any:
    return value if isinstance(value, str | int) else (value[0], value[-1])


_LAYERS: dict[str, Callable[[Arguments], nn.Module | None]] = {
    "conv2d": _conv,
    "linear": _linear,
    "relu": lambda _: nn.ReLU(),
    "max_pool2d": lambda given: nn.MaxPool2d(**_window(given), dilation=_pair(given["dilation"])),
    "avg_pool2d": lambda given: nn.AvgPool2d(
        **_window(given), count_include_pad=given["count_include_pad"], divisor_override=given["divisor_override"]
    ),
    "adaptive_avg_pool2d": lambda given: (
        None if None in given["output_size"] else nn.AdaptiveAvgPool2d(_pair(given["output_size"]))
    ),
}
