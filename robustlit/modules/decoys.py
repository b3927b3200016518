"""Certified training that also learns where to withhold a certificate."""

from collections.abc import Sequence
from functools import cached_property
from math import ceil

import torch
from torch import Tensor

from robustlit.data.augment import Augmentation
from robustlit.modules.certified import margin_loss, mixed_margins
from robustlit.modules.crown_ibp import CrownIbpModule
from robustlit.settings.methods import CrownIbpDecoys


class CrownIbpDecoysModule(CrownIbpModule):
    """CROWN-IBP, and once the radius is full, a hinge on the least proved margin of each decoy's own prediction.

    A decoy is a training image scrambled until it has no class, so any certificate for it is a false comfort.
    Decoys share the batch, and so its batch-norm statistics: in a pass of their own they cost clean certificates.
    """

    settings = CrownIbpDecoys
    method: CrownIbpDecoys
    prefers_native = True

    @cached_property
    def scramble(self) -> Augmentation:
        return Augmentation(self.method.decoys)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        if self.strength < 1:
            return super().loss(images, labels)
        method, real = self.method, len(images)
        seeds = torch.randint(2**62, (ceil(method.share * real),)).tolist()
        decoys = self.scramble(images[: len(seeds)], seeds)
        bounds = self.propagate(torch.cat([images, decoys]))
        answers = bounds.logits[real:].argmax(dim=1)
        margins = mixed_margins(bounds, torch.cat([labels, answers]), beta=method.beta_end)
        loss = self.with_clean_loss(margin_loss(margins[:real], labels), bounds.logits[:real], labels)
        least = margins[real:].scatter(1, answers[:, None], torch.inf).amin(dim=1)
        return loss + method.weight * (least + method.margin).relu().mean()

    def batch_loss(self, batch: Sequence[Tensor]) -> Tensor:
        if self.global_step == 0:
            self.scramble(batch[0][:1], [0])  # a faulty pipeline fails now, not after the ramp
        return super().batch_loss(batch)
