"""Counting the network's votes under noise, with the draws of many images packed into each batch."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from robustlit.certify.smoothing.runner import Runner
from robustlit.certify.smoothing.tally import Array
from robustlit.seeding import Draws

_NOISE_VALUES_AT_ONCE = 2**20


def default_batch_size(images: Tensor) -> int:
    """A power of two that keeps a CPU's activations near its cache, or a GPU busy."""
    values, largest = (2**18, 512) if images.device.type == "cpu" else (2**24, 2048)
    return min(largest, 2 ** max(3, (values // images.shape[1:].numel()).bit_length() - 1))


class Ballot:
    """Draws votes for a batch of images. Each image has its own stream of noise, which is never clipped or reused."""

    def __init__(self, network: Runner, images: Tensor, noise: Draws, *, sigma: float, batch_size: int) -> None:
        self.network, self.images, self.noise, self.sigma = network, images, noise, sigma
        self.batch = images.new_zeros(batch_size, *images.shape[1:])
        self.classes, self.draws = network.classes, 0

    def __call__(self, rows: Array, count: int) -> Array:
        """The (rows, K + 1) votes of ``count`` new draws for each row; the last column holds the spoiled ones."""
        if not self.network.shares_draws:
            states = partial(self.network.generator_states, self.images.device)
            before, votes = states(), self._count(self._packed(rows, count), len(rows))
            self.network.shares_draws |= states() != before  # it may draw only on some images
        if self.network.shares_draws:
            votes = self._count(self._apart(rows, count), len(rows))
        self.draws += len(rows) * count
        return votes.cpu().numpy()

    def _count(self, outputs: Iterator[tuple[Tensor, Tensor]], rows: int) -> Tensor:
        """From logits, and for each which of the rows it belongs to."""
        classes = self.classes
        votes = torch.zeros(rows, classes + 1, dtype=torch.long, device=self.images.device)
        for logits, owner in outputs:
            best, choice = logits.max(dim=1)  # NaN anywhere in a row makes its maximum NaN.
            cells = owner * (classes + 1) + choice.masked_fill(~best.isfinite(), classes)
            votes.view(-1).index_add_(0, cells, torch.ones_like(cells))
        return votes

    def _packed(self, rows: Array, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        size, total, done = len(self.batch), len(rows) * count, 0
        for noisy in self._noisy_copies(rows, count):
            while len(noisy):
                start = done % size
                part, noisy = noisy[: size - start], noisy[size - start :]
                filled, done = start + len(part), done + len(part)
                self.batch[start:filled] = part
                if filled == size or done == total:
                    # Even a part-filled batch runs whole: kernels, and so their rounding, change with its size.
                    owners = torch.arange(done - filled, done, device=self.batch.device) // count
                    yield self.network(self.batch)[:filled], owners

    def _apart(self, rows: Array, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """No call holds two copies of one image, so what the network draws for a call is new at each of its votes."""
        for owners in torch.arange(len(rows), device=self.images.device).split(len(self.batch)):
            chosen = torch.as_tensor(rows)[owners.cpu()]
            images, noise = self.images[chosen], self.noise[chosen]
            piece = min(max(1, _NOISE_VALUES_AT_ONCE // images.numel()), len(self.batch))
            for start in range(0, count, piece):
                drawn = noise.normal(min(piece, count - start), *images.shape[1:]).to(images)
                calls = (images[:, None] + self.sigma * drawn).transpose(0, 1).contiguous()
                yield torch.cat([self.network(batch) for batch in calls]), owners.repeat(len(calls))

    def _noisy_copies(self, rows: Array, count: int) -> Iterator[Tensor]:
        # The numbers that a generator gives depend on how they are asked for, so pieces ignore the batch size.
        piece = max(1, _NOISE_VALUES_AT_ONCE // self.images.shape[1:].numel())
        for row in rows.tolist():
            image, generator = self.images[row], self.noise.generators[row]
            for start in range(0, count, piece):
                noise = image.new_empty(min(piece, count - start), *image.shape)
                yield noise.normal_(std=self.sigma, generator=generator).add_(image)
