"""One search's view of the images that it is still working on."""

import torch
from torch import Tensor

from robustlit.attacks.differentiation import NoGradient, gradient_of
from robustlit.attacks.ledger import Ledger
from robustlit.attacks.losses import Loss
from robustlit.attacks.oracle import Reading
from robustlit.seeding import Draws, generator_for


class Pursuit:
    """The images that have an open pair among ``targets``, (N, K) bool, and a loss that leads there.

    Points are the threat's parameters; only the oracle sees images. ``name`` is credited with the wins; with
    ``attempt`` it also seeds the start and the noise.
    """

    def __init__(
        self,
        ledger: Ledger,
        targets: Tensor,
        loss: Loss,
        name: str,
        *,
        attempt: tuple[int | str, ...] = (),
    ) -> None:
        self.ledger = ledger
        self.oracle = ledger.oracle
        self.loss = loss
        self.name = name
        self.purpose = (name, *attempt)
        self.rows = (targets & ledger.open).any(dim=1).nonzero()[:, 0]
        self.targets = (targets & ledger.open)[self.rows]
        self.rivals = ledger.rivals(self.rows, self.targets)
        self.indices = ledger.batch.indices[self.rows]
        self.region = ledger.region[self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def random_start(self) -> Tensor:
        draws = Draws.of(self.indices, self.oracle.seed, "attack start", *self.purpose, device=self.rows.device)
        return self.region.random_points(draws)

    def jittered(self, points: Tensor, spread: float, step: int) -> Tensor:
        """With normal noise, which the batch shares, so that it is cheap and yet no image depends on another."""
        generator = generator_for(self.oracle.seed, "attack blur", *self.purpose, step, device=points.device)
        return self.region.jittered(points, torch.empty_like(points[0]).normal_(0, spread, generator=generator))

    def read(self, points: Tensor, step: int, *, softness: float = 0.0, behind_stem: bool = False) -> Reading:
        """The gradient is that of the parameters: zero where the network or the threat has none."""
        images = self.region.render(points)
        self.ledger.record.tallies["gradients", ""][self.rows] += 1
        reading = self.oracle.read(
            images,
            self.indices,
            (*self.purpose, step),
            lambda scores, part: self.loss(scores, self.targets[part], self.rivals[part]),
            softness=softness,
            behind_stem=behind_stem,
        )
        if images is points:
            return reading
        slopes = reading.gradient
        try:
            gradient = gradient_of(lambda leaf: (self.region.render(leaf) * slopes).flatten(1).sum(dim=1), points)
        except NoGradient:
            gradient = torch.zeros_like(points)
        return reading._replace(gradient=gradient)

    def scores(self, points: Tensor) -> Tensor:
        """Without gradients. Under noise every call meets the same draws, so that two points can be compared."""
        return self.oracle.scores(self.region.render(points), self.indices, self.purpose)

    def report(self, points: Tensor, scores: Tensor, step: int, *, inside: Tensor | None = None) -> Tensor | None:
        """Show the ledger the iterates, or those ``inside`` the region. Returns the rows that go on; None if all do."""
        shown = slice(None) if inside is None else inside
        if not self.ledger.observe(self.rows[shown], points[shown], scores[shown], self.name, (*self.purpose, step)):
            return None
        return (self.ledger.open[self.rows] | ~self.targets).all(dim=1)

    def report_reading(self, points: Tensor | None, reading: Reading, step: int) -> Tensor | None:
        """As ``report``; rows that have no gradient at the start stop too, and are marked for a search without one.

        ``points`` is None where the reading was not taken at an iterate.
        """
        going = None if points is None else self.report(points, reading.scores, step)
        if step > 0:
            return going
        going = torch.ones_like(self.rows, dtype=torch.bool) if going is None else going
        blind = going & ~(reading.gradient.abs() > 0).flatten(1).any(dim=1)
        self.ledger.blind[self.rows[blind]] = True
        return going & ~blind

    def keep(self, going: Tensor, *state: Tensor) -> list[Tensor]:
        """Drop the other rows, here and from a search's own ``state``."""
        kept = going.nonzero()[:, 0]
        self.rows, self.targets, self.rivals = self.rows[kept], self.targets[kept], self.rivals[kept]
        self.indices, self.region = self.indices[kept], self.region[kept]
        return [tensor[kept] for tensor in state]

    def finish(self, points: Tensor) -> None:
        """Show the last iterates. Under noise each gets a vote, as a few draws can miss a narrow win."""
        if self.oracle.noisy:
            self.ledger.submit(self.rows, points, self.name, self.purpose)
        else:
            self.report(points, self.scores(points), -1)
