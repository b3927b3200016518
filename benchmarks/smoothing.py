"""Randomized smoothing: the draws that early stopping saves, how often it fails, and the time that a draw takes."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import argument_parser, print_table, race, timed
from robustlit.certify.certificate import ABSTAIN
from robustlit.certify.smoothing import SmoothedClassifier
from robustlit.certify.smoothing.fixed import FixedTest
from robustlit.certify.smoothing.runner import Runner, resolve_precision
from robustlit.certify.smoothing.sequential import SequentialTest
from robustlit.certify.smoothing.tally import Array, Decision
from robustlit.certify.smoothing.voting import Ballot
from robustlit.data import Batch, load_test_set, load_training_sets
from robustlit.models import build_network
from robustlit.seeding import Draws
from robustlit.settings.data import DataSettings
from robustlit.settings.model import ModelSettings
from robustlit.threat import Threat

N, ALPHA = 100_000, 0.001
IMAGES, MEASURING_DRAWS, REPEATS = 300, 4_000, 10
SIGMAS_ASKED = [[1.0], [2.0], [0.5, 1.0, 1.5, 2.0, 2.5, 3.0]]


def train(data: DataSettings, sigma: float, *, epochs: int) -> tuple[nn.Module, Batch]:
    """A small network briefly trained under noise, and a sample of test images."""
    torch.manual_seed(0)
    training = load_training_sets(data, seed=0).train
    images, labels, _ = training.batch(slice(None))
    statistics = {"mean": images.mean(dim=(0, 2, 3)), "std": images.std(dim=(0, 2, 3))}
    network = build_network(ModelSettings(), shape=training.shape, classes=len(training.classes), **statistics)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(128):
            optimizer.zero_grad()
            F.cross_entropy(network(images[rows] + sigma * torch.randn_like(images[rows])), labels[rows]).backward()
            optimizer.step()
    return network.eval(), load_test_set(data).sample(IMAGES, seed=0).batch(slice(None))


@torch.no_grad()
def vote_shares(network: nn.Module, batch: Batch, sigma: float) -> Array:
    noise = Draws.of(batch.indices, "shares", device=batch.images.device)
    ballot = Ballot(Runner(network, batch.images, "float32"), batch.images, noise, sigma=sigma, batch_size=256)
    return ballot(np.arange(len(batch.images)), MEASURING_DRAWS) / MEASURING_DRAWS


def simulate(
    test: FixedTest | SequentialTest, shares: Array, radii: Sequence[float], *, targets: bool = False
) -> tuple[Decision, float]:
    """The test's decisions on votes drawn from these shares, and its mean draws an image."""
    random, used = np.random.default_rng(0), []

    def draw(rows: Array, count: int) -> Array:
        used.append(len(rows) * count)
        return random.multinomial(count, shares[rows])

    wanted = np.full_like(shares[:, :-1], targets, dtype=bool)
    return test.certify(draw, wanted, eps=radii[0], radii=np.array(radii)), sum(used) / len(shares)


def savings(name: str, network: nn.Module, batch: Batch, sigma: float) -> list[list[object]]:
    shares = vote_shares(network, batch, sigma).repeat(REPEATS, axis=0)
    labels = batch.labels.numpy().repeat(REPEATS)

    def accuracy(decision: Decision, radii: Sequence[float]) -> Array:
        return 100 * ((decision.prediction == labels) & (decision.radius >= np.array(radii)[:, None])).mean(axis=1)

    fixed, _ = simulate(FixedTest(N, ALPHA), shares, [0])
    rows: list[list[object]] = []
    for radii in SIGMAS_ASKED:
        early, draws = simulate(SequentialTest(N, ALPHA), shares, radii)
        asked = ", ".join(f"{radius * sigma:g}" for radius in radii)
        certified = ", ".join(f"{value:.1f}" for value in accuracy(fixed, radii))
        lost, clean_lost = ((accuracy(fixed, at) - accuracy(early, at)).max() for at in (radii, [0]))
        rows.append(
            [name, sigma, asked, certified, round(draws), f"{N / draws:.1f}x", f"{lost:.2f}", f"{clean_lost:.2f}"]
        )
    return rows


