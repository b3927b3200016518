"""Ordinary training: the baseline that robustness is measured against."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from robustlit.modules.base import RobustModule
from robustlit.settings.methods import Standard


class StandardModule(RobustModule[Standard]):
    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.network(images), labels)
