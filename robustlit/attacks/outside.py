"""Attacks written elsewhere: a user's own, and the official AutoAttack. Their examples are re-checked like ours."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from robustlit.attacks.ball import per_image
from robustlit.attacks.borrowing import frozen, seeded_globally
from robustlit.attacks.ledger import Ledger
from robustlit.attacks.suites import one_by_one, run_strong, untargeted
from robustlit.errors import InputError
from robustlit.seeding import derive_seed
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Threat

CustomAttack = Callable[[nn.Module, Tensor, Tensor, Tensor, Threat], Tensor]
"""``(network, images, labels, wins, threat) -> examples``, one for each image; ``wins`` is (N, K) bool."""

_ROUNDING = 1e-4
"""How far outside the ball an example may be and still be moved in, rather than rejected: robustml's slack."""

logger = logging.getLogger(__name__)


def run_custom(ledger: Ledger, function: CustomAttack) -> None:
    """Call it on what is still open; where every pair is wanted, once for each target."""
    for wins in one_by_one(ledger, ledger.open) if ledger.every_pair else [ledger.open]:
        _call(ledger, function, wins, getattr(function, "__name__", type(function).__name__))


def run_autoattack(ledger: Ledger, settings: AttackSettings) -> None:
    """AutoAttack has no goal but a mistake, so every other goal gets ``strong``."""
    if ledger.oracle.victim.sigma:
        raise InputError("attack.suite=autoattack cannot attack a smoothed classifier; use attack.suite=strong")
    if not ledger.threat.clip:
        raise InputError("attack.suite=autoattack always clips to [0, 1]; with threat.clip=false use strong")
    if not ledger.oracle.traits.differentiable:
        raise InputError("attack.suite=autoattack needs gradients, and this network has none; use attack.suite=strong")
    try:
        from pyautoattack import AutoAttack
    except ImportError:
        raise InputError("attack.suite=autoattack needs: pip install 'robustlit[autoattack]'") from None
    traits = ledger.oracle.traits

    def official(network: nn.Module, images: Tensor, labels: Tensor, wins: Tensor, threat: Threat) -> Tensor:
        adversary = AutoAttack(
            network,
            norm="Linf" if threat.norm == "linf" else "L2",
            eps=threat.eps,
            version="rand" if traits.random else "standard",
            seed=ledger.oracle.seed % 2**32,
            device=images.device,
        )
        adversary.apgd_targeted.n_target_classes = adversary.fab.n_target_classes = min(9, traits.classes - 1)
        too_few_classes = {"apgd-t": traits.classes < 4, "apgd-dlr": traits.classes < 3}
        adversary.attacks_to_run = [name for name in adversary.attacks_to_run if not too_few_classes.get(name)]
        return adversary.run_standard_evaluation(images, labels, batch_size=len(images))[0]

    ordinary = untargeted(ledger) & ~ledger.wins.gather(1, ledger.batch.labels[:, None])
    _call(ledger, official, ledger.open & ordinary, "autoattack")
    standing = ledger.open & ordinary
    ledger.open &= ~ordinary  # set aside, so that their figure stays the official one
    run_strong(ledger, settings)
    ledger.open |= standing


def _call(ledger: Ledger, function: CustomAttack, wins: Tensor, name: str) -> None:
    rows = wins.any(dim=1).nonzero()[:, 0]
    if not len(rows):
        return
    network, threat, images = ledger.oracle.network, ledger.threat, ledger.batch.images[rows]
    seed = derive_seed(ledger.oracle.seed, name)
    with frozen(network), seeded_globally(seed, images.device), torch.enable_grad():
        examples = function(network, images.clone(), ledger.batch.labels[rows], wins[rows], threat)
    network.eval()  # attack libraries switch modes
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
    examples = torch.where(per_image(threat.contains(examples, around=images)), examples, moved)
    ledger.submit(rows[legal], examples[legal], name)
