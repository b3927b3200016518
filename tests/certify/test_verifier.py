"""The verifier's certificates, against a linear program, brute force and a published table."""

import copy
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch import nn

from robustlit.certify import CASCADE, UnsupportedNetwork, Verifier, make_engine
from robustlit.certify.lirpa_bridge import installed
from robustlit.errors import InputError
from robustlit.threat import Threat

SHAPE, PLANE = (2, 8, 8), (1, 1, 2)
needs_lirpa = pytest.mark.skipif(not installed(), reason="auto_LiRPA is not installed")
ENGINES = ["native", pytest.param("auto_lirpa", marks=needs_lirpa)]


def balanced(network, images):
    """Random networks give one class everywhere, until their logits are centred."""
    with torch.no_grad():
        network[-1].bias -= network.eval()(images).mean(dim=0)
    return network


@pytest.fixture
def plane():
    """A network of two pixels, small enough to try every point of a ball, and images for it."""
    images = torch.rand(60, *PLANE)
    layers = [nn.Flatten(), nn.Linear(2, 12), nn.ReLU(), nn.Linear(12, 12), nn.ReLU(), nn.Linear(12, 4)]
    with torch.no_grad():
        layers[1].bias.copy_(-(layers[1].weight * torch.rand(12, 2)).sum(dim=1))  # each ReLU bends inside the square
    return balanced(nn.Sequential(*layers), images), images


def reachable(network, images, threat):
    """(N, K): the classes given to some point of a fine grid on each ball."""
    offsets = torch.cartesian_prod(*[torch.linspace(-threat.eps, threat.eps, 41)] * 2).view(-1, *PLANE)
    around = images.repeat_interleave(len(offsets), dim=0)
    logits = network(threat.project(around + offsets.repeat(len(images), 1, 1, 1), around=around))
    return nn.functional.one_hot(logits.argmax(dim=1), logits.shape[1]).view(len(images), len(offsets), -1).any(dim=1)


def linear(weight, bias):
    layer = nn.Linear(len(weight[0]), len(weight))
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return nn.Sequential(nn.Flatten(), layer)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_no_point_of_the_ball_is_given_a_class_that_was_ruled_out(plane, engine, norm):
    (network, images), threat = plane, Threat(norm=norm, eps=0.08)
    images = images if engine == "native" else images[:6]
    reached = reachable(network, images, threat)
    found = Verifier(network, PLANE, engine=engine).certify(images, threat, targets=torch.ones_like(reached))
    assert not (found.ruled_out & reached).any()
    assert torch.equal(found.certified, found.ruled_out.sum(dim=1) == 3)
    assert found.certified.sum() >= 0.7 * (reached.sum(dim=1) == 1).sum() > 0


def test_the_cascade_credits_the_cheapest_stage_and_loses_nothing(plane):
    (network, images), threat = plane, Threat(eps=0.06)
    alone = {method: Verifier(network, PLANE, method=method).certify(images, threat) for method in CASCADE[:-1]}
    found = Verifier(network, PLANE).certify(images, threat)
    assert len(set(found.proved_by) - {""}) >= 2
    assert [bool(name) for name in found.proved_by] == found.certified.tolist()
    for number, (method, single) in enumerate(alone.items()):
        assert set(single.proved_by) <= {method, ""}
        assert all(found.proved_by[row] in CASCADE[: number + 1] for row in single.certified.nonzero()[:, 0])
    assert [name == "ibp" for name in found.proved_by] == alone["ibp"].certified.tolist()


