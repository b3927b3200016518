"""Attacks written elsewhere: a user's own, and the official AutoAttack. Their examples are re-checked like ours."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from robustlit.attacks.differentiation import despite_determinism
from robustlit.attacks.ledger import Ledger
from robustlit.attacks.suites import one_by_one, run_pgd, run_strong, unreachable, untargeted
from robustlit.errors import InputError
from robustlit.modes import lent
from robustlit.seeding import derive_seed
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Ball, Threat
from robustlit.threat.vectors import per_row

CustomAttack = Callable[[nn.Module, Tensor, Tensor, Tensor, Threat], Tensor]
"""``(network, images, labels, wins, threat) -> examples``, one for each image; ``wins`` is (N, K) bool."""

_ROUNDING = 1e-4
"""How far outside the ball an example may be and still be moved in, rather than rejected: robustml's slack."""

AUTOATTACK = "autoattack"
_AUTOATTACK_SEARCHES = {"standard": ("apgd-ce", "apgd-t", "fab-t", "square"), "rand": ("apgd-ce", "apgd-dlr")}
_FEWEST_CLASSES = {"apgd-t": 4, "apgd-dlr": 3}

logger = logging.getLogger(__name__)


def name_of(function: object) -> str:
    if isinstance(function, partial):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def run_custom(ledger: Ledger, functions: Sequence[CustomAttack], settings: AttackSettings) -> None:
    """Call each on what is still open; where every pair is wanted, once for each target.

    An image does not survive by having its points thrown out: if nothing else has attacked it, ``pgd`` does.
    """
    attacked = torch.zeros_like(ledger.open)
    for function in functions:
        for wins in one_by_one(ledger, ledger.open) if ledger.every_pair else [ledger.open.clone()]:
            attacked |= _call(ledger, function, wins, name_of(function))
    if functions and settings.suite == "none":
        with ledger.set_aside(attacked | unreachable(ledger) if ledger.every_pair else attacked):
            ledger.record.tallies["stood in", ""] += ledger.open.any(dim=1)
            run_pgd(ledger, settings)


def refuse_mostly_thrown_out(names: Sequence[str], threat: Threat, *, stood_in: int, attacked: int) -> None:
    """Past a half, the figure would be that of the suite which stood in."""
    if 2 * stood_in > attacked:
        raise InputError(
            f"attack {', '.join(names)} gave points that are NaN or outside the threat model ({threat}) for "
            f"{stood_in} of {attacked} images, so there is no attacked figure; threat.project moves a point in"
        )


def autoattack_version(*, classes: int, random: bool) -> tuple[str, list[str]]:
    """The version that such a network gets, and those of its searches whose loss needs more classes."""
    version = "rand" if random else "standard"
    return version, [name for name in _AUTOATTACK_SEARCHES[version] if classes < _FEWEST_CLASSES.get(name, 0)]


def run_autoattack(ledger: Ledger, settings: AttackSettings) -> None:
    """AutoAttack has no goal but a mistake, so every other goal gets ``strong``."""
    if ledger.oracle.classifier.sigma:
        raise InputError("attack.suite=autoattack cannot attack a smoothed classifier; use attack.suite=strong")
    ball = Ball.needed(ledger.threat, by="attack.suite=autoattack")
    if not ball.clip:
        raise InputError("attack.suite=autoattack always clips to [0, 1]; with threat.clip=false use strong")
    if not ledger.oracle.aids.differentiable:
        raise InputError("attack.suite=autoattack needs gradients, and this network has none; use attack.suite=strong")
    try:
        from pyautoattack import AutoAttack
    except ImportError:
        raise InputError("attack.suite=autoattack needs: pip install 'robustlit[autoattack]'") from None
    traits = ledger.oracle.classifier.traits
    version, left_out = autoattack_version(classes=traits.classes, random=traits.random)

    def official(network: nn.Module, images: Tensor, labels: Tensor, wins: Tensor, threat: Threat) -> Tensor:
        adversary = AutoAttack(
            network,
            norm=ball.symbol,
            eps=threat.eps,
            version=version,
            seed=ledger.oracle.seed % 2**32,
            device=images.device,
        )
        adversary.apgd_targeted.n_target_classes = adversary.fab.n_target_classes = min(9, traits.classes - 1)
        adversary.attacks_to_run = [name for name in adversary.attacks_to_run if name not in left_out]
        return adversary.run_standard_evaluation(images, labels, batch_size=len(images))[0]

    ordinary = untargeted(ledger) & ~ledger.wins.gather(1, ledger.batch.labels[:, None])
    attacked = _call(ledger, official, ledger.open & ordinary, AUTOATTACK)
    with ledger.set_aside(attacked):  # so that their figure stays the official one
        ledger.record.tallies["stood in", ""] += (ledger.open & ordinary).any(dim=1)
        run_strong(ledger, settings)


def _call(ledger: Ledger, function: CustomAttack, wins: Tensor, name: str) -> Tensor:
    """Returns the part of ``wins`` for which it gave a point of the ball."""
    rows = wins.any(dim=1).nonzero()[:, 0]
    if not len(rows):
        return wins
    network, images = ledger.oracle.network, ledger.batch.images[rows]
    threat = Ball.needed(ledger.threat, by=f"attack {name}")

    def propose() -> Tensor:
        seed = derive_seed(ledger.oracle.seed, name)
        with lent(network, seed, images.device), torch.enable_grad():
            return function(network, images.clone(), ledger.batch.labels[rows], wins[rows], threat)

    examples = despite_determinism(propose)
    if not isinstance(examples, Tensor) or examples.shape != images.shape:
        found = f"shape {tuple(examples.shape)}" if isinstance(examples, Tensor) else type(examples).__name__
        raise InputError(f"attack {name} must return a tensor of shape {tuple(images.shape)}, not {found}")
    examples = examples.detach().to(images)
    moved = threat.project(examples, around=images)
    legal = threat.distance(examples, around=moved) <= _ROUNDING
    if not legal.all():
        logger.warning(
            "attack %s: %d of %d examples are outside the threat model (%s) and do not count",
            *(name, int((~legal).sum()), len(rows), threat),
        )
    examples = torch.where(per_row(threat.contains(examples, around=images), images), examples, moved)
    ledger.record.tallies["offered", name][rows] += 1
    ledger.record.tallies["thrown out", name][rows[~legal]] += 1
    ledger.submit(rows[legal], examples[legal], name)
    return wins.index_fill(0, rows[~legal], False)
