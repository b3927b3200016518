"""The two questions, asked of one batch: can the attacker win at all, and which targets can they reach?"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robustlit.analysis import Goal, Record
from robustlit.attacks.outside import CustomAttack, refuse_mostly_thrown_out
from robustlit.attacks.stages import Attack, suite
from robustlit.data.imageset import Batch
from robustlit.errors import InputError
from robustlit.models.classifier import Classifier
from robustlit.modes import as_deployed
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Threat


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
    """(N, K) bool: the targets that some point of the threat was classified as."""
    examples: Mapping[tuple[int, int], Tensor]
    """From each reached (row, target) to its (C, H, W) example, on the CPU."""


def attack(
    victim: Classifier,
    batch: Batch,
    wins: Tensor,
    threat: Threat,
    settings: AttackSettings,
    *,
    seed: int,
    custom: Sequence[CustomAttack] = (),
) -> Outcome:
    """Search each image's region for a point classified as any class in its row of ``wins``, (N, K) bool.

    The region is ``threat``; it is for the caller to apply ``settings.eps``. Every win lies in it and has been
    confirmed by the classifier. Rows without wins cost nothing. The network's state and the global generators are left
    untouched, and but for rounding an image's result does not depend on its batch (outside attacks aside). So
    ``settings.escalate``, which looks at a whole set, is left to evaluations.
    """
    return outcome_of(batch, carry_out(suite(settings, custom), victim, batch, Goal(wins), threat, seed=seed))


def reach(
    victim: Classifier,
    batch: Batch,
    targets: Tensor,
    threat: Threat,
    settings: AttackSettings,
    *,
    seed: int,
    custom: Sequence[CustomAttack] = (),
) -> Reached:
    """As ``attack``, but for every pair in ``targets``. A target that is hit on the way to another counts too."""
    record = carry_out(suite(settings, custom), victim, batch, Goal(targets, every_pair=True), threat, seed=seed)
    if record is None:
        return Reached(torch.zeros_like(targets, device=batch.images.device), {})
    return Reached(record.reached, record.points)


def predict(victim: Classifier, batch: Batch, *, seed: int) -> Tensor:
    """(N,) the answers by which attacks are judged: for a random network, its most frequent class."""
    if not len(batch.images):
        return torch.zeros_like(batch.labels)
    with as_deployed(victim.network):
        return victim.probed(batch.images).confirm(batch.images, batch.indices, seed=seed)


def mistakes(labels: Tensor, classes: int) -> Tensor:
    """(N, K) bool: the wins of an untargeted attack."""
    return labels[:, None] != torch.arange(classes, device=labels.device)


def carry_out(
    stage: Attack, victim: Classifier, batch: Batch, goal: Goal, threat: Threat, *, seed: int
) -> Record | None:
    """One stage on a new record. None if nothing is wanted."""
    images, wins = batch.images, goal.classes
    if images.ndim != 4 or not images.is_floating_point():
        raise InputError(f"images must be floats of shape (N, C, H, W), not {images.dtype} {tuple(images.shape)}")
    if wins.dtype != torch.bool or wins.ndim != 2 or len(wins) != len(images):
        raise InputError(f"wins must be bool of shape ({len(images)}, classes), not {wins.dtype} {tuple(wins.shape)}")
    if not threat.admits(images):
        raise InputError("images must be finite and lie in [0, 1]; normalisation belongs inside the network")
    if not wins.any():
        return None
    with as_deployed(victim.network):
        classifier = victim.probed(images.detach())
        if classifier.traits.classes != wins.shape[1]:
            raise InputError(f"the network has {classifier.traits.classes} classes, but the goal has {wins.shape[1]}")
        record = Record(classifier, batch, threat, [goal._replace(classes=wins.to(images.device))], seed=seed)
        stage.run(record)
    offered = {name: count for (what, name), count in record.tallies.items() if what == "offered"}
    attacked, stood_in = sum(offered.values(), 0 * record.prediction) > 0, record.tallies["stood in", ""] > 0
    refuse_mostly_thrown_out(list(offered), threat, stood_in=int(stood_in.sum()), attacked=int(attacked.sum()))
    return record


def outcome_of(batch: Batch, record: Record | None) -> Outcome:
    examples = batch.images.detach().clone()
    answers, by = [-1] * len(examples), [""] * len(examples)
    if record is not None:
        for row, target, search, _ in record.examples:
            examples[row], answers[row], by[row] = record.points[row, target], target, search
    prediction = torch.tensor(answers, dtype=torch.long, device=examples.device)
    return Outcome(examples, prediction, prediction >= 0, by)
