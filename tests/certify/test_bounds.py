"""The native engine against attacks, closed forms, optimisers and a dense reference."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog, minimize
from torch import nn
from torch.nn import functional as F

from robustlit.certify import CASCADE, make_engine
from robustlit.certify.native import crown
from robustlit.threat import Threat

SHAPE = (2, 8, 8)
REFERENCE = torch.tensor([0, 3, 1])
THREATS = [
    Threat(norm=norm, eps=eps, clip=clip) for norm, eps in (("linf", 0.03), ("l2", 0.25)) for clip in (True, False)
]


def bound(network, images, threat, method, reference=REFERENCE):
    with torch.no_grad():
        engine = make_engine(network, images.shape[1:], engine="native")
        return engine.margin_bounds(images, reference, threat, method=method)


@pytest.mark.parametrize("threat", THREATS, ids=repr)
def test_bounds_lie_below_attacked_margins(any_network, pictures, threat, least_margins):
    reached = least_margins(any_network, pictures, REFERENCE, threat)
    for method in CASCADE[:-1]:
        assert (bound(any_network, pictures, threat, method) <= reached + 1e-5).all(), method


def test_alpha_crown_lies_between_crown_and_the_attack(any_network, pictures, least_margins):
    threat, images, reference = Threat(eps=0.05), pictures[:1], REFERENCE[:1]
    plain, tuned = (bound(any_network, images, threat, method, reference) for method in ("crown", "alpha_crown"))
    assert (tuned <= least_margins(any_network, images, reference, threat) + 1e-5).all()
    assert (tuned >= plain - 1e-5).all()


def test_bounds_close_on_the_margins_as_the_ball_shrinks(any_network, pictures):
    logits = any_network(pictures.clone()).detach()
    for method in CASCADE[:-1]:
        for threat in (Threat(eps=0), Threat(norm="l2", eps=0), Threat(norm="l2", eps=1e-8)):
            margins = logits.gather(1, REFERENCE[:, None]) - logits
            torch.testing.assert_close(bound(any_network, pictures, threat, method), margins, atol=1e-4, rtol=0)


@pytest.mark.parametrize("threat", THREATS[::2], ids=repr)
def test_windows_give_the_same_bounds_as_whole_rows(any_network, pictures, threat, monkeypatch):
    expected = [bound(any_network, pictures, threat, method) for method in ("crown", "dual")]
    monkeypatch.setattr("robustlit.certify.native.backward.keeps_windows", lambda step: False)
    for method, windowed in zip(("crown", "dual"), expected, strict=True):
        torch.testing.assert_close(bound(any_network, pictures, threat, method), windowed, atol=1e-4, rtol=1e-4)


def test_bounds_do_not_depend_on_how_work_is_split(any_network, pictures, monkeypatch):
    whole = bound(any_network, pictures, THREATS[0], "crown")
    monkeypatch.setattr(crown, "CPU_VALUES", 2000)
    alone = [bound(any_network, pictures[[row]], THREATS[0], "crown", REFERENCE[[row]]) for row in range(3)]
    torch.testing.assert_close(torch.cat(alone), whole, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("clip", [True, False])
def test_every_method_is_exact_on_a_linear_model(norm, clip):
    network = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(8, 3)).double().eval()
    image = torch.tensor([0, 1, 0.02, 0.97, 0.5, 0.1, 0.9, 0.3, 0.05], dtype=torch.float64).view(1, 1, 3, 3)
    threat, pixels = Threat(norm=norm, eps=0.4, clip=clip), image.flatten().numpy()
    jacobian = torch.autograd.functional.jacobian(network, image).view(3, 9).numpy()
    logits = network(image)[0].detach().numpy()
    box = np.stack([side.flatten().numpy() - pixels for side in threat.box(image)], axis=1)
    expected = [0.0]
    for other in (1, 2):
        slope = jacobian[0] - jacobian[other]
        if norm == "linf":
            best = linprog(slope, bounds=box)
        else:
            ball = {"type": "ineq", "fun": lambda move: threat.eps**2 - move @ move}
            best = minimize(slope.dot, np.zeros(9), bounds=box, constraints=ball, tol=1e-12)
        expected.append(logits[0] - logits[other] + best.fun)
    for method in CASCADE:
        assert bound(network, image, threat, method, torch.tensor([0]))[0].tolist() == pytest.approx(expected, abs=1e-6)


def test_max_pool_bounds_hold_on_a_grid_of_every_point():
    network = nn.Sequential(
        nn.Linear(2, 16), nn.Unflatten(1, (1, 4, 4)), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, 3)
    )
    centres, reference = torch.rand(20, 2), torch.zeros(20, dtype=torch.long)
    offsets = torch.cartesian_prod(*[torch.linspace(-0.5, 0.5, 41)] * 2)
    logits = network((centres[:, None] + offsets).flatten(0, 1)).view(20, -1, 3)
    least = (logits[..., :1] - logits).amin(dim=1)
    for method in CASCADE[:-1]:
        assert (bound(network.eval(), centres, Threat(eps=0.5, clip=False), method, reference) <= least + 1e-5).all()


@pytest.mark.parametrize("method", CASCADE[:-1])
def test_gradients_match_finite_differences(any_network, pictures, method):
    """In training mode, so through the batch's statistics as well."""
    network, images = any_network.double().train(), pictures.double()
    engine = make_engine(network, SHAPE, engine="native", training=True)

    def loss():
        torch.manual_seed(1)
        return engine.propagate(images, Threat(eps=0.02)).margins(REFERENCE, method=method).sum()

    parameters = list(network.parameters())
    direction = [torch.randn_like(parameter) for parameter in parameters]
    slope = sum((a * b).sum() for a, b in zip(torch.autograd.grad(loss(), parameters), direction, strict=True))
    ends = []
    with torch.no_grad():
        for step in (1e-8, -2e-8):
            torch._foreach_add_(parameters, direction, alpha=step)
            ends.append(loss())
    assert (ends[0] - ends[1]).item() / 2e-8 == pytest.approx(slope.item(), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("eps", [0, 0.02, 0.9])
def test_the_fused_loss_bounds_the_cross_entropy(zoo, pictures, eps):
    network, threat = zoo("batch_norm"), Threat(eps=eps)
    bounds = make_engine(network, SHAPE, engine="native", training=True).propagate(pictures, threat)
    loss = bounds.fused_loss(REFERENCE)
    for _ in range(20):
        points = threat.project(pictures + torch.randn_like(pictures).sign(), around=pictures)
        seen = F.cross_entropy(network(points), REFERENCE, reduction="none")
        assert (seen <= loss + 1e-5).all()
    if eps == 0:
        torch.testing.assert_close(loss, seen, atol=1e-4, rtol=0)
    loss.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("method", ["dual", "crown"])
def test_leaving_out_dead_channels_changes_no_bound_and_no_gradient(zoo, pictures, method, monkeypatch):
    network, pruner, widths = zoo("plain"), crown.without_dead_channels, []
    for layer in (0, 2, 5):
        network[layer].bias.data[1] = -9

    def measured(graph, boxes):
        graph = pruner(graph, boxes)
        widths.extend(step.shape[0] for step in graph.values())
        return graph

    seen = []
    for stand_in in (measured, lambda graph, boxes: graph):
        monkeypatch.setattr(crown, "without_dead_channels", stand_in)
        bounds = make_engine(network, SHAPE, engine="native", training=True).propagate(pictures, THREATS[0])
        margins = bounds.margins(REFERENCE, method=method)
        seen.append([margins, *torch.autograd.grad(margins.sum(), list(network.parameters()))])
    torch.testing.assert_close(*seen)
    assert widths[1:6] == [2, 2, 3, 3, 48] and widths[6] < 8


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(4, 2, 1), (2, 2, 0), ((6, 2), (3, 1), (2, 1)), (3, 2, 1)])
def test_a_strided_first_layer_is_exact(pictures, kernel, stride, padding):
    body = nn.Sequential(nn.Conv2d(2, 5, kernel, stride, padding), nn.Flatten())
    network = nn.Sequential(body, nn.Linear(body(pictures).shape[1], 4)).eval()
    logits, slopes = network(pictures), torch.autograd.functional.jacobian(network, pictures[:1]).view(4, -1)
    expected = logits.gather(1, REFERENCE[:, None]) - logits - 0.03 * torch.cdist(slopes, slopes, p=1)[REFERENCE]
    torch.testing.assert_close(bound(network, pictures, Threat(eps=0.03, clip=False), "crown"), expected.detach())
