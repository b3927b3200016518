"""In what order should a team try its (image, target) pairs? The strategies of Lin et al. (NDSS 2024)."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from robustlit.attacks.losses import md
from robustlit.attacks.oracle import Oracle
from robustlit.attacks.victim import Victim
from robustlit.data.imageset import Batch
from robustlit.errors import InputError, nearest
from robustlit.modes import as_deployed
from robustlit.scenario import Game
from robustlit.seeding import derive_seed
from robustlit.threat import Threat

STRATEGIES = ("random", "prior", "md_before", "md_after", "prior_md_before", "prior_md_after")
"""By chance; by the failure rate on validation data; by the MD loss before or after one step; by their product."""


def success_prior(reachable: Tensor, labels: Tensor) -> Tensor:
    """(K, K): the share of each source's validation images that reached each target; 0 for a source with none."""
    members = one_hot(labels, reachable.shape[1]).float()
    return members.T @ reachable.float() / members.sum(dim=0).clamp_min(1)[:, None]


def attempt_costs(
    strategy: str,
    victim: Victim,
    batch: Batch,
    targets: Tensor,
    threat: Threat,
    *,
    prior: Tensor | None = None,
    seed: int,
) -> Tensor:
    """(N, K): pairs are tried smallest first; infinite outside ``targets``. ``prior`` is from ``success_prior``.

    The ``after`` strategies spend one gradient pass on each pair, on a step from the image to the ball's surface.
    """
    if strategy not in STRATEGIES:
        raise InputError(f"no team strategy is called {strategy!r}; {nearest(strategy, STRATEGIES)}")
    targets = targets.to(batch.images.device)
    costs = torch.ones_like(targets, dtype=torch.float32)
    if strategy.startswith("prior"):
        if prior is None:
            raise InputError(f"the team strategy {strategy} needs a prior from validation data")
        costs *= 1 - prior.to(costs.device)[batch.labels]
    if "md" in strategy and targets.any():
        costs *= _md_losses(victim, batch, targets, threat, step=strategy.endswith("after"), seed=seed)
    return costs.masked_fill(~targets, torch.inf)


def attempts_to_win(
    game: Game,
    reachable: Tensor,
    labels: Tensor,
    costs: Tensor,
    *,
    trials: int = 10_000,
    seed: int,
    skip_useless: bool = False,
) -> Tensor:
    """How many attempts each winnable trial takes, going through its pairs by ``costs``, with ties in random order.

    A trial draws one image of each source class, and an attempt succeeds if ``reachable``, (N, K) bool, says so. The
    seed alone picks the trials, so strategies meet the same ones. The paper's team tries every pair as it comes; with
    ``skip_useless`` it leaves for last those that could not bring it nearer a win.
    """
    if game.need is None:
        raise InputError(f"scenario {game.name} has no team")
    sources, columns = game.sources.nonzero()[:, 0].cpu(), game.targets.nonzero()[:, 0].cpu()
    pools = [(labels.cpu() == source).nonzero()[:, 0].numpy() for source in sources]
    if empty := [int(source) for source, pool in zip(sources, pools, strict=True) if not len(pool)]:
        raise InputError(f"scenario {game.name}: source class {empty[0]} has no image")
    allowed = game.pairs.cpu()[sources][:, columns].numpy()
    succeeds, prices = reachable.cpu()[:, columns].numpy(), costs.cpu()[:, columns].numpy()
    progress = _progress_in(game, np.isin(columns.numpy(), game.must_include))
    random = np.random.default_rng(derive_seed(seed, "team attempts"))
    teams = np.stack([random.choice(pool, trials) for pool in pools], axis=1)
    pairs = np.argwhere(allowed)
    counts = []
    for team in teams:
        truth = succeeds[team] & allowed
        if progress(truth) == game.need:
            order = pairs[np.lexsort((random.random(len(pairs)), prices[team][allowed]))]
            counts.append(_play(order.tolist(), truth, progress, game.need, skip_useless=skip_useless))
    return torch.tensor(counts, dtype=torch.long)


def _progress_in(game: Game, required: np.ndarray) -> Callable[[np.ndarray], int]:
    """From the (members, targets) pairs reached to how many of the places that the team needs are filled."""
    from scipy.optimize import linear_sum_assignment

    need = game.need or 0

    def progress(reached: np.ndarray) -> int:
        filled = reached.any(axis=0) if game.reuse else reached[linear_sum_assignment(reached, maximize=True)]
        # Any one reachable target lies in some largest matching, so the two conditions can be checked apart.
        lacks_required = bool(game.must_include) and not reached[:, required].any()
        return min(int(filled.sum()), need - lacks_required)

    return progress


def _play(
    order: list[list[int]], truth: np.ndarray, progress: Callable[[np.ndarray], int], need: int, *, skip_useless: bool
) -> int:
    reached, filled, attempts = np.zeros_like(truth), 0, 0

    def helps(member: int, target: int) -> bool:
        supposed = reached.copy()
        supposed[member, target] = True
        return progress(supposed) > filled

    while filled < need:
        place = next((place for place, pair in enumerate(order) if helps(*pair)), 0) if skip_useless else 0
        member, target = order.pop(place)
        attempts += 1
        if truth[member, target]:
            reached[member, target] = True
            filled = progress(reached)
    return attempts


def _md_losses(victim: Victim, batch: Batch, targets: Tensor, threat: Threat, *, step: bool, seed: int) -> Tensor:
    with as_deployed(victim.network):
        oracle = Oracle(victim, batch.images.clone(), draws=8, seed=seed)
        before = oracle.scores(batch.images, batch.indices, ("team",))
        values = torch.zeros_like(before)
        for pairs in targets.nonzero().split(len(targets)):
            rows, columns = pairs.unbind(dim=1)
            goal, scores = one_hot(columns, targets.shape[1]).bool(), before[rows]
            if step:
                scores = _after_one_step(oracle, batch.rows(rows), goal, threat)
            values[rows, columns] = md(scores, goal)
    return values


def _after_one_step(oracle: Oracle, batch: Batch, goal: Tensor, threat: Threat) -> Tensor:
    region = threat.around(batch.images)
    reading = oracle.read(batch.images, batch.indices, ("team",), lambda scores, part: md(scores, goal[part]))
    points = region.project(batch.images + threat.eps * region.downhill(reading.gradient, batch.images))
    return oracle.scores(points, batch.indices, ("team",))