def whole_certificates(network: nn.Module, batch: Batch, sigma: float) -> None:
    rows = []
    for stop_early, count in ((False, 3), (True, IMAGES)):
        smoothed = SmoothedClassifier(network, sigma=sigma, stop_early=stop_early)
        _, seconds = timed(partial(smoothed.certify, batch.images[:count], Threat(norm="l2", eps=sigma)))
        rows.append([str(stop_early).lower(), count, round(smoothed.draws / count), seconds / count])
    header = ["stop_early", "Images", "Draws an image", "Seconds an image"]
    print_table(f"Real runs on the digits at radius {sigma}", header, rows)


def failure_rates(runs: int = 20_000) -> None:
    """Each case puts the vote shares exactly where a claim turns false."""
    cases = {
        "a tie": ([0.5, 0.5], False),
        "exactly at 1 sigma": ([0.8413, 0.1587], False),
        "exactly at 2 sigma": ([0.97725, 0.02275], False),
        "four targets exactly at the edge": ([0.6, 0.1, 0.1, 0.1, 0.1], True),
    }
    rows = []
    for name, (shares, targets) in cases.items():
        truth = max(ndtri(shares[0]), 0)
        edge = max((ndtri(shares[0]) - ndtri(shares[1])) / 2, 1e-9)
        for alpha in (0.05, ALPHA):
            row: list[object] = [name, alpha]
            for test in (FixedTest(N, alpha), SequentialTest(N, alpha)):
                found, _ = simulate(test, np.tile([*shares, 0], (runs, 1)), [edge], targets=targets)
                wrong = ~np.isin(found.prediction, [0, ABSTAIN]) | (found.radius > truth) | found.ruled_out.any(axis=1)
                row.append(f"{wrong.mean():.5f}")
            rows.append(row)
    header = ["Worst case", "alpha", "Fixed n", "Stopping early"]
    print_table(f"Share of {runs:,} simulated certificates with any false claim", header, rows)


@torch.no_grad()
def plain_loop(network: nn.Module, image: Tensor, *, sigma: float, draws: int, batch_size: int) -> Tensor:
    """The loop that the paper describes."""
    votes = torch.zeros(10, dtype=torch.long, device=image.device)
    for _ in range(draws // batch_size):
        batch = image.repeat(batch_size, 1, 1, 1)
        votes += network(batch + sigma * torch.randn_like(batch)).argmax(dim=1).bincount(minlength=10)
    return votes.cpu()


def time_a_draw() -> None:
    device, draws, sizes = ("cuda", 2**15, (1024, 4096)) if torch.cuda.is_available() else ("cpu", 1024, (32, 1024))
    network = build_network(ModelSettings(name="resnet110"), shape=(3, 32, 32), classes=10).eval().to(device)
    image = torch.rand(1, 3, 32, 32, device=device)
    contestants = {
        f"plain float32 loop, batches of {size}": partial(
            plain_loop, network, image, sigma=0.25, draws=draws, batch_size=size
        )
        for size in sizes
    }
    plain = list(contestants)
    for precision in sorted({"float32", resolve_precision("half", image.device)}):
        smoothed = SmoothedClassifier(network, sigma=0.25, n=draws, stop_early=False, precision=precision)
        contestants[f"robustlit, {precision}"] = partial(smoothed, image)
    seconds = race(contestants, warm_up=image.is_cuda)
    rows = [
        [name, 1000 * time / draws, *(f"{seconds[other] / time:.2f}x" for other in plain)]
        for name, time in seconds.items()
    ]
    print_table("Time a draw, ResNet-110", ["Loop", "ms a draw", *(f"Against the {name}" for name in plain)], rows)


def draws_saved(digits: tuple[nn.Module, Batch], photos: Path) -> None:
    rows = savings("digits", *digits, 0.5)
    if photos.is_file():
        rows += savings("CIFAR-10 sample", *train(DataSettings(path=str(photos)), 0.25, epochs=8), 0.25)
    print_table(
        f"Draws against {N:,} an image, simulated from a small CNN's vote shares on {IMAGES} test images",
        ["Data", "sigma", "Radii", "Certified % at fixed n", "Draws", "Fewer", "Most points lost", "Clean points lost"],
        rows,
    )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=["draws", "time"])
    arguments = parser.parse_args()
    digits = train(DataSettings(name="digits"), 0.5, epochs=10)
    if arguments.only != "time":
        draws_saved(digits, arguments.data / "cifar10-jpeg-sample.zip")
        failure_rates()
    if arguments.only != "draws":
        whole_certificates(*digits, 0.5)
        time_a_draw()


if __name__ == "__main__":
    main()
