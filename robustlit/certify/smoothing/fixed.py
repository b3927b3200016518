"""Cohen's PREDICT and CERTIFY, with a fixed number of draws."""

from dataclasses import dataclass

import numpy as np

from robustlit.certify.certificate import ABSTAIN
from robustlit.certify.smoothing.tally import Array, Decision, Draw, pair_level, proved_radius, radius_against, winner

SELECTION_DRAWS = 100
_TARGETS_SHARE = 0.1


@dataclass(frozen=True)
class FixedTest:
    n: int
    alpha: float

    def radius_level(self, *, targets: bool) -> float:
        """The level of the bound behind the radius: all of alpha, unless some goes to ruling out targets."""
        return self.alpha * (1 - _TARGETS_SHARE if targets else 1)

    def prediction_level(self, *, targets: bool) -> float:
        # The class is named before the votes are counted, so the two-sided test can only err on one side.
        return 2 * self.radius_level(targets=targets)

    def predict(self, draw: Draw, count: int) -> Array:
        return winner(draw(np.arange(count), self.n), self.alpha)

    def certify(self, draw: Draw, targets: Array, *, eps: float, radii: Array) -> Decision:
        """The largest radius that ``n`` draws prove, whichever ``radii`` were asked for.

        A class is selected on separate draws. Cohen abstains unless it has a proved majority; here it is also the
        prediction, with no radius, where it significantly beats every rival. That costs no alpha: if the class is
        right, only its radius can be wrong, and if it is not, any claim implies that it beat the right one.
        """
        selected = self._select(draw, len(targets))
        votes = draw(np.arange(len(targets)), self.n)
        prediction, radius = np.full(len(votes), ABSTAIN), np.zeros(len(votes))
        for group in (False, True):
            rows = targets.any(axis=1) == group
            won = winner(votes[rows], self.prediction_level(targets=group)) == selected[rows]
            prediction[rows] = np.where(won, selected[rows], ABSTAIN)
            proved = proved_radius(votes[rows, selected[rows]], self.n, self.radius_level(targets=group))
            radius[rows] = np.where(won, proved.clip(min=0), 0)

        row, target = targets.nonzero()
        level = pair_level(self.alpha * _TARGETS_SHARE, votes)
        ruled_out = np.zeros_like(targets)
        ruled_out[row, target] = radius_against(votes[:, :-1].max(axis=1)[row], votes[row, target], self.n, level) > eps
        return Decision(prediction, radius, ruled_out, votes)

    def _select(self, draw: Draw, count: int) -> Array:
        """Cohen's 100 draws, and up to n / 10 where they leave doubt, as a wrong pick would force an abstention."""
        votes = draw(np.arange(count), SELECTION_DRAWS)
        doubtful = np.flatnonzero(winner(votes, self.alpha) == ABSTAIN)
        if len(doubtful) and (more := self.n // 10 - SELECTION_DRAWS) > 0:
            votes[doubtful] += draw(doubtful, more)
        return votes[:, :-1].argmax(axis=1)
