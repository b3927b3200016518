"""Counting the network's votes under noise, with the draws of many images packed into each batch."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from robustlit.certify.smoothing.tally import Array
from robustlit.seeding import Draws

_NOISE_VALUES_AT_ONCE = 2**20


def default_batch_size(images: Tensor) -> int:
    """A power of two that keeps a CPU's activations near its cache, or a GPU busy."""
    values, largest = (2**18, 512) if images.device.type == "cpu" else (2**24, 2048)
    return min(largest, 2 ** max(3, (values // images.shape[1:].numel()).bit_length() - 1))


class Ballot:
    """Draws votes for a batch of images. Each image has its own stream of noise, which is never clipped or reused."""

    def __init__(
        self,
        network: Callable[[Tensor], Tensor],
        images: Tensor,
        noise: Draws,
        *,
        classes: int,
        sigma: float,
        batch_size: int,
    ) -> None:
        self.network, self.images, self.noise, self.sigma = network, images, noise, sigma
        self.batch = images.new_zeros(batch_size, *images.shape[1:])
        self.classes, self.draws = classes, 0

    def __call__(self, rows: Array, count: int) -> Array:
        """The (rows, K + 1) votes of ``count`` new draws for each row; the last column holds the spoiled ones."""
        classes, done = self.classes, 0
        votes = torch.zeros(len(rows), classes + 1, dtype=torch.long, device=self.images.device)
        for filled in self._fill_batches(rows, count):
            # Even a part-filled batch runs whole: kernels, and so their rounding, change with the batch's size.
            logits = self.network(self.batch)[:filled]
            best, choice = logits.max(dim=1)  # NaN anywhere in a row makes its maximum NaN.
            owner = torch.arange(done, done + filled, device=logits.device) // count
            cells = owner * (classes + 1) + choice.masked_fill(~best.isfinite(), classes)
            votes.view(-1).index_add_(0, cells, torch.ones_like(cells))
            done += filled
        self.draws += done
        return votes.cpu().numpy()

    def _fill_batches(self, rows: Array, count: int) -> Iterator[int]:
        filled = 0
        for noisy in self._noisy_copies(rows, count):
            while len(noisy):
                taken = min(len(noisy), len(self.batch) - filled)
                self.batch[filled : filled + taken] = noisy[:taken]
                noisy, filled = noisy[taken:], filled + taken
                if filled == len(self.batch):
                    yield filled
                    filled = 0
        if filled:
            yield filled

    def _noisy_copies(self, rows: Array, count: int) -> Iterator[Tensor]:
        # The numbers that a generator gives depend on how they are asked for, so pieces ignore the batch size.
        piece = max(1, _NOISE_VALUES_AT_ONCE // self.images.shape[1:].numel())
        for row in rows.tolist():
            image, generator = self.images[row], self.noise.generators[row]
            for start in range(0, count, piece):
                noise = image.new_empty(min(piece, count - start), *image.shape)
                yield noise.normal_(std=self.sigma, generator=generator).add_(image)
