"""Goals as losses, from (N, K) logits and an (N, K) mask of each image's targets to (N,) values.

Attacks minimise all but ``mdtrain``. ``rivals`` are the classes that a target must beat: every other class, unless
given. A row without targets or without rivals has loss 0 and no gradient. The MD family is from Lin et al., NDSS 2024.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from robustlit.models.classifier import FAR

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""``(logits, targets, rivals) -> (N,)``."""


_SMALLEST_DEFICIT = 1e-30


def md(logits: Tensor, targets: Tensor, rivals: Tensor | None = None) -> Tensor:
    """The sum over i != t of relu(z_i - z_t), for one target t; of several, the one with the highest logit."""
    target = torch.zeros_like(targets).scatter(1, _only(logits, targets).argmax(dim=1, keepdim=True), True) & targets
    return mdmax(logits, target, rivals)


def mdmax(logits: Tensor, targets: Tensor, rivals: Tensor | None = None) -> Tensor:
    """The sum over rivals i of relu(z_i - the highest target logit)."""
    rivals = ~targets if rivals is None else rivals
    excess = (_only(logits, rivals) - _only(logits, targets).amax(dim=1, keepdim=True)).relu()
    return _where_contested(excess.sum(dim=1), targets, rivals)


def mdmul(logits: Tensor, targets: Tensor, rivals: Tensor | None = None) -> Tensor:
    """The sum over targets t of log(the sum over rivals i of relu(z_i - z_t)).

    Once a target beats every rival the formula is minus infinity. The value is then a finite floor below that of any
    other point, with no gradient, so that a search stays where it has won.
    """
    rivals = ~targets if rivals is None else rivals
    # Prefix sums of the sorted rivals need O(K) memory an image where the formula needs O(K^2); float64 because
    # they subtract nearly equal numbers.
    scores = _only(logits, targets | rivals).double()
    negated = (-scores).masked_fill(~rivals, FAR).sort(dim=1).values
    ahead = torch.searchsorted(negated.detach(), -scores.detach().contiguous())
    deficits = -torch.nn.functional.pad(negated.cumsum(dim=1), (1, 0)).gather(1, ahead) - ahead * scores
    total = deficits.clamp_min(_SMALLEST_DEFICIT).log().masked_fill(~targets, 0).sum(dim=1)
    floor = targets.sum(dim=1) * math.log(_SMALLEST_DEFICIT)
    won = (targets & (ahead == 0)).any(dim=1)
    return _where_contested(torch.where(won, floor, total.float()), targets, rivals)


def mdtrain(logits: Tensor, targets: Tensor) -> Tensor:
    """The defender's loss: the sum over targets t of relu(z_t - the highest other logit)."""
    return mdmax(logits, ~targets)


def margin(logits: Tensor, targets: Tensor, rivals: Tensor | None = None) -> Tensor:
    """The highest rival logit minus the highest target logit: negative where the attacker wins."""
    rivals = ~targets if rivals is None else rivals
    return _where_contested(_only(logits, rivals).amax(dim=1) - _only(logits, targets).amax(dim=1), targets, rivals)


def cross_entropy(logits: Tensor, targets: Tensor, rivals: Tensor | None = None) -> Tensor:
    """Cross-entropy as log-odds, log P(rivals) - log P(targets).

    It orders points as cross-entropy does and has the same gradient direction, but a saturated softmax cannot
    round that gradient to zero.
    """
    rivals = ~targets if rivals is None else rivals
    log_odds = _only(logits, rivals).logsumexp(dim=1) - _only(logits, targets).logsumexp(dim=1)
    return _where_contested(log_odds, targets, rivals)


def dlr(logits: Tensor, targets: Tensor, rivals: Tensor | None = None) -> Tensor:
    """Targeted difference of logits ratio (Croce and Hein, 2020); the plain margin with fewer than four classes."""
    if logits.shape[1] < 4:
        return margin(logits, targets, rivals)
    top = logits.topk(4, dim=1).values
    spread = top[:, 0] - (top[:, 2] + top[:, 3]) / 2
    return margin(logits, targets, rivals) / torch.where((spread > 0) & (spread < FAR / 4), spread, 1)


def _only(logits: Tensor, classes: Tensor) -> Tensor:
    return torch.where(classes, logits.float(), -FAR)


def _where_contested(values: Tensor, targets: Tensor, rivals: Tensor) -> Tensor:
    return torch.where(targets.any(dim=1) & rivals.any(dim=1), values, 0)
