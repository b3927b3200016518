"""PREDICT and CERTIFY that stop as soon as the answer is known.

Votes are looked at after geometrically more draws, and the looks share alpha between them. The Clopper-Pearson bounds
of all looks thus form a confidence sequence: they hold together, so stopping at any of them is valid, and one alpha
covers every radius (Voracek, 2024, arXiv 2406.17830). Giving up claims nothing, and so costs no alpha.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from robustlit.certify.certificate import ABSTAIN
from robustlit.certify.smoothing.tally import (
    Array,
    Decision,
    Draw,
    leads,
    pair_level,
    proved_radius,
    radius_against,
    top_two,
    upper_bound,
    winner,
)

# How a certificate's alpha is split. It is the same with and without targets, so a scenario changes no other figure.
_RADIUS_SHARE, _PREDICTION_SHARE, _TARGETS_SHARE = 0.7, 0.2, 0.1
# The last look has the largest share, so that nearly all that n draws could prove is still proved.
_LAST_LOOK_SHARE = 0.5
_FIRST_LOOK, _GROWTH = 24, 1.25
# A question is dropped once its chance of being proved by the last look is below about this.
_HOPE = 0.02


class Look(NamedTuple):
    draws: int
    """In all, by this look."""
    new: int
    share: float
    """Of alpha."""


@dataclass(frozen=True)
class SequentialTest:
    n: int
    alpha: float

    def radius_level(self, *, targets: bool) -> float:
        """The level of the bound behind the radius, at the last look."""
        return self.alpha * _RADIUS_SHARE * _LAST_LOOK_SHARE

    def prediction_level(self, *, targets: bool) -> float:
        return self.alpha * _PREDICTION_SHARE * _LAST_LOOK_SHARE

    def looks(self) -> list[Look]:
        draws = [self.n]
        while (earlier := int(draws[0] / _GROWTH)) >= _FIRST_LOOK:
            draws.insert(0, earlier)
        # Later looks get more, since that is where a weak test costs the most draws.
        weights = np.sqrt(draws[:-1])
        shares = [*(weights / weights.sum() * (1 - _LAST_LOOK_SHARE)), _LAST_LOOK_SHARE]
        return list(map(Look, draws, np.diff(draws, prepend=0).tolist(), shares))

    def predict(self, draw: Draw, count: int) -> Array:
        prediction, rows = np.full(count, ABSTAIN), np.arange(count)
        votes = np.zeros((count, 1), dtype=np.int64)
        for look in self.looks():
            votes = votes + draw(rows, look.new)
            prediction[rows] = winner(votes, self.alpha * look.share)
            going = self._vote_is_open(votes, look, self.alpha)
            rows, votes = rows[going], votes[going]
            if not len(rows):
                break
        return prediction

    def certify(self, draw: Draw, targets: Array, *, eps: float, radii: Array) -> Decision:
        """Decide each image's prediction, each of ``radii``, and each of its (N, K) ``targets`` at ``eps``.

        Each question stays open until it is proved or hopeless, and an image draws while any of its own is open. So
        giving up on a radius never cuts the prediction short.
        """
        count, classes = targets.shape
        votes = np.zeros((count, classes + 1), dtype=np.int64)
        decision = Decision(np.full(count, ABSTAIN), np.zeros(count), np.zeros_like(targets), votes)
        open_vote, open_targets = np.ones(count, dtype=bool), targets.copy()
        open_radii = np.tile(radii > 0, (count, 1))
        for look in self.looks():
            if not len(rows := np.flatnonzero(open_vote | open_radii.any(axis=1) | open_targets.any(axis=1))):
                break
            votes[rows] += draw(rows, look.new)
            measuring = np.flatnonzero(open_vote | open_radii.any(axis=1))

            rows, alpha = np.flatnonzero(open_vote), self.alpha * _PREDICTION_SHARE
            decision.prediction[rows] = winner(votes[rows], alpha * look.share)
            open_vote[rows] = self._vote_is_open(votes[rows], look, alpha)
            open_radii[~open_vote & (decision.prediction == ABSTAIN)] = False

            rows = measuring[decision.prediction[measuring] != ABSTAIN]
            level = self.alpha * _RADIUS_SHARE * look.share
            proved = proved_radius(votes[rows, decision.prediction[rows]], look.draws, level)
            decision.radius[rows] = np.maximum(decision.radius[rows], proved)
            hoped = self._hoped_for(votes[measuring, :-1].max(axis=1), look.draws, look)
            within_reach = proved_radius(hoped, self.n, self.radius_level(targets=False))
            open_radii[measuring] &= (decision.radius[measuring, None] < radii) & (radii <= within_reach[:, None])

            # A certificate rules out every other class at once.
            open_targets[(decision.prediction != ABSTAIN) & (decision.radius >= eps)] = False
            self._rule_out(votes, look, eps, open_targets, decision.ruled_out)
        return decision

    def _vote_is_open(self, votes: Array, look: Look, alpha: float) -> Array:
        first, second = top_two(votes)
        hoped = self._hoped_for(first, first + second, look)
        rest = (first + second) * self.n / look.draws - hoped
        return ~leads(first, second, alpha * look.share) & leads(hoped, rest.clip(min=0), alpha * _LAST_LOOK_SHARE)

    def _rule_out(self, votes: Array, look: Look, eps: float, open_targets: Array, ruled_out: Array) -> None:
        pairs = row, target = open_targets.nonzero()
        best, theirs = votes[:, :-1].max(axis=1)[row], votes[row, target]
        # Most targets have few votes, so the same two counts come up again and again.
        (best, theirs), case = np.unique([best, theirs], axis=1, return_inverse=True)
        level = pair_level(self.alpha * _TARGETS_SHARE, votes)
        beaten = radius_against(best, theirs, look.draws, level * look.share) > eps
        most = self._hoped_for(best, look.draws, look)
        fewest = self.n - self._hoped_for(look.draws - theirs, look.draws, look)
        hopeful = radius_against(most, fewest, self.n, level * _LAST_LOOK_SHARE) > eps
        ruled_out[pairs], open_targets[pairs] = beaten[case], (~beaten & hopeful)[case]

    def _hoped_for(self, votes: Array, among: Array | int, look: Look) -> Array:
        """An optimistic count for the last look. Fewer draws to come leave less room for surprise."""
        share = votes / among
        surprise = (upper_bound(votes, among, _HOPE) - share) * np.sqrt(1 - look.draws / self.n)
        return (share + surprise).clip(max=1) * (among * self.n / look.draws)
