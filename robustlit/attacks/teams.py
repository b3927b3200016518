"""In what order should a team try its (image, target) pairs? The strategies of Lin et al. (NDSS 2024)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from robustlit.analysis import Goal, Record, Stage
from robustlit.attacks.ledger import Ledger
from robustlit.attacks.losses import md
from robustlit.attacks.pursuit import Pursuit
from robustlit.data.imageset import Batch
from robustlit.errors import InputError, nearest
from robustlit.models.classifier import Classifier
from robustlit.modes import as_deployed
from robustlit.scenario import Game
from robustlit.seeding import derive_seed
from robustlit.settings.attack import TeamStrategy
from robustlit.threat import Threat

STRATEGIES = get_args(TeamStrategy)
"""By chance; by the failure rate on validation data; by the MD loss before or after one step; by their product."""


@dataclass
class TeamLosses(Stage):
    """Notes what a team can know of each pair before trying it: (N, K, 2) MD losses, before and after one step."""

    draws: int = 8
    name = "team losses"

    def run(self, record: Record) -> None:
        for goal in (goal for goal in record.goals if goal.every_pair):
            # The team knows of no proof and no example.
            blank = Record(record.classifier, record.batch, record.threat, [goal], seed=record.seed)
            ledger = Ledger(blank, goal, draws=self.draws)
            losses = record.notes[self.name] = torch.zeros(*goal.classes.shape, 2, device=record.device)
            for target in goal.classes.any(dim=0).nonzero()[:, 0].tolist():
                pursuit = Pursuit(ledger, goal.classes & (record.classes == target), md, "team")
                region, rows = pursuit.region, pursuit.rows
                before = pursuit.read(region.origin, 0)
                step = record.threat.eps * region.downhill(before.gradient, region.origin)
                after = pursuit.scores(points := region.project(region.origin + step))
                losses[rows, target] = torch.stack([before.loss, md(after, pursuit.targets)], dim=1)
                if not record.classifier.noisy and (news := record.telling[rows, after.argmax(dim=1)]).any():
                    record.submit(rows[news], points[news], "team")


def costs_by(strategy: str, losses: Tensor, failures: Tensor) -> Tensor:
    """(N, K): a team tries pairs smallest first. ``failures`` is how often each such pair failed on other images."""
    costs = failures if strategy.startswith("prior") else torch.ones_like(failures)
    return costs * losses[..., int(strategy.endswith("after"))] if "md" in strategy else costs


def success_prior(reachable: Tensor, labels: Tensor) -> Tensor:
    """(K, K): the share of each source's validation images that reached each target; 0 for a source with none."""
    members = one_hot(labels, reachable.shape[1]).float()
    return members.T @ reachable.float() / members.sum(dim=0).clamp_min(1)[:, None]


def attempt_costs(
    strategy: str,
    victim: Classifier,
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
    if prior is None and strategy.startswith("prior"):
        raise InputError(f"the team strategy {strategy} needs a prior from validation data")
    targets = targets.to(batch.images.device)
    with as_deployed(victim.network):
        record = Record(victim.probed(batch.images), batch, threat, [Goal(targets, every_pair=True)], seed=seed)
        if "md" in strategy:
            TeamLosses().run(record)
    failures = torch.ones_like(targets).float() if prior is None else 1 - prior.to(targets.device)[batch.labels]
    return costs_by(strategy, record.notes.get(TeamLosses.name, failures), failures).masked_fill(~targets, torch.inf)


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
