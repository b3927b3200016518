"""Showing that a network is one fixed function of each image, however it is called."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

import torch
from torch import Tensor, nn

from robustlit.certify.capture.graph import Graph, fold_scales, output_of, same_graph, structure
from robustlit.certify.capture.memory import Memory
from robustlit.certify.capture.refusals import OnlyForTraining, unboundable
from robustlit.certify.capture.rules import translate
from robustlit.certify.capture.state import state_read_by
from robustlit.certify.capture.tape import Tape, are_logits, record
from robustlit.certify.exactness import probe_images
from robustlit.models.checks import batch_sizes_of
from robustlit.modes import as_deployed, device_of, keeping_random_state
from robustlit.randomness import global_states, randomness_of

_LARGEST_BATCH = 512
_CHANGES = "it changes from call to call; does it draw random numbers, or keep state between calls?"
_BY_BATCH = "what it computes depends on the size of the batch"
_TRIALS: list[tuple[int, Callable[[], AbstractContextManager[object]], str]] = [
    (2, torch.no_grad, _CHANGES),
    (2, torch.no_grad, _CHANGES),
    (1, torch.no_grad, _BY_BATCH),
    (3, torch.no_grad, _BY_BATCH),
    (4, torch.enable_grad, "what it computes depends on whether gradients are on, or on the size of the batch"),
    (5, torch.inference_mode, "what it computes depends on inference mode, or on the size of the batch"),
]
"""A batch size, a mode, and what it means if the graph then differs. No size returns, since caches may go by it."""


class Capture:
    """A network as a graph. Making one refuses a network that no graph describes, and leaves it as it was.

    With ``training`` it lets pass what only training may use: batch statistics and reduced precision.
    """

    def __init__(self, network: nn.Module, shape: Sequence[int], *, training: bool) -> None:
        self.network, self.shape, self.training = network, tuple(shape), training
        self._sizes = batch_sizes_of(network)
        self._held: Graph | None = None
        self.sample = self._audit()
        """The graph as it was when the network was last examined."""

    def graph(self, images: Tensor) -> Graph:
        """In eval mode, with the weights of the moment."""
        if self._held is not None:
            return self._held
        with as_deployed(self.network):
            return translate(self._record(images[:2]), training=False)

    def train(self, images: Tensor) -> tuple[Graph, Tensor]:
        """The graph and the logits of one pass in the network's own modes, with gradients through both."""
        gradients = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(gradients):
            tape = record(self.network, images)
            return translate(tape, training=True), tape.logits

    @contextmanager
    def holding(self, images: Tensor) -> Iterator[Tensor]:
        """Give the network's logits, and for as long as the block lasts, the graph of the very pass that gave them."""
        with as_deployed(self.network):
            states = global_states(images.device)
            graph = self.graph(images) if len(images) else self.sample
            if states != global_states(images.device) or structure(graph) != structure(self.sample):
                self.sample = self._audit()  # the network has been changed
            logits = [images.new_zeros(0, *graph[output_of(graph)].shape)]
            for part in images.split(min(_LARGEST_BATCH, self._sizes[-1])) if len(images) else ():
                tape = self._record(part, sealed=False)
                _require_same(graph, tape, f"{_BY_BATCH}, or changes from call to call")
                logits.append(tape.logits[: len(part)])
        self._held = graph
        try:
            yield torch.cat(logits)
        finally:
            self._held = None

    def _audit(self) -> Graph:
        network, history = self.network, Memory()
        with as_deployed(network), keeping_random_state(device_of(network)):
            images = probe_images(network, self.shape, seed=0)
            if (randomness := randomness_of(network, images)) and randomness.source:
                raise unboundable("the network", f"it draws random numbers from {randomness.source} even in eval mode")
            if name := state_read_by(network, images):
                raise unboundable("the network", f"it keeps state between calls, in {name!r}")
            try:
                graph = translate(self._record(images, history=history), training=False)
            except OnlyForTraining:
                if not self.training:
                    raise
                return self.train(images)[0]
            for seed, (count, mode, reason) in enumerate(_TRIALS, start=1):
                trial = probe_images(network, self.shape, seed=seed, count=count)
                with mode():
                    try:
                        tape = self._record(trial.requires_grad_(torch.is_grad_enabled()), history=history)
                    except Exception:
                        if self._answers(trial):
                            raise
                        continue  # where the network gives no answer, it gives no wrong one
                _require_same(graph, tape, reason)
            # Without a history, the tape holds the constants themselves, and so their values after the call.
            return _require_same(graph, self._record(images), "it changes a constant after reading it, outside PyTorch")

    def _answers(self, images: Tensor) -> bool:
        with suppress(Exception):  # the user's code may fail in any way
            return are_logits(self.network(images.clone()), images)
        return False

    def _record(self, images: Tensor, *, sealed: bool = True, history: Memory | None = None) -> Tape:
        """An exported program takes only some sizes of batch."""
        count = min(max(len(images), self._sizes[0]), self._sizes[-1])
        batch = images if count == len(images) else images[torch.arange(count) % len(images)]
        return record(self.network, batch, sealed=sealed, history=history)


def _require_same(graph: Graph, tape: Tape, reason: str) -> Graph:
    """Scales are folded first, since PyTorch adds a bias apart from its layer in some modes only."""
    other = translate(tape, training=False)
    if not same_graph(fold_scales(graph), fold_scales(other)):
        raise unboundable("the network", reason)
    return other
