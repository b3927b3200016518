"""Deterministic bounds against auto_LiRPA: a training step of CNN7, and certifying MNIST with the whole command."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import argument_parser, command, print_table, race, timed
from robustlit.certify import BoundEngine, make_engine
from robustlit.certify.engine import margin_spec, other_classes
from robustlit.certify.lirpa_bridge import bounded_module, perturbed
from robustlit.certify.smoothing.runner import resolve_precision
from robustlit.models.architectures import cnn7, small_cnn
from robustlit.modules.certified import margin_loss, mixed_margins
from robustlit.threat import Threat

SHAPE, CLASSES = (3, 32, 32), 10
TRAINING, CERTIFYING = Threat(eps=8 / 255), Threat(eps=0.1)
PEER_IMAGES = 500
PEER_SETTINGS = (("patches", 5), ("patches", 10), ("patches", 25), ("matrix", 1))


def spec_for(logits: Tensor, reference: Tensor) -> Tensor:
    return margin_spec(reference[:, None], other_classes(reference, CLASSES), logits)


def our_loss(engine: BoundEngine, images: Tensor, labels: Tensor, beta: float) -> Tensor:
    return margin_loss(mixed_margins(engine.propagate(images, TRAINING), labels, beta=beta), labels)


def peer_loss(bounded: Any, images: Tensor, labels: Tensor, beta: float) -> Tensor:
    """The calls of auto_LiRPA's own training example."""
    spec = spec_for(bounded(perturbed(images, TRAINING)), labels)
    margins = bounded.compute_bounds(C=spec, IBP=True, method=None)[0]
    if beta:
        backward = bounded.compute_bounds(C=spec, IBP=False, method="backward", bound_upper=False)[0]
        margins = beta * backward + (1 - beta) * margins
    return margin_loss(F.pad(margins, (1, 0)), torch.zeros_like(labels))


def plain_loss(network: nn.Module, images: Tensor, labels: Tensor, beta: float) -> Tensor:
    return F.cross_entropy(network(images.contiguous(memory_format=torch.channels_last)), labels)


def step(owner: nn.Module, loss: Callable[[], Tensor], device: torch.device, precision: str) -> float:
    owner.zero_grad()
    with torch.autocast(device.type, dtype=torch.bfloat16, enabled=precision == "bfloat16"):
        value = loss()
    value.backward()
    return value.item()  # also waits for a GPU


def training_steps(device: torch.device, batch_size: int) -> None:
    torch.manual_seed(0)
    network = cnn7(SHAPE, CLASSES).to(device)
    images, labels = torch.rand(batch_size, *SHAPE, device=device), torch.randint(CLASSES, (batch_size,), device=device)
    losses: dict[str, tuple[nn.Module, Callable[..., Tensor]]] = {"plain": (network, partial(plain_loss, network))}
    for name, compile in (("native", False), ("compiled", True)):
        engine = make_engine(network, SHAPE, engine="native", training=True, compile=compile)
        losses[name] = network, partial(our_loss, engine)
    for mode in ("patches", "matrix"):
        bounded = bounded_module(network, images[:2], conv_mode=mode)
        bounded.train()
        losses[mode] = bounded, partial(peer_loss, bounded)
    rows = []
    for precision in ("float32", "bfloat16") if resolve_precision("half", device) == "bfloat16" else ("float32",):
        for method, beta in (("IBP", 0.0), ("CROWN-IBP", 0.5)):
            steps = {
                name: partial(step, owner, partial(loss, images, labels, beta), device, precision)
                for name, (owner, loss) in losses.items()
            }
            values = [work() for work in steps.values()][1:]  # also the warm-up
            if precision == "float32":
                np.testing.assert_allclose(values, values[0], rtol=1e-2)
            seconds = race(steps, rounds=2, warm_up=False)
            peer = min(seconds["patches"], seconds["matrix"])
            ours = [f"{seconds[name]:.3g} ({peer / seconds[name]:.2f}x)" for name in ("native", "compiled")]
            rows.append([method, precision, seconds["patches"], seconds["matrix"], *ours, seconds["plain"]])
    header = ["Method", "Precision", "auto_LiRPA, patches", "auto_LiRPA, matrix", "native", "compiled", "No bounds"]
    print_table(f"Seconds for the loss and gradients of CNN7, on {batch_size} CIFAR-sized images", header, rows)


@torch.no_grad()
def peer_seconds(network: nn.Module, images: Tensor, method: str, mode: str, batch_size: int) -> float:
    """Seconds an image in auto_LiRPA's bare loop, without its start-up."""
    bounded = bounded_module(network, images[:batch_size], conv_mode=mode)
    bounded.eval()
    for relu in bounded.relus:
        relu.relu_options = "same-slope" if method == "dual" else "adaptive"

    def bound(images: Tensor) -> None:
        for batch in images.split(batch_size):
            logits = network(batch)
            spec = spec_for(logits, logits.argmax(dim=1))
            bounded.compute_bounds(x=(perturbed(batch, CERTIFYING),), C=spec, method="CROWN", bound_upper=False)

    bound(images[:batch_size])
    return timed(partial(bound, images))[1] / len(images)


def evaluated(data: Path, method: str) -> tuple[dict[str, Any], float]:
    """The certified accuracy that `robustlit evaluate` reports, and its peak memory in GB."""
    with tempfile.TemporaryDirectory() as out:
        options = ["model.name=small_cnn", f"data.path={data / 'mnist.npz'}", f"threat.eps={CERTIFYING.eps}"]
        options += [f"certify.method={method}", "attack.suite=none", f"out={out}"]
        _, megabytes = command("evaluate", data / "wong-kolter-mnist.pth", *options)
        metrics = json.loads((Path(out) / "report.json").read_text())["metrics"]
    return metrics["clean/certified_accuracy"], megabytes / 2**10


def certifying(data: Path, device: torch.device) -> None:
    # Ours run first: on Linux a child's peak memory starts from what its parent holds.
    ours = {method: timed(partial(evaluated, data, method)) for method in ("crown", "dual")}
    network = small_cnn((1, 28, 28), CLASSES).eval().to(device)
    network.load_state_dict(torch.load(data / "wong-kolter-mnist.pth", map_location=device, weights_only=True))
    with np.load(data / "mnist.npz") as mnist:
        images = torch.from_numpy(mnist["x_test"][:PEER_IMAGES]).view(-1, 1, 28, 28).to(device) / 255
    fastest = min(PEER_SETTINGS, key=lambda setting: peer_seconds(network, images[:50], "crown", *setting))
    rows = []
    for method, ((certified, memory), seconds) in ours.items():
        peer = peer_seconds(network, images, method, *fastest) * certified["n"]
        rows.append([method, f"{certified['value']:.2%}", seconds, memory, peer, f"{peer / seconds:.1f}x"])
    header = ["Method", "Certified", "Whole command, s", "Peak GB", "auto_LiRPA, s", "Faster"]
    peer_note = f"auto_LiRPA in {fastest[0]} mode on batches of {fastest[1]}, scaled from {PEER_IMAGES} images"
    print_table(f"Wong and Kolter's network on the MNIST test set; {peer_note}", header, rows)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=["certifying", "training"])
    parser.add_argument("--batch-size", type=int, default=64, help="of the training step")
    arguments, device = parser.parse_args(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if arguments.only != "training":
        certifying(arguments.data, device)
    if arguments.only != "certifying":
        training_steps(device, arguments.batch_size)


if __name__ == "__main__":
    main()
