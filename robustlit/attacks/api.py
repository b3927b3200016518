"""The two questions: can the attacker win at all, and which targets can they reach?"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from robustlit.attacks.ledger import Ledger
from robustlit.attacks.oracle import Oracle
from robustlit.attacks.outside import CustomAttack, refuse_mostly_thrown_out, run_autoattack, run_custom
from robustlit.attacks.suites import run_fgsm, run_pgd, run_probe, run_strong
from robustlit.attacks.victim import Victim
from robustlit.data.imageset import Batch
from robustlit.errors import InputError
from robustlit.modes import as_deployed
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Threat

_SUITES: dict[str, Callable[[Ledger, AttackSettings], None]] = {
    "none": lambda ledger, settings: None,
    "fgsm": run_fgsm,
    "pgd": run_pgd,
    "strong": run_strong,
    "autoattack": run_autoattack,
}


class Outcome(NamedTuple):
    examples: Tensor
    """(N, C, H, W): the winning point, or the image itself where there is none."""
    prediction: Tensor
    """(N,) the deployed classifier's answer at the winning point, or -1 where there is none."""
    won: Tensor
    """(N,) bool."""
    by: list[str]
    """The search that won each image: "image" if it needed no change, "" if none did."""


class Reached(NamedTuple):
    pairs: Tensor
    """(N, K) bool: the targets that some point of the ball was classified as."""
    examples: Mapping[tuple[int, int], Tensor]
    """From each reached (row, target) to its (C, H, W) example, on the CPU."""


def attack(
    victim: Victim,
    batch: Batch,
    wins: Tensor,
    threat: Threat,
    settings: AttackSettings,
    *,
    seed: int,
    custom: Sequence[CustomAttack] = (),
) -> Outcome:
    """Search each image's ball for a point classified as any class in its row of ``wins``, (N, K) bool.

    The ball is ``threat``; it is for the caller to apply ``settings.eps``. Every win lies in it and has been confirmed
    by the victim's judge. Rows without wins cost nothing. The network's state and the global generators are left
    untouched, and but for rounding an image's result does not depend on its batch (outside attacks aside). So
    ``settings.escalate``, which looks at a whole set, is left to evaluations.
    """
    return outcome_of(batch, _checked(search(victim, batch, wins, threat, settings, seed=seed, custom=custom)))


def reach(
    victim: Victim,
    batch: Batch,
    targets: Tensor,
    threat: Threat,
    settings: AttackSettings,
    *,
    seed: int,
    custom: Sequence[CustomAttack] = (),
) -> Reached:
    """As ``attack``, but for every pair in ``targets``. A target that is hit on the way to another counts too."""
    ledger = _checked(search(victim, batch, targets, threat, settings, seed=seed, custom=custom, every_pair=True))
    if ledger is None:
        return Reached(torch.zeros_like(targets, device=batch.images.device), {})
    return Reached(ledger.wins & ~ledger.open, ledger.examples)


def search(
    victim: Victim,
    batch: Batch,
    wins: Tensor,
    threat: Threat,
    settings: AttackSettings,
    *,
    seed: int,
    custom: Sequence[CustomAttack] = (),
    every_pair: bool = False,
) -> Ledger | None:
    """The whole record of ``attack`` or ``reach``, for a caller who judges outside attacks over many batches."""

    def plan(ledger: Ledger) -> None:
        _SUITES[settings.suite](ledger, settings)
        run_custom(ledger, custom, settings)

    return carry_out(plan, victim, batch, wins, threat, seed=seed, draws=settings.draws, every_pair=every_pair)


def probe(
    victim: Victim, batch: Batch, wins: Tensor, threat: Threat, settings: AttackSettings, *, seed: int
) -> Ledger | None:
    """A taste of ``strong``, for images that ``pgd`` has left standing."""
    plan = partial(run_probe, settings=settings)
    return carry_out(plan, victim, batch, wins, threat, seed=seed, draws=settings.draws)


def predict(victim: Victim, batch: Batch, *, seed: int) -> Tensor:
    """(N,) the answers by which attacks are judged: for a random network, its most frequent class."""
    if not len(batch.images):
        return torch.zeros_like(batch.labels)
    with as_deployed(victim.network):
        return Oracle(victim, batch.images, draws=1, seed=seed).judge(batch.images, batch.indices)


def mistakes(labels: Tensor, classes: int) -> Tensor:
    """(N, K) bool: the wins of an untargeted attack."""
    return labels[:, None] != torch.arange(classes, device=labels.device)


def carry_out(
    plan: Callable[[Ledger], None],
    victim: Victim,
    batch: Batch,
    wins: Tensor,
    threat: Threat,
    *,
    seed: int,
    draws: int = 8,
    every_pair: bool = False,
) -> Ledger | None:
    """Try the images themselves, then the plan. None if nothing is wanted."""
    _check(batch, wins, threat)
    if not wins.any():
        return None
    with as_deployed(victim.network):
        device = batch.images.device
        # Copies, as autograd refuses tensors that were made in inference mode.
        batch = Batch(*(tensor.detach().to(device, copy=True) for tensor in batch))
        oracle = Oracle(victim, batch.images, draws=draws, seed=seed)
        if oracle.traits.classes != wins.shape[1]:
            raise InputError(f"the network has {oracle.traits.classes} classes, but the goal has {wins.shape[1]}")
        ledger = Ledger(oracle, batch, wins.to(device, copy=True), threat, every_pair=every_pair)
        ledger.try_images()
        if threat.eps > 0:
            plan(ledger)
        ledger.close()
    return ledger


def outcome_of(batch: Batch, ledger: Ledger | None) -> Outcome:
    examples = batch.images.detach().clone()
    answers, by = [-1] * len(examples), [""] * len(examples)
    if ledger is not None:
        for (row, answer), example in ledger.examples.items():
            examples[row], answers[row], by[row] = example, answer, ledger.by[row, answer]
    prediction = torch.tensor(answers, dtype=torch.long, device=examples.device)
    return Outcome(examples, prediction, prediction >= 0, by)


def _checked(ledger: Ledger | None) -> Ledger | None:
    if ledger is not None and ledger.offered:
        attacked = int(torch.stack(list(ledger.offered.values())).any(dim=0).sum())
        stood_in = int(ledger.stood_in.sum())
        refuse_mostly_thrown_out(list(ledger.offered), ledger.threat, stood_in=stood_in, attacked=attacked)
    return ledger


def _check(batch: Batch, wins: Tensor, threat: Threat) -> None:
    images = batch.images
    if images.ndim != 4 or not images.is_floating_point():
        raise InputError(f"images must be floats of shape (N, C, H, W), not {images.dtype} {tuple(images.shape)}")
    if wins.dtype != torch.bool or wins.ndim != 2 or len(wins) != len(images):
        raise InputError(f"wins must be bool of shape ({len(images)}, classes), not {wins.dtype} {tuple(wins.shape)}")
    if not threat.admits(images):
        raise InputError("images must be finite and lie in [0, 1]; normalisation belongs inside the network")
