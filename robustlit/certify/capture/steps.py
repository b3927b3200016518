"""What a rule is given: one entry of the tape, and the means to add steps to the graph."""

from collections.abc import Callable, Sequence
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor

from robustlit.certify.capture.graph import IMAGE, Foreign, Graph, Mix, Op, Reshape, Scale, Step
from robustlit.certify.capture.memory import Value
from robustlit.certify.capture.tape import Entry, Tape
from robustlit.watching import each_leaf


class Refusal(Exception):
    """Why one call cannot be bounded."""


class Draft:
    """A graph in the making, and the step that gives each value."""

    def __init__(self, tape: Tape, *, training: bool) -> None:
        self.count, self.device, self.training = len(tape.logits), tape.logits.device, training
        shape = tuple(tape.image.shape[1:])
        self.graph: Graph = {IMAGE: Step(Reshape(shape), (), shape)}
        self.numbers: dict[Value, int] = {tape.image: IMAGE}

    def add(self, op: Op, inputs: Sequence[int], shape: Sequence[int] | None = None) -> int:
        """A step, by default of its first input's shape."""
        shape = self.graph[inputs[0]].shape if shape is None else shape
        self.graph[len(self.graph)] = Step(op, tuple(inputs), tuple(shape))
        return len(self.graph) - 1

    def reshape(self, source: int, shape: tuple[int, ...]) -> int:
        """At most one step, since which reshapes PyTorch makes depends on the size of the batch."""
        if source != IMAGE and isinstance(self.graph[source].op, Reshape):
            source = self.graph[source].inputs[0]
        return source if self.graph[source].shape == shape else self.add(Reshape(shape), [source], shape)

    def permute(self, source: int, order: Sequence[int]) -> int:
        """``order`` counts the axes of one image."""
        dims, shape = [0, *(axis + 1 for axis in order)], [self.graph[source].shape[axis] for axis in order]
        return self.add(Mix(lambda x: x.permute(dims).contiguous(), f"permute {dims}"), [source], shape)


class Call:
    """An entry, and the result of it that is wanted."""

    def __init__(self, entry: Entry, position: int, draft: Draft) -> None:
        self.name, self.given, self.results, self.layer = entry
        self.varying, self.position, self.output, self.draft = entry.varying, position, entry.results[position], draft
        self.sources = [draft.numbers[value] for value in self.varying]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the output, for one image, with at least one axis. Rows that were merged into the batch stay apart."""
        sizes, count = tuple(self.output.shape), self.draft.count
        if not (sizes and all(sizes) and self.output.dtype.is_floating_point) or sizes[0] % count:
            raise Refusal(f"its {self.name} does not give one row of floats for each image")
        return (sizes[1:] or (1,)) if sizes[0] == count else (sizes[0] // count, *sizes[1:])

    @property
    def merged(self) -> bool:
        """Whether any of its values has several rows for an image."""
        return any(value.shape[:1] != (self.draft.count,) for value in (*self.varying, self.output))

    @property
    def recipe(self) -> str:
        def plain(argument: Any) -> Any:
            return (
                argument.tolist() if isinstance(argument, Tensor) else "x" if isinstance(argument, Value) else argument
            )

        settings = [each_leaf(plain, value) for name, value in self.given.items() if name not in ("weight", "bias")]
        return f"{self.name} {settings} {self.position}"

    def only(self, name: str) -> Value:
        if len(self.varying) > 1 or self.varying[0] is not self.given[name]:
            raise Refusal(f"its {self.name} is not linear in the image")
        return self.varying[0]

    def spare_batch(self, dims: Sequence[int] | None, rank: int | None = None) -> None:
        if not dims or any(dim % (rank or self.varying[0].dim()) == 0 for dim in dims):
            raise Refusal(f"its {self.name} mixes the images of a batch")

    def again(self) -> Callable[[Tensor], Tensor]:
        """The same call, out of place, on another first argument."""
        operator, position = getattr(torch.ops.aten, self.name), self.position
        rest = dict(list(self.given.items())[1:])

        def function(x: Tensor) -> Tensor:
            result = operator(x, **rest)
            result = result if isinstance(result, Tensor) else result[position]
            return result if result.dim() > 1 else result[:, None]

        return function

    def step(self, op: Op, sources: Sequence[int] | None = None) -> int:
        """A step of the output's shape, by default on the call's own inputs."""
        return self.draft.add(op, sources or self.sources, self.shape)

    def foreign(self, function: Callable[..., Tensor], sources: Sequence[int], weight: Tensor | None = None) -> int:
        """One of torch's own functions has no settings, and any other takes them from the call."""
        recipe = function.__name__ if isinstance(function, BuiltinFunctionType) else self.recipe
        return self.step(Foreign(function, recipe, self.name, self.layer, weight), sources)

    def operand(self, value: Value) -> int:
        """The step of an argument that is broadcast against the others, which must keep the images apart."""
        if value.dim() != self.output.dim() or value.shape[0] != self.output.shape[0]:
            raise Refusal(f"its {self.name} mixes the images of a batch")
        return self.draft.numbers[value]

    def widened(self, value: Value) -> int:
        """The same, broadcast to the output's shape."""
        source, shape = self.operand(value), self.shape
        if value.shape == self.output.shape:
            return source
        return self.step(Mix(lambda x: x.expand(-1, *shape).clone(), "expand"), [source])

    def scale(self, source: int, weight: Any, bias: Any) -> int:
        return self.step(Scale(self.constant(weight), self.constant(bias)), [source])

    def constant(self, numbers: Any) -> Tensor:
        """With as many axes as the step that it meets. Only in training may it differ by image, as dropout does."""
        dtype = torch.promote_types(self.output.dtype, torch.float32)
        tensor = torch.as_tensor(numbers, dtype=dtype, device=self.draft.device)
        tensor = tensor[(None,) * (self.output.dim() - tensor.dim())]
        if self.output.shape == (self.draft.count,):
            tensor = tensor[:, None]
        elif self.output.shape[0] != self.draft.count:
            tensor = tensor[None] if len(tensor) == 1 else tensor.unflatten(0, (self.draft.count, -1))
        return tensor if self.draft.training and self.output.shape[0] == self.draft.count else self.one_row(tensor)

    def one_row(self, rows: Tensor) -> Tensor:
        if len(rows) > 1 and not torch.equal(rows, rows[:1].expand_as(rows)):
            raise Refusal("it treats the images of a batch differently; does it draw random numbers?")
        return rows[:1]
