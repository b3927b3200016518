"""Group-based robustness: one minus the attacker's chance of winning a game (Lin et al., NDSS 2024)."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustlit.errors import InputError
from robustlit.measures import Estimate
from robustlit.metrics.base import RowMetric, check_per_image
from robustlit.metrics.intervals import NO_ESTIMATE, TAIL, beta_quantile, proportion
from robustlit.scenario import Game
from robustlit.seeding import generator_for


class GroupRobustness(RowMetric):
    """One end of the bracket: feed it the pairs that an attack reached, or those that no proof ruled out.

    A lone attacker plays each source image once. A team plays ``trials`` times, with one image from each source
    class. The trials depend only on the seed and on the images' indices, so both ends of the bracket play the same
    ones, in whatever order the images came. An index that comes twice, as distributed samplers arrange, counts once.
    The figure is NaN where there is no source image, or where a team lacks one of its classes.
    """

    higher_is_better = True

    def __init__(self, game: Game, *, trials: int = 10_000, seed: int = 0, **options: Any) -> None:
        if trials < 1:
            raise InputError(f"a game needs at least one trial, not {trials}")
        super().__init__(2 + (1 if game.need is None else int(game.targets.sum())), **options)
        self.game, self.trials, self.seed = game, trials, seed

    def update(self, reachable: Tensor, labels: Tensor, indices: Tensor) -> None:
        """``reachable`` is (N, K) bool: the classes that some point of the ball, the image included, may be given.

        ``indices`` are the images' places in the whole set, not in the batch.
        """
        check_per_image(labels=labels, indices=indices)
        if reachable.shape != (shape := (len(labels), len(self.game.pairs))):
            raise InputError(f"expected reachable classes of shape {shape}, not {tuple(reachable.shape)}")
        labels, indices = labels.cpu().long(), indices.cpu()
        reached = reachable.cpu().bool() & self.game.targets_of(labels, indices, seed=self.seed)
        reached = reached.any(dim=1) if self.game.need is None else reached[:, self.game.targets.cpu()]
        playing = self.game.sources.cpu()[labels]
        self._keep(labels[playing], indices[playing], reached[playing])

    def compute(self) -> Tensor:
        labels, reached = self._images()
        if self.game.need is None:
            return self._figure((~reached).double().mean())
        lineup = _Lineup(self.game, labels, reached, self.trials, self.seed)
        return self._figure(lineup.robustness() if lineup.sizes.all() else math.nan)

    def estimate(self) -> Estimate:
        """The figure with its interval; ``n`` counts images, not trials. Every process must call it."""
        with self.sync_context(should_sync=self.sync_on_compute):
            labels, reached = self._images()
        if self.game.need is None:
            return proportion((~reached).sum(), len(labels))
        lineup = _Lineup(self.game, labels, reached, self.trials, self.seed)
        if not lineup.sizes.all():
            return NO_ESTIMATE
        value = lineup.robustness()
        return Estimate(value, len(labels), (min(lineup.end(upper=False), value), max(lineup.end(upper=True), value)))

    def _images(self) -> tuple[Tensor, Tensor]:
        """The label and reached targets of each distinct image, sorted by label and then index."""
        table = self._table()
        keys, image = np.unique(table[:, :2].numpy(), axis=0, return_inverse=True)
        reached = table.new_zeros(len(keys), self.width - 2).index_add(
            0, torch.from_numpy(image).view(-1), table[:, 2:]
        )
        return torch.from_numpy(keys[:, 0]).long(), reached > 0


class _Lineup:
    """The images of a team game, sorted by class, and the seeded trials among them."""

    def __init__(self, game: Game, labels: Tensor, reached: Tensor, trials: int, seed: int) -> None:
        self.game = game
        sources, targets = game.sources.cpu(), game.targets.cpu()
        self.possible = game.pairs.cpu()[sources]
        self.reached = torch.zeros(len(labels), len(targets), dtype=torch.bool)
        self.reached[:, targets] = reached
        self.sizes = labels.bincount(minlength=len(sources))[sources]
        self.starts = self.sizes.cumsum(dim=0) - self.sizes
        self.picks = torch.rand(trials, len(self.sizes), dtype=torch.float64, generator=generator_for(seed, "teams"))

    def robustness(self) -> float:
        teams = self.starts + (self.picks * self.sizes).long()
        return float((~self.game.team_wins(self.reached, teams)).double().mean())

    def end(self, *, upper: bool) -> float:
        """One end of the interval, which more trials cannot narrow past what the images support.

        As in ``bounded_mean``, each class gains one extreme image, which reaches none of its targets or all of them,
        and the images are reweighted by a Bayesian bootstrap. The variance of that follows from Hoeffding's
        decomposition: each class's own effect counts once for each of its images, and what is left is charged to the
        two smallest classes.
        """
        sizes, trials = self.sizes + 1, len(self.picks)
        members = (self.picks * sizes).long()
        extreme_rows = len(self.reached) + torch.arange(len(sizes))
        teams = torch.where(members == self.sizes, extreme_rows, self.starts + members)
        extremes = torch.zeros_like(self.possible) if upper else self.possible
        held = (~self.game.team_wins(torch.cat([self.reached, extremes]), teams)).double()

        effects = torch.tensor([_variance_between(held, column) for column in members.T])
        interactions = max(float(held.var(correction=0) - effects.sum()), 0)
        weights = 1 / (sizes.double() + 1)
        variance = float((effects * weights).sum() + interactions * weights.sort().values[-2:].prod())
        # The trials are a sample too, and so gain an extreme one.
        mean = (float(held.sum()) + upper) / (trials + 1)
        return beta_quantile(mean, variance + mean * (1 - mean) / (trials + 2), 1 - TAIL if upper else TAIL)


def _variance_between(outcomes: Tensor, images: Tensor) -> float:
    """The part of the outcomes' variance that the choice of image explains, less what chance alone would show."""
    plays = images.bincount()
    sums, plays = images.bincount(outcomes)[plays > 0], plays[plays > 0]
    between = float((sums.square() / plays).sum() - outcomes.sum().square() / len(outcomes))
    within = float(outcomes.sum() - (sums.square() / plays).sum()) / max(len(outcomes) - len(plays), 1)
    return max(between - (len(plays) - 1) * within, 0) / len(outcomes)
