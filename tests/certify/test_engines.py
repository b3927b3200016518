"""Both engines behind one interface: they agree, and they train the plain network."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from robustlit.certify import CASCADE, make_engine
from robustlit.certify.lirpa_bridge import installed
from robustlit.certify.native import fusion
from robustlit.threat import Threat

SHAPE = (2, 8, 8)
LABELS = torch.tensor([0, 3, 1])
needs_lirpa = pytest.mark.skipif(not installed(), reason="auto_LiRPA is not installed")
ENGINES = ["native", pytest.param("auto_lirpa", marks=needs_lirpa)]


@needs_lirpa
@pytest.mark.parametrize("name", ["mlp", "plain", "batch_norm", "residual"])
@pytest.mark.parametrize("threat", [Threat(eps=0.02), Threat(norm="l2", eps=0.2, clip=False)], ids=repr)
def test_engines_agree_in_values_and_gradients(zoo, pictures, name, threat):
    network = zoo(name).train()
    seen = []
    for engine in ("native", "auto_lirpa"):
        twin = copy.deepcopy(network)
        bounds = make_engine(twin, SHAPE, engine=engine, training=True).propagate(pictures, threat)
        values = [bounds.logits, bounds.fused_loss(LABELS), *(end for ends in bounds.relu_inputs() for end in ends)]
        values += [bounds.margins(LABELS, method=method) for method in CASCADE[:-1]]
        gradients = torch.autograd.grad(sum(value.mean() for value in values), list(twin.parameters()))
        seen.append(
            (values, [part / max(part.abs().max() for part in gradients) for part in gradients], twin.state_dict())
        )
    torch.testing.assert_close(*seen, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_step_treats_the_network_as_a_plain_forward_pass_would(zoo, pictures, engine):
    network = zoo("batch_norm").train()
    network[2].momentum = None
    network[5].eval()
    network[4].weight.requires_grad_(False)
    twin, state = copy.deepcopy(network), torch.get_rng_state()
    bounder = make_engine(network, SHAPE, engine=engine, training=True)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(network.state_dict(), twin.state_dict(), atol=0, rtol=0)

    trained, fired = [parameter for parameter in network.parameters() if parameter.requires_grad], []
    for parameter in trained:
        parameter.register_post_accumulate_grad_hook(fired.append)  # as DDP does
    for images in (pictures, pictures / 2):
        bounds = bounder.propagate(images, Threat(eps=0.01))
        (bounds.margins(LABELS, method="ibp") + bounds.margins(LABELS, method="crown_ibp")).sum().backward()
        torch.testing.assert_close(bounds.logits, twin(images), atol=1e-4, rtol=1e-4)
    assert len(fired) == 2 * len(trained) and not network[4].weight.requires_grad
    torch.testing.assert_close(network.state_dict(), twin.state_dict())


@pytest.mark.parametrize("engine", ENGINES)
def test_the_engine_follows_new_weights_and_modes(zoo, pictures, engine):
    network = zoo("batch_norm").train()
    bounder = make_engine(network, SHAPE, engine=engine, training=True)
    network.load_state_dict(zoo("batch_norm").state_dict(), assign=True)
    with torch.inference_mode():
        logits = network.eval()(pictures)
        margins = bounder.margin_bounds(pictures, LABELS, Threat(eps=0), method="crown_ibp")
    torch.testing.assert_close(margins, logits.gather(1, LABELS[:, None]) - logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_balls_around_other_points_use_the_clean_statistics(zoo, pictures, engine):
    network, centres = zoo("mlp").train(), pictures.flip(0)
    bounds = make_engine(network, SHAPE, engine=engine, training=True).propagate(
        pictures, Threat(eps=0), around=centres
    )
    logits = bounds.logits.flip(0)
    expected = logits.gather(1, LABELS[:, None]) - logits
    torch.testing.assert_close(bounds.margins(LABELS, method="ibp"), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_training_works_in_bfloat16(zoo, pictures, engine):
    network = zoo("batch_norm").train()
    bounder, results = make_engine(network, SHAPE, engine=engine, training=True), []
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            bounds = bounder.propagate(pictures, Threat(eps=0.02))
            margins = [bounds.margins(LABELS, method=method) for method in CASCADE[:3]]
            results.append([*margins, bounds.fused_loss(LABELS)])
    torch.testing.assert_close(*results, atol=0.3, rtol=0.1)
    sum(part.sum() for part in results[1]).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_dropout_is_bounded_with_the_mask_of_the_clean_pass(zoo, pictures):
    engine = make_engine(zoo("functional").train(), SHAPE, training=True, engine="native")
    bounds = engine.propagate(pictures, Threat(eps=0))
    for method in CASCADE[:-1]:
        expected = bounds.logits.gather(1, LABELS[:, None]) - bounds.logits
        torch.testing.assert_close(bounds.margins(LABELS, method=method), expected, atol=1e-5, rtol=0)


@needs_lirpa
def test_auto_trains_with_lirpa_and_certifies_natively_where_it_can(zoo, capsys):
    smooth = nn.Sequential(nn.Flatten(), nn.Linear(128, 5), nn.Tanh(), nn.Linear(5, 4))
    assert make_engine(zoo("plain"), SHAPE, training=True).name == "auto_lirpa"
    assert make_engine(zoo("geometry"), SHAPE, training=True).name == "native"
    assert make_engine(zoo("plain"), SHAPE).name == "native"
    assert make_engine(smooth, SHAPE).name == "auto_lirpa"
    assert capsys.readouterr() == ("", "")


@needs_lirpa
@pytest.mark.parametrize("threat", [Threat(eps=0.03), Threat(norm="l2", eps=0.3)], ids=repr)
@pytest.mark.parametrize("activation", [nn.Tanh, nn.Sigmoid, nn.LeakyReLU])
def test_lirpa_bounds_hold_on_other_activations(zoo, pictures, least_margins, activation, threat):
    network = zoo("batch_norm")
    network[3] = activation()
    engine, reached = make_engine(network, SHAPE), least_margins(network, pictures, LABELS, threat)
    with torch.no_grad():
        for method in CASCADE[:-1]:
            assert (engine.margin_bounds(pictures, LABELS, threat, method=method) <= reached + 1e-5).all(), method


@needs_lirpa
@pytest.mark.parametrize("pooling", [nn.AvgPool2d(3, 2, 1), nn.AvgPool2d((2, 3))], ids=repr)
def test_engines_agree_on_overlapping_and_uneven_pooling(pictures, pooling):
    body = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(), pooling, nn.Flatten())
    network = nn.Sequential(body, nn.Linear(body(pictures).shape[1], 4)).eval()
    engines = (make_engine(network, SHAPE, engine=name) for name in ("native", "auto_lirpa"))
    with torch.no_grad():
        margins = [engine.margin_bounds(pictures, LABELS, Threat(eps=0.05), method="crown") for engine in engines]
    torch.testing.assert_close(*margins, atol=1e-5, rtol=0)


def broken_compiler(graph, inputs):
    raise RuntimeError("no C++ compiler")


@pytest.mark.parametrize("backend", ["aot_eager", broken_compiler])
def test_compiling_changes_no_gradient_and_may_fail(pictures, monkeypatch, caplog, backend):
    monkeypatch.setattr(fusion, "FEWEST_VALUES", 1)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    network, seen = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(108, 4)), []
    for compile in (False, True):
        engine = make_engine(network, SHAPE, engine="auto" if compile else "native", training=True, compile=compile)
        margins = engine.propagate(pictures, Threat(eps=0.05)).margins(LABELS, method="crown_ibp")
        seen.append([margins, *torch.autograd.grad(margins.sum(), list(network.parameters()))])
    torch.testing.assert_close(*seen)
    assert engine.name == "native" and caplog.text.count("bounds.compile is ignored") == (backend is broken_compiler)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("threat", [Threat(eps=0.02), Threat(norm="l2", eps=0.2)], ids=repr)
def test_crown_ibp_has_its_true_gradient_through_max_pooling(pictures, engine, threat, request):
    """The bound jumps where a neuron changes its lines, so only a tiny step in float64 gives the slope."""
    request.addfinalizer(partial(torch.set_default_dtype, torch.float32))
    torch.set_default_dtype(torch.float64)  # auto_LiRPA's max pooling goes by it
    layers = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 3, 3), nn.ReLU(), nn.MaxPool2d(2)]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 4))
    bounder, weights = make_engine(network, SHAPE, engine=engine, training=True), list(network.parameters())
    start = nn.utils.parameters_to_vector(weights).detach()
    direction = torch.randn_like(start)

    def loss(step):
        nn.utils.vector_to_parameters(start + step * direction, weights)
        bounds = bounder.propagate(pictures.double(), threat)
        return bounds.fused_loss(LABELS).sum() - bounds.margins(LABELS, method="crown_ibp").sum()

    slope = torch.cat([part.flatten() for part in torch.autograd.grad(loss(0), weights)]) @ direction
    assert slope.item() == pytest.approx((loss(1e-8) - loss(-1e-8)).item() / 2e-8, rel=1e-4)
