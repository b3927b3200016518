import math

import pytest
import torch

from robustlit.attacks import losses


def by_formula(name, z, targets):
    inside, outside = z[targets], z[~targets]
    if name == "mdmax":
        return (outside - inside.max()).relu().sum()
    if name == "mdtrain":
        return (inside - outside.max()).relu().sum()
    return sum((outside - target).relu().sum().log() for target in inside)


@pytest.mark.parametrize("name", ["mdmax", "mdmul", "mdtrain"])
def test_values_and_gradients_follow_the_papers_formula(name):
    logits = torch.randn(60, 9).requires_grad_()
    targets = torch.rand(60, 9) < 0.3
    targets[:, 0], targets[:, 1] = True, False
    expected = torch.stack([by_formula(name, *row) for row in zip(logits, targets, strict=True)])
    actual, finite = getattr(losses, name)(logits, targets), expected.isfinite()
    assert finite.sum() > 20
    torch.testing.assert_close(actual[finite], expected[finite])
    ours, theirs = (torch.autograd.grad(values[finite].sum(), logits)[0][finite] for values in (actual, expected))
    torch.testing.assert_close(ours, theirs)


def test_md_by_hand():
    assert losses.md(torch.tensor([[4.0, 1, 2, 0]]), torch.tensor([[False, True, False, False]])) == 3 + 1


def test_mdmul_is_finite_flat_and_lowest_where_it_has_won():
    logits = torch.tensor([[0.0, 1e-3, -50], [1e-6, 0, 0]], requires_grad=True)
    values = losses.mdmul(logits, torch.tensor([[False, True, True]] * 2))
    assert -math.inf < values[0] < values[1]
    assert not torch.autograd.grad(values[0], logits)[0].any()


@pytest.mark.parametrize("name", ["md", "mdmax", "mdmul", "mdtrain", "margin", "cross_entropy", "dlr"])
def test_rows_without_a_contest_have_no_loss_and_no_gradient(name):
    logits = torch.randn(2, 5, requires_grad=True)
    values = getattr(losses, name)(logits, torch.tensor([[False] * 5, [True] * 5]))
    assert not values.any()
    assert not torch.autograd.grad(values.sum(), logits)[0].any()


def test_cross_entropy_points_where_torchs_does_and_survives_saturation():
    logits, labels = torch.randn(8, 5, requires_grad=True), torch.randint(5, (8,))
    wins = labels[:, None] != torch.arange(5)
    (ours,) = torch.autograd.grad(losses.cross_entropy(logits, wins).sum(), logits)
    (theirs,) = torch.autograd.grad(-torch.nn.functional.cross_entropy(logits, labels), logits)
    assert torch.cosine_similarity(ours, theirs).min() > 0.9999
    (saturated,) = torch.autograd.grad(losses.cross_entropy(1e4 * logits, wins).sum(), logits)
    assert saturated.abs().amax(dim=1).min() > 1


def test_dlr_by_hand_and_whatever_the_scale():
    logits, target = torch.tensor([[5.0, 4, 2, 0, -1]]), torch.tensor([[False, False, True, False, False]])
    assert losses.dlr(logits, target) == pytest.approx(3 / 4)
    assert losses.dlr(1000 * logits + 7, target) == pytest.approx(3 / 4)