@pytest.mark.parametrize("engine", ENGINES)
def test_alpha_crown_reaches_the_linear_program_of_one_hidden_layer(engine):
    network = nn.Sequential(nn.Flatten(), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).double().eval()
    image, threat = torch.rand(1, 1, 2, 2, dtype=torch.float64), Threat(eps=0.5, clip=False)
    first, offset, last, bias = (parameter.detach().numpy() for parameter in network.parameters())
    pixels = image.flatten().numpy()
    low, high = (first @ pixels + offset + sign * threat.eps * abs(first).sum(axis=1) for sign in (-1, 1))
    slope = (high.clip(min=0) - low.clip(min=0)) / (high - low)
    # Variables are the pixels and the activations, each of which lies in its triangle.
    best = linprog(
        np.r_[np.zeros(4), last[0] - last[1]],
        A_ub=np.block([[first, -np.eye(8)], [-slope[:, None] * first, np.eye(8)]]),
        b_ub=np.r_[-offset, slope * (offset - low) + low.clip(min=0)],
        bounds=[(pixel - threat.eps, pixel + threat.eps) for pixel in pixels] + [(0, None)] * 8,
    )
    optimum, engine = best.fun + bias[0] - bias[1], make_engine(network.float(), (1, 2, 2), engine=engine)
    image = image.float()
    with torch.no_grad():
        found = {m: engine.margin_bounds(image, torch.tensor([0]), threat, method=m)[0, 1].item() for m in CASCADE}
    assert max(found.values()) <= optimum + 1e-5
    assert optimum - found["alpha_crown"] < 0.1 * (optimum - found["crown"])


@pytest.mark.parametrize(("norm", "dual_norm"), [("linf", 7), ("l2", 5)])
def test_the_curve_of_a_linear_model_is_its_distance_to_the_boundary(norm, dual_norm):
    network, images = linear([[3.0, -4.0], [0.0, 0.0]], [0.5, 0.0]), torch.rand(50, *PLANE)
    radii = torch.tensor([0.02, 0.05, 0.1, 0.15, 0.2, 0.3], dtype=torch.float64)
    distance = network(images)[:, :1].abs() / dual_norm
    found = Verifier(network, PLANE).certify(images, Threat(norm=norm, eps=0.1, clip=False), radii=radii.tolist())
    assert torch.equal(found.radius, (radii * (radii < distance)).amax(dim=1))
    assert torch.equal(found.certified, found.radius >= 0.1)


def test_a_target_is_ruled_out_by_a_class_other_than_the_prediction():
    network = linear([[0.0, 0.0], [1.0, 0.0], [1.0, 0.0]], [0.55, 0.0, -0.01])
    verifier, image = Verifier(network, PLANE), torch.full((1, *PLANE), 0.5)
    found = verifier.certify(image, Threat(eps=0.1), targets=torch.ones(1, 3, dtype=torch.bool))
    assert found.ruled_out.tolist() == [[False, False, True]] and not found.certified


def test_images_that_a_few_steps_break_are_spared_the_costly_stages(monkeypatch):
    network, bounded = linear([[3.0, -4.0], [0.0, 0.0]], [0.5, 0.0]), Counter()
    verifier = Verifier(network, PLANE)
    pair_bounds = verifier.engine.pair_bounds

    def counted(images, pairs, threat, *, method, goal):
        bounded[method] += len(pairs.rows)
        return pair_bounds(images, pairs, threat, method=method, goal=goal)

    monkeypatch.setattr(verifier.engine, "pair_bounds", counted)
    found = verifier.certify(torch.rand(20, *PLANE), Threat(eps=0.1))
    assert list(+bounded) == ["ibp"] and not found.certified.all()


@pytest.mark.parametrize("engine", ENGINES)
def test_what_is_not_a_number_never_certifies(zoo, pictures, engine):
    network, threat = zoo("plain"), Threat(eps=1e-5)
    verifier = Verifier(network, SHAPE, engine=engine)
    pictures[1, 0, 0, 0] = torch.nan
    found = verifier.certify(pictures, threat, radii=[1e-6], targets=torch.ones(3, 4, dtype=torch.bool))
    assert found.certified.tolist() == [True, False, True] and not found.ruled_out[1].any() and found.radius[1] == 0
    for spoiled in (torch.nan, torch.inf):
        network[-1].bias.data[0] = spoiled
        assert not verifier.certify(pictures, threat).ruled_out.any()


@pytest.mark.parametrize("bound", [torch.nan, torch.inf])
def test_a_bound_that_is_not_finite_proves_nothing(zoo, pictures, monkeypatch, bound):
    verifier = Verifier(zoo("plain"), SHAPE)
    monkeypatch.setattr(verifier.engine, "pair_bounds", lambda _, pairs, *__, **___: pairs.rows * 0.0 + bound)
    assert not verifier.certify(pictures, Threat(eps=1e-5)).ruled_out.any()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("gap", "certified"), [(0.0, False), (2**-14, False), (0.1, True)])
