"""Each loss against a closed form, brute force, or a case in which it must equal another."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, kl_div

from robustlit.certify.selection import make_engine
from robustlit.data.datamodule import FilledBatch
from robustlit.modules.certified import initialise_for_ibp
from robustlit.modules.ibp import balance_penalty, tightness_penalty
from robustlit.threat import Threat

BALL = Threat(eps=0.1, clip=False)
HALFWAY = {"warmup": 0, "ramp": 1}


def linear(classes=4):
    return nn.Sequential(nn.Flatten(), nn.Linear(16, classes))


def worst_margins(network, images, labels, eps):
    """Exact for a linear model."""
    logits, weight = network(images), network[1].weight
    return logits.gather(1, labels[:, None]) - logits - eps * (weight[labels, None] - weight).abs().sum(dim=-1)


def watched(network):
    seen = []
    network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    return seen


@pytest.mark.parametrize("name", ["crown_ibp", "ibp", "dual"])
def test_bound_losses_are_exact_on_a_linear_model(toy, name):
    network, (images, labels) = linear(), toy.tensors(8)
    loss = toy.module(name, network, threat=BALL, eps_factor=1.5).loss(images, labels)
    torch.testing.assert_close(loss, cross_entropy(-worst_margins(network, images, labels, 0.15), labels))


@pytest.mark.parametrize("name", ["adversarial", "mtl_ibp", "sabr"])
def test_attack_losses_reach_the_worst_case_of_a_linear_model_with_two_classes(toy, name):
    network, (images, labels) = linear(2), toy.tensors(8)
    loss = toy.module(name, network, threat=BALL, steps=4).loss(images, labels % 2)
    torch.testing.assert_close(loss, cross_entropy(-worst_margins(network, images, labels % 2, 0.1), labels % 2))


def test_decoys_add_a_hinge_on_the_proof_of_their_own_prediction_once_the_radius_is_full(toy):
    network, (images, labels) = linear(), toy.tensors(8)
    options = {"threat": BALL.at(0.01), "kappa_end": 0.3, "warmup": 0, "ramp": 0.5}
    hinge = {"decoys": [{"name": "VerticalFlip", "p": 1}], "share": 0.75, "weight": 2, "margin": 0.01}
    plain, module = (
        toy.module("crown_ibp", network, **options),
        toy.module("crown_ibp_decoys", network, **options, **hinge),
    )
    decoys = images[:6].flip(2)
    answers = network(decoys).argmax(dim=1)
    margins = worst_margins(network, decoys, answers, 0.01)
    least = margins[torch.arange(4) != answers[:, None]].view(6, 3).amin(dim=1)
    penalty = 2 * (least + 0.01).relu().mean()
    assert penalty > 0
    torch.testing.assert_close(module.loss(images, labels), plain.loss(images, labels) + penalty)
    plain.done = module.done = 0.4
    assert module.loss(images, labels) == plain.loss(images, labels)


def test_hybrids_lie_below_ibp_and_meet_it_at_their_ends(toy):
    batch = toy.tensors(8)
    ibp = toy.module("ibp").loss(*batch)
    torch.testing.assert_close(toy.module("mtl_ibp", alpha=1).loss(*batch), ibp)
    torch.testing.assert_close(toy.module("sabr", subselection=1).loss(*batch), ibp)
    assert toy.module("mtl_ibp").loss(*batch) < ibp and toy.module("sabr").loss(*batch) < ibp


def test_crown_ibp_mixes_its_three_terms_in_step_with_the_radius(toy):
    module, (images, labels) = toy.module("crown_ibp", kappa_start=1, kappa_end=0.5, **HALFWAY), toy.tensors(8)
    module.done = 0.5
    share = 5 / 13  # the line from (1/4, 1/13) to (1, 1)
    engine = make_engine(module.network, (1, 4, 4), engine="native", training=True)
    loose, tight = (
        engine.margin_bounds(images, labels, toy.threat.at(0.1 * share), method=m) for m in ("ibp", "crown_ibp")
    )
    robust = cross_entropy(-(share * loose + (1 - share) * tight), labels)
    expected = (1 - share / 2) * cross_entropy(module(images), labels) + share / 2 * robust
    torch.testing.assert_close(module.loss(images, labels), expected)


@pytest.mark.parametrize(("classes", "fused"), [(20, False), (21, True)])
def test_loss_fusion_starts_above_twenty_classes_and_still_bounds_the_loss(toy, classes, fused):
    network, batch = linear(classes), toy.tensors(8)
    losses = {
        choice: toy.module("crown_ibp", network, threat=BALL, beta_end=1, loss_fusion=choice).loss(*batch)
        for choice in (None, False, True)
    }
    assert losses[None] == losses[fused] != losses[not fused]
    attacked = toy.module("adversarial", network, threat=BALL).loss(*batch)
    assert attacked < losses[True] < losses[False]


def test_ibp_initialisation_keeps_intervals_from_growing():
    network = nn.Sequential(nn.Conv2d(8, 64, 3), nn.Linear(400, 300), nn.Linear(300, 10))
    last = network[2].weight.clone()
    initialise_for_ibp(network, torch.Generator().manual_seed(0))
    for layer in network[:2]:  # a gain of 2, which the ReLU halves
        assert layer.weight.abs().flatten(1).sum(dim=1).mean().item() == pytest.approx(2, rel=0.03)
    assert torch.equal(network[2].weight, last)


def test_shis_regularisers_on_a_worked_example():
    def interval(centres, radius):
        return torch.tensor(centres) - radius, torch.tensor(centres) + radius

    first, even, skewed = interval([0.5], 0.1), interval([1.0, -1.0], 0.2), interval([4.0, 4.0, -1.0, 0.0], 0.8)
    assert tightness_penalty(first, [even, skewed], 0.5).item() == pytest.approx((0 + 0.75) / 2)
    assert balance_penalty([even, interval([1.0, 2.0], 0.1)], 0.5).item() == pytest.approx(0)
    # Sizes 8 against 1; spreads 10.125 against 7.5625, which is within the tolerance.
    assert balance_penalty([skewed], 0.5).item() == pytest.approx(0.75)


def test_noise_is_fresh_unclipped_and_in_pixel_units(toy):
    module = toy.module("gaussian_noise", sigma=0.5)
    seen, (images, labels) = watched(module.network), toy.tensors(400)
    module.loss(images, labels), module.loss(images, labels)
    assert (seen[0] - images).std().item() == pytest.approx(0.5, rel=0.03)
    assert seen[0].min() < 0 and not torch.equal(*seen)


def test_consistency_is_the_published_formula(toy):
    module = toy.module("consistency", sigma=1, draws=3, weight=7, entropy=0.3)
    seen, (images, labels) = watched(module.network), toy.tensors(8)
    loss = module.loss(images, labels)
    copies = module(seen[0]).chunk(3)
    mean = sum(logits.softmax(1) for logits in copies) / 3
    each = [cross_entropy(z, labels) + 7 * kl_div(z.log_softmax(1), mean, reduction="batchmean") for z in copies]
    torch.testing.assert_close(loss, sum(each) / 3 + 0.3 * torch.special.entr(mean).sum(1).mean())


def test_smoothadv_trains_on_the_worst_case_under_the_noise_that_it_attacked(toy):
    network, (images, labels) = linear(2), toy.tensors(8)
    module, labels = toy.module("smoothadv", network, threat=BALL, sigma=0.3, steps=4), labels % 2
    torch.manual_seed(1)
    noisy = (images + 0.3 * torch.randn(2, *images.shape)).flatten(0, 1)
    torch.manual_seed(1)
    expected = cross_entropy(-worst_margins(network, noisy, labels.repeat(2), 0.1), labels.repeat(2))
    torch.testing.assert_close(module.loss(images, labels), expected)


def tilted_loss(logits, labels):
    """Classes 2 and 3 are targets, with a weight of 5 and a margin of 0.5."""
    each = cross_entropy(logits - torch.tensor([0, 0, 0.5, 0.5]), labels, reduction="none")
    return (each * torch.tensor([1, 1, 5, 5])[labels]).mean()


def test_group_certified_bounds_only_the_threatened_pairs(toy):
    network, (images, labels) = linear(), toy.tensors(6)
    worst = worst_margins(network, images, labels, 0.1)
    rows = [(0, [2, 3]), (1, [3]), (4, [2, 3]), (5, [3])]
    penalty = sum((-worst[row, targets] - 0.5).exp().sum().log1p() for row, targets in rows) / 4
    module = toy.module("group_certified", network, threat=BALL, weight=2, target_weight=5, target_margin=0.5)
    loss = module.batch_loss(FilledBatch(images[:4], labels[:4], images[4:], labels[4:]))
    torch.testing.assert_close(loss, tilted_loss(network(images[:4]), labels[:4]) + 2 * penalty)
    torch.testing.assert_close(module.loss(images[2:4], labels[2:4]), tilted_loss(network(images[2:4]), labels[2:4]))


def test_group_adversarial_penalises_the_chance_of_a_target_and_nudges_the_rest(toy):
    options = {"weight": 2, "target_weight": 5, "target_margin": 0.5, "nudge": 0.3}
    module, (images, labels) = toy.module("group_adversarial", linear(), **options), toy.tensors(6)
    seen = watched(module.network)
    loss = module.batch_loss(FilledBatch(images[:4], labels[:4], images[4:], labels[4:]))
    (nudged, attacked), sources = seen[-1].split(4), [0, 1, 4, 5]
    assert (nudged - images[:4]).abs().max().item() == pytest.approx(0.03, abs=1e-6)
    assert (attacked - images[sources]).abs().max().item() == pytest.approx(0.1, abs=1e-6)

    def harmless(points):
        chances = (module(points) - torch.tensor([0, 0, 0.5, 0.5])).softmax(dim=1)
        return (chances * ~toy.game.pairs[labels[sources]]).sum(dim=1)

    assert (harmless(attacked) < harmless(images[sources])).all()
    torch.testing.assert_close(loss, tilted_loss(module(nudged), labels[:4]) - 2 * harmless(attacked).log().mean())


def test_the_papers_defence_adds_mdtrain_of_attacked_sources_and_keeps_the_filling_out_of_the_clean_loss(toy):
    paper = {"penalty": "mdtrain", "nudge": 0, "target_weight": 1, "target_margin": 0}
    module, (images, labels) = toy.module("group_adversarial", linear(), weight=2, **paper), toy.tensors(8)
    seen = watched(module.network)
    loss = module.batch_loss(FilledBatch(images[:4], labels[:4], images[4:6], labels[4:6]))
    attacked, sources = seen[-1][4:], [0, 1, 4, 5]
    assert toy.threat.contains(attacked, around=images[sources]).all()
    penalties = [
        sum((z[t] - z[~targets].max()).relu() for t in targets.nonzero()[:, 0])
        for z, targets in zip(module(attacked), toy.game.pairs[labels[sources]], strict=True)
    ]
    assert sum(penalties) > 0
    torch.testing.assert_close(loss, cross_entropy(module(images[:4]), labels[:4]) + 2 * sum(penalties) / 4)
    assert math.isfinite(module.loss(images[2:4], labels[2:4]).item())  # no source image
