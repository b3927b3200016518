"""Our attacks against pyautoattack and torchattacks, on MNIST models that this script trains."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torchattacks
from pyautoattack import AutoAttack
from torch import Tensor, nn

from benchmarks.harness import argument_parser, print_table, race, timed
from robustlit.attacks import Victim, attack, check_masking, mistakes, training_pgd
from robustlit.attacks.baselines import one_search
from robustlit.certify import Verifier
from robustlit.data.imageset import Batch
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Threat


class Case(NamedTuple):
    model: str
    threat: Threat


CASES = {
    "standard": Case("standard", Threat(eps=0.1)),
    "adversarial": Case("adversarially trained", Threat(eps=0.3)),
    "adversarial_l2": Case("adversarially trained", Threat(norm="l2", eps=2.0)),
    "certified": Case("certified", Threat(eps=0.1)),
    "masking": Case("masking", Threat(eps=0.1)),
}


class Quantise(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return (images * 7).round() / 7


def small_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)),
    )


def mnist(data: Path, split: str, count: int) -> Batch:
    with np.load(data / "mnist.npz") as arrays:
        images, labels = (torch.from_numpy(arrays[f"{name}_{split}"][:count]) for name in "xy")
    return Batch(images.view(-1, 1, 28, 28) / 255, labels.long(), torch.arange(len(labels)))


def train(data: Path, *, eps: float) -> nn.Module:
    """One epoch; with ``eps``, against PGD whose radius grows over the first third."""
    torch.manual_seed(0)
    network, training = small_cnn(), mnist(data, "train", 60_000)
    batches = torch.randperm(len(training.labels)).split(64)
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=len(batches))
    for step, rows in enumerate(batches):
        images, labels, _ = training.rows(rows)
        loss = partial(nn.functional.cross_entropy, target=labels)
        threat = Threat(eps=eps * min(1, 3 * step / len(batches)))
        images = training_pgd(network, images, lambda logits, loss=loss: -loss(logits), threat, steps=4)
        optimizer.zero_grad()
        loss(network(images)).backward()
        optimizer.step()
        schedule.step()
    return network.eval()


@cache
def model(name: str, data: Path) -> nn.Module:
    if name == "certified":
        network = small_cnn()
        network.load_state_dict(torch.load(data / "wong-kolter-mnist.pth", map_location="cpu", weights_only=True))
        return network.eval()
    if name == "masking":
        return nn.Sequential(Quantise(), model("standard", data)).eval()
    return train(data, eps=0.3 if name == "adversarially trained" else 0)


def standing(network: nn.Module, batch: Batch, threat: Threat, examples: Tensor) -> float:
    """The percentage still right, judged alike for every contestant."""
    assert threat.at(threat.eps + 1e-5).contains(examples, around=batch.images).all()
    with torch.no_grad():
        right = [network(points).argmax(dim=1) == batch.labels for points in (batch.images, examples)]
    return 100 * (right[0] & right[1]).double().mean().item()


def ours(network: nn.Module, batch: Batch, threat: Threat, **settings: object) -> Tensor:
    wins = mistakes(batch.labels, 10)
    return attack(Victim(network), batch, wins, threat, AttackSettings.parse(settings), seed=0).examples


def certify_then_attack(network: nn.Module, batch: Batch, threat: Threat) -> Tensor:
    certified = Verifier(network, (1, 28, 28), method="auto", engine="auto").certify(batch.images, threat).certified
    examples = batch.images.clone()
    examples[~certified] = ours(network, batch.rows(~certified), threat, suite="strong")
    return examples


def autoattack(network: nn.Module, batch: Batch, threat: Threat) -> Tensor:
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    adversary = AutoAttack(
        network, norm="Linf" if threat.norm == "linf" else "L2", eps=threat.eps, seed=0, device="cpu"
    )
    return adversary.run_standard_evaluation(batch.images, batch.labels, batch_size=len(batch.labels))[0]


def torchattacks_pgd(network: nn.Module, batch: Batch, threat: Threat, *, steps: int) -> Tensor:
    """With steps of a quarter of the radius for L-infinity and a fifth for L2, the ratios of its defaults."""
    torch.manual_seed(0)
    kind, share = (torchattacks.PGD, 1 / 4) if threat.norm == "linf" else (torchattacks.PGDL2, 1 / 5)
    return kind(network, eps=threat.eps, alpha=share * threat.eps, steps=steps)(batch.images, batch.labels)


def strong_section(data: Path, batch: Batch, cases: Sequence[Case]) -> None:
    rows = []
    for name, threat in cases:
        network = model(name, data)
        theirs, their_seconds = timed(partial(autoattack, network, batch, threat))
        contestants = {name: partial(ours, suite="strong")}
        if name == "certified":
            contestants["certified, proofs first (their time included)"] = certify_then_attack
        for label, contestant in contestants.items():
            examples, seconds = timed(partial(contestant, network, batch, threat))
            left = [f"{standing(network, batch, threat, points):.2f}" for points in (batch.images, theirs, examples)]
            rows.append((label, threat, *left, their_seconds, seconds, f"{their_seconds / seconds:.1f}x"))
    print_table(
        f"`strong` against standard AutoAttack, {len(batch.labels)} MNIST test images",
        ("Model", "Threat", "Clean %", "AutoAttack %", "`strong` %", "AutoAttack s", "`strong` s", "Speed-up"),
        rows,
    )


def pgd_section(data: Path, batch: Batch, cases: Sequence[Case]) -> None:
    def bare_pgd(network: nn.Module, batch: Batch, threat: Threat) -> Tensor:
        wins = mistakes(batch.labels, 10)
        return one_search(Victim(network), batch, wins, threat, loss="ce", search="pgd", steps=40, seed=0).examples

    contestants: dict[str, Callable[..., Tensor]] = {
        "torchattacks, 40 steps": partial(torchattacks_pgd, steps=40),
        "our PGD, 40 steps": bare_pgd,
        "`pgd` suite": ours,
    }
    rows = []
    for name, threat in cases:
        network = model(name, data)
        work = {label: partial(contestant, network, batch, threat) for label, contestant in contestants.items()}
        left = {label: standing(network, batch, threat, run()) for label, run in work.items()}
        seconds = race(work, warm_up=False)
        rows.append((name, threat, *(f"{left[label]:.2f}% in {seconds[label]:.2f} s" for label in work)))
    print_table(f"Accuracy left by PGD, {len(batch.labels)} MNIST test images", ("Model", "Threat", *contestants), rows)


def masking_section(data: Path, batch: Batch, cases: Sequence[Case]) -> None:
    rows, sample = [], batch.rows(slice(64))
    for name, threat in cases:
        signs, seconds = timed(
            partial(check_masking, Victim(model(name, data)), sample, threat, AttackSettings(), seed=0)
        )
        rows.append((name, threat, "; ".join(sign.check for sign in signs if sign.found) or "none", seconds))
    print_table(f"Signs of masked gradients, {len(sample.labels)} images", ("Model", "Threat", "Signs", "s"), rows)


SECTIONS = {"strong": strong_section, "pgd": pgd_section, "masking": masking_section}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--images", type=int, default=300, help="how many of the first test images to attack")
    arguments = parser.parse_args()
    batch = mnist(arguments.data, "test", arguments.images)
    for section in arguments.sections:
        SECTIONS[section](arguments.data, batch, [CASES[name] for name in arguments.cases])


if __name__ == "__main__":
    main()
