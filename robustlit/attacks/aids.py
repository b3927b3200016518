"""Ways to a better or quicker gradient, each tried on the network when it is first wanted."""

import warnings
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import disable_saved_tensors_hooks

from robustlit.attacks.differentiation import NoGradient, gradient_of, nodes_behind
from robustlit.attacks.first_layer import QuickFirstLayer
from robustlit.attacks.replay import replayed
from robustlit.attacks.softening import Softening
from robustlit.attacks.stem import Stem
from robustlit.errors import RobustlitError
from robustlit.models.classifier import Forward
from robustlit.modes import seeded_globally
from robustlit.seeding import generator_for
from robustlit.watching import eagerly

_RECOMPUTES = "the network recomputes its activations"


class Aids:
    """The trials use fixed images of the same shape as ``like``, so that they come out alike for every batch."""

    def __init__(self, network: nn.Module, like: Tensor) -> None:
        self.network, self._like = network, like

    def forward(self, softness: float) -> Forward:
        """The network as a gradient is to be taken through it."""
        if softness:
            return partial(self._softened, softening=Softening(softness))
        return partial(self._quickened, quick=QuickFirstLayer()) if self.quick_first_layer else self.network

    @property
    def differentiable(self) -> bool:
        return self._own_gradient is not None

    @cached_property
    def quick_first_layer(self) -> bool:
        """``QuickFirstLayer`` applies to the network, and leaves its gradient as it is."""
        if not self._like.is_cpu or not any(isinstance(module, nn.Conv2d) for module in self.network.modules()):
            return False
        if (expected := self._own_gradient) is None:
            return False
        try:
            gradient = self._gradient(partial(self._quickened, quick=(quick := QuickFirstLayer())))
        except RobustlitError:  # it recomputes its activations, say, or differentiates by its own weights
            return False
        return quick.used and bool((gradient - expected).abs().amax() <= 1e-4 * expected.abs().amax())

    @cached_property
    def softens(self) -> bool:
        """``Softening`` finds something to soften in the network, and then a gradient."""
        softening = Softening(1.0)
        return self._works("soften its activations", partial(self._softened, softening=softening)) and softening.bent

    @cached_property
    def stem(self) -> Stem | None:
        """None unless there is a gradient at its output."""
        if (stem := Stem.of(self._in_view, self._like)) is None:
            return None
        works = self._works("start behind its first layers", lambda leaf: stem.nudged(self._images, 0 * leaf))
        return stem if works else None

    @cached_property
    def _images(self) -> Tensor:
        return torch.rand(2, *self._like.shape[1:], generator=generator_for("aids")).to(self._like)

    @cached_property
    def _own_gradient(self) -> Tensor | None:
        try:
            return self._gradient(self.network)
        except NoGradient:
            return None

    @cached_property
    def _in_view(self) -> Forward:
        """The network with every operator called once, from Python."""
        return replayed(self.network) if self._hides_operators() else self.network

    def _hides_operators(self) -> bool:
        if any(isinstance(module, torch.jit.ScriptModule) for module in self.network.modules()):
            return True
        if not self.differentiable:
            return False
        with eagerly(), seeded_globally(0, self._like.device), torch.enable_grad():
            try:
                with disable_saved_tensors_hooks(_RECOMPUTES):
                    logits = self.network(self._images.clone().requires_grad_().clone())
            except RuntimeError as error:
                if _RECOMPUTES in str(error):
                    return True
                raise
        return any(isinstance(node, BackwardCFunction) for node in nodes_behind(logits.grad_fn))

    def _softened(self, images: Tensor, *, softening: Softening) -> Tensor:
        forward = self._in_view
        with eagerly(), softening:
            return forward(images)

    def _quickened(self, images: Tensor, *, quick: QuickFirstLayer) -> Tensor:
        with eagerly(), quick:
            return self.network(images)

    def _works(self, aid: str, forward: Forward) -> bool:
        """A failure that the network does not have by itself is the aid's, and is told but does not stop the attack."""
        try:
            self._gradient(forward)
        except NoGradient:
            return False
        except RobustlitError as error:
            if not self.differentiable:  # which raises, if the fault is the network's
                raise
            warnings.warn(f"on this network, attacks cannot {aid}: {error.__cause__}", stacklevel=1)
            return False
        return True

    def _gradient(self, forward: Forward) -> Tensor:
        def first_logit(images: Tensor) -> Tensor:
            with seeded_globally(0, images.device):
                return forward(images.clone())[:, 0]

        return gradient_of(first_logit, self._images, mend=True)