def test_a_margin_within_rounding_error_stays_uncertified(engine, gap, certified):
    """The true margin is ``gap`` everywhere, but beside logits of 1,000 float32 cannot hold the small one."""
    network = linear([[1000.0, 1000.0], [1000.0, 1000.0]], [gap, 0.0])
    found = Verifier(network, PLANE, engine=engine).certify(torch.rand(4, *PLANE), Threat(eps=0.01))
    assert found.certified.tolist() == [certified] * 4


@pytest.mark.parametrize("name", ["mlp", "batch_norm", "residual", "functional"])
def test_the_rounding_estimate_covers_the_error_against_float64(zoo, name):
    network, images = zoo(name), torch.rand(200, *SHAPE)
    with torch.no_grad():
        logits = network(images.clone())
        error = make_engine(network, SHAPE).rounding_error(images, logits)
        assert ((logits - network.double()(images.double())).abs() < error).all() and error.max() < 1e-4


@pytest.mark.parametrize("engine", ENGINES)
def test_the_callers_modes_change_nothing_and_are_given_back(zoo, pictures, engine, request):
    network, threat = balanced(zoo("batch_norm"), pictures), Threat(eps=0.002)
    expected = Verifier(network, SHAPE, engine=engine).certify(pictures, threat, radii=[0.0005, 0.001, 0.004])
    kernels, seen = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul), set()
    for kernel in kernels:
        request.addfinalizer(partial(setattr, kernel, "fp32_precision", kernel.fp32_precision))
        kernel.fp32_precision = "tf32"
    network[1].register_forward_hook(
        lambda layer, _, out: seen.add((layer.training, out.dtype == torch.bfloat16, kernels[1].fp32_precision))
    )
    state = copy.deepcopy(network.train().state_dict())
    with torch.autocast("cpu"), torch.inference_mode():
        found = Verifier(network, SHAPE, engine=engine).certify(pictures.clone(), threat, radii=[0.0005, 0.001, 0.004])
    torch.testing.assert_close(found[:4], expected[:4], atol=0, rtol=0)
    assert found.radius.any() and seen == {(False, False, "ieee")}
    assert all(module.training for module in network.modules())
    assert all(kernel.fp32_precision == "tf32" for kernel in kernels)
    torch.testing.assert_close(network.state_dict(), state, atol=0, rtol=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_alpha_crown_leaves_no_gradients_on_the_network(plane, engine):
    network, images = plane
    Verifier(network, PLANE, method="alpha_crown", engine=engine).certify(images[:1], Threat(eps=0.3))
    assert all(parameter.grad is None and parameter.requires_grad for parameter in network.parameters())


def test_certificates_do_not_depend_on_the_batch(plane):
    (network, images), threat = plane, Threat(eps=0.06)
    verifier = Verifier(network, PLANE)
    whole = verifier.certify(images[:24], threat, radii=[0.03])
    parts = [verifier.certify(part, threat, radii=[0.03]) for part in images[:24].split([1, 0, 7, 16])]
    for field in range(4):
        assert torch.equal(torch.cat([part[field] for part in parts]), whole[field])
    assert [name for part in parts for name in part.proved_by] == whole.proved_by


class Branching(nn.Module):
    def forward(self, x):
        return x if x.max() > 0 else -x


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn(x.shape[1:])


@pytest.mark.parametrize(
    ("layer", "engine", "message"),
    [
        (nn.Tanh(), "native", r"layer '1' \(Tanh\)"),
        (nn.ReLU6(), "native", r"layer '1' \(ReLU6\)"),
        (nn.ELU(), "auto", r"layer '1' \(ELU\)"),
        (nn.BatchNorm2d(3, track_running_stats=False), "auto", r"layer '1' \(BatchNorm2d\).*statistics of the batch"),
        (Branching(), "auto", r"layer '1' \(Branching\)"),
        (Noisy(), "auto", "random numbers"),
    ],
    ids=repr,
)
def test_what_cannot_be_bounded_is_refused_by_name(zoo, layer, engine, message):
    network = zoo("plain")
    network[1] = layer
    with pytest.raises(UnsupportedNetwork, match=message):
        Verifier(network, SHAPE, engine=engine)


def test_a_hook_is_bounded_like_any_layer():
    network, image = linear([[1.0, 0.0], [0.0, 0.0]], [0.0, 0.3]), torch.full((1, *PLANE), 0.5)
    assert Verifier(network, PLANE).certify(image, Threat(eps=0.1)).certified
    network[0].register_forward_hook(lambda layer, _, out: 3 * out - 1)
    assert not Verifier(network, PLANE).certify(image, Threat(eps=0.1)).certified


def test_the_cascade_goes_on_without_a_stage_that_fails(plane, monkeypatch, caplog):
    network, images = plane
    verifier = Verifier(network, PLANE)
    pair_bounds = verifier.engine.pair_bounds

    def failing(*args, method, goal):
        if method == "crown_ibp":
            raise UnsupportedNetwork("no such rule")
        return pair_bounds(*args, method=method, goal=goal)

    monkeypatch.setattr(verifier.engine, "pair_bounds", failing)
    found = verifier.certify(images[:20], Threat(eps=0.06), radii=[0.03])
    assert "dual" in found.proved_by and "crown_ibp" not in found.proved_by
    assert caplog.text.count("without crown_ibp: no such rule") == 1


def test_images_that_the_ball_does_not_fit_are_refused(zoo, pictures):
    verifier, threat = Verifier(zoo("plain"), SHAPE), Threat(eps=0.1)
    with pytest.raises(InputError, match=r"\[0, 1\]"):
        verifier.certify(pictures * 255, threat)
    with pytest.raises(InputError, match="float images of shape"):
        verifier.certify(pictures[:, :1], threat)
    with pytest.raises(InputError, match="did you mean 'crown'"):
        Verifier(zoo("plain"), SHAPE, method="crwn")


@pytest.mark.parametrize(
    ("method", "clip", "counts"),
    [
        ("dual", False, [933, 49, 2, 16]),
        ("dual", True, [938, 44, 2, 16]),
        ("crown", True, [941, 41, 5, 13]),
        ("ibp", True, [0, 982, 0, 18]),
        ("crown_ibp", True, [0, 982, 0, 18]),
    ],
)
def test_the_table_of_wong_and_kolters_network(wong_kolter, real_data, method, clip, counts):
    """The counts are auto_LiRPA 0.7.1's, on the first 1,000 test images."""
    with np.load(real_data / "mnist.npz") as mnist:
        images, labels = (torch.from_numpy(mnist[name][:1000]) for name in ("x_test", "y_test"))
    verifier = Verifier(wong_kolter, (1, 28, 28), method=method)
    found = verifier.certify(images.view(-1, 1, 28, 28) / 255, Threat(eps=0.1, clip=clip))
    assert (2 * (found.prediction != labels) + ~found.certified).bincount(minlength=4).tolist() == counts


def test_with_many_classes_the_closest_goes_first_and_nothing_is_lost(monkeypatch):
    images, threat, bounded = torch.rand(30, 1, 4, 4), Threat(eps=0.012), Counter()
    layers = [nn.Flatten(), nn.Linear(16, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 60)]
    network = balanced(nn.Sequential(*layers), images)
    verifier = Verifier(network, (1, 4, 4))
    pair_bounds = verifier.engine.pair_bounds

    def counted(images, pairs, threat, *, method, goal):
        bounded[most] += len(pairs.rows) * (method != "ibp")
        return pair_bounds(images, pairs, threat, method=method, goal=goal)

    monkeypatch.setattr(verifier.engine, "pair_bounds", counted)
    found = {}
    for most in (20, 100):
        monkeypatch.setattr("robustlit.certify.stages._MANY_MARGINS", most)
        found[most] = verifier.certify(images, threat).certified
    assert torch.equal(found[20], found[100]) and found[20].any() and bounded[20] < bounded[100]
