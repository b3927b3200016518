"""The inner attack of adversarial training."""

from collections.abc import Callable

from torch import Tensor, nn

from robustlit.attacks.differentiation import NoGradient, gradient_of
from robustlit.errors import InputError
from robustlit.modes import in_eval_mode
from robustlit.threat import Threat


def training_pgd(
    network: nn.Module,
    images: Tensor,
    loss_fn: Callable[[Tensor], Tensor],
    threat: Threat,
    *,
    steps: int,
    start: Tensor | None = None,
) -> Tensor:
    """Images of the region that minimise ``loss_fn(logits)``, which is (N,) or a scalar (Madry et al., 2018).

    Without ``start`` the search begins at random, from torch's global generator. Steps are 2.5 eps / ``steps`` long,
    and at most 1.25 eps (Wong et al., 2020). The network is attacked in eval mode; its mode, batch-norm statistics and
    parameter gradients are left as they were.
    """
    if steps < 1:
        raise InputError(f"an attack needs at least one step, not {steps}")
    if threat.eps == 0 or not len(images):
        return images.detach()
    size = threat.eps * min(2.5 / steps, 1.25)
    with in_eval_mode(network):
        region = threat.around(images.detach())
        points = region.random_points() if start is None else region.project(start.detach())
        for _ in range(steps):
            try:
                gradient = gradient_of(lambda leaf: loss_fn(network(region.render(leaf).clone())), points)
            except NoGradient as cut:
                raise InputError(f"training against {threat} needs gradients, and there are none: {cut}") from cut
            points = region.project(points.add(region.downhill(gradient, points), alpha=size))
        return region.render(points)
