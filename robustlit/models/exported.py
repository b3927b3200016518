"""Making a ``torch.export`` program behave like an ordinary network: any batch size, any device, ``eval()``."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from robustlit.errors import InputError
from robustlit.plugins.importing import blamed_on
from robustlit.settings.model import Shape
from robustlit.torch_private import is_operator, schema_of
from robustlit.watching import by_name

_RESHAPES = ("flatten", "view", "reshape")
_ON_IMAGES = ("conv2d", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d")
# A program whose dropout or batch norm is in training mode has been refused before these are looked at.
_ON_ROWS = ("linear", "batch_norm", "dropout", "feature_dropout", "contiguous")


class ExportedNetwork(nn.Module):
    """Runs a graph only on batch sizes that it was exported for, since its reshapes may have them built in."""

    def __init__(self, graph: fx.GraphModule, *, batch_sizes: range, dtype: torch.dtype) -> None:
        super().__init__()
        self.graph = graph
        self.batch_sizes = batch_sizes
        self.dtype = dtype

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self._run(batch) for batch in images.split(self.batch_sizes[-1])])

    def _run(self, images: Tensor) -> Tensor:
        padding = images.new_zeros(max(self.batch_sizes[0] - len(images), 0), *images.shape[1:])
        return self.graph(torch.cat([images, padding]).to(self.dtype))[: len(images)].float()


def network_of(program: ExportedProgram) -> nn.Module:
    example = _example_input(program)
    if len(program.graph_signature.user_outputs) != 1:
        raise InputError("the exported program must return one tensor of logits, and nothing else")
    with blamed_on("cannot use the exported program"):
        graph = _portable(move_to_device_pass(program, "cpu").module(check_guards=False))
        if _free_batch_size(graph):
            return ExportedNetwork(graph.float(), batch_sizes=range(1, 2**31), dtype=torch.float32)
        return ExportedNetwork(graph, batch_sizes=_batch_sizes(program), dtype=example.dtype)


def input_shape(program: ExportedProgram) -> Shape:
    """The size of the example images, also where the program takes other sizes."""
    _, channels, height, width = map(_traced, _example_input(program).shape)
    return channels, height, width


def _free_batch_size(module: fx.GraphModule) -> bool:
    """Let the graph take a whole batch at once, if each of its operators acts on each image alone."""
    varying, reshapes = set(module.graph.find_nodes(op="placeholder")), []
    for node in module.graph.nodes:
        if node.op != "call_function" or varying.isdisjoint(node.all_input_nodes):
            continue
        if _name(node) == "sym_size" and all(_name(user) in _RESHAPES for user in node.users):
            continue
        if not _keeps_images_apart(node, varying):
            return False
        varying.add(node)
        reshapes += [node] if _name(node) in _RESHAPES else []
    for node in reshapes:
        node.target, node.args, node.kwargs = torch.ops.aten.flatten.using_ints, (node.args[0], 1), {}
    module.recompile()
    return True


def _keeps_images_apart(node: fx.Node, varying: set[fx.Node]) -> bool:
    """Whether the result has a row for each image, from that image alone, as each of the ``varying`` nodes has."""
    operator: Any = node.target
    if not is_operator(operator) or not isinstance(result := node.meta.get("val"), Tensor):
        return False
    operands: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), operands.append)
    name, (source, *others) = _name(node), operands
    if torch.Tag.pointwise in operator.tags and (source in varying or not schema_of(operator).is_mutable):
        # A constant must not have a row for each image of the traced batch.
        values = [(operand in varying, operand.meta.get("val")) for operand in operands]
        return all(
            isinstance(value, Tensor) and (value.ndim == result.ndim if varies else _is_shared(value, result))
            for varies, value in values
        )
    if not varying.isdisjoint(others):
        return False
    given = source.meta["val"]
    if name in _RESHAPES:
        return result.ndim == 2 and str(result.shape[0]) == str(given.shape[0])
    if name == "mean":
        return all(axis % given.ndim for axis in by_name(node.target, node.args, node.kwargs).get("dim") or (0,))
    return (name in _ON_ROWS and given.ndim > 1) or (name in _ON_IMAGES and given.ndim == 4)


def _is_shared(constant: Tensor, result: Tensor) -> bool:
    return constant.ndim < result.ndim or str(constant.shape[0]) == "1"


def _name(node: fx.Node) -> str:
    operator: Any = node.target
    return operator.overloadpacket.__name__.removesuffix("_") if is_operator(operator) else ""


def _batch_sizes(program: ExportedProgram) -> range:
    size: Any = _example_input(program).shape[0]
    if isinstance(size, int) or not size.node.expr.is_Symbol:
        return range(_traced(size), _traced(size) + 1)
    allowed = program.range_constraints[size.node.expr]
    # Tracing assumes that a dynamic size is not 1.
    return range(max(int(allowed.lower), 2), int(min(allowed.upper, 2**31)) + 1)


def _traced(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint or 2)


def _example_input(program: ExportedProgram) -> Tensor:
    names = program.graph_signature.user_inputs
    inputs = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    if len(names) != 1 or len(inputs) != 1 or not isinstance(inputs[0], Tensor) or inputs[0].ndim != 4:
        raise InputError("the exported program must take one (N, C, H, W) tensor of images, and nothing else")
    if not inputs[0].is_floating_point():
        raise InputError(f"the exported program takes {inputs[0].dtype}; it must take floats in [0, 1]")
    return inputs[0]


def _portable(module: fx.GraphModule) -> fx.GraphModule:
    """The same graph from one tensor to one tensor, with no guards and on whichever device its input is."""
    graph = fx.Graph()
    (result,) = graph.graph_copy(module.graph, {})  # type: ignore[misc]
    graph.output(result)
    (images,) = graph.find_nodes(op="placeholder")
    with graph.inserting_after(images):
        device = graph.call_function(getattr, (images, "device"))
    for node in list(graph.nodes):
        if str(node.target) == "aten._assert_tensor_metadata.default":
            graph.erase_node(node)
        elif is_operator(node.target):
            _refuse_training_mode(node)
            for index, argument in enumerate(schema_of(node.target).arguments):
                if argument.name == "device" and index < len(node.args):
                    node.update_arg(index, device)
            if node.kwargs.get("device") is not None:
                node.update_kwarg("device", device)
    if not device.users:
        graph.erase_node(device)
    # Built from a module, a GraphModule registers constant tensors as buffers, so they move with it.
    return fx.GraphModule(module, graph)


def _refuse_training_mode(node: fx.Node) -> None:
    name, given = str(node.target), by_name(node.target, node.args, node.kwargs)
    training = given.get("training") or given.get("train") or given.get("dropout_p")
    if training and given.get("p") != 0 and "instance_norm" not in name:
        raise InputError(f"the program was exported in training mode ({name}); call .eval() before exporting")
