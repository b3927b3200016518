import pytest
import torch

from robustlit.attacks import Victim, attack, predict
from robustlit.errors import RobustlitError
from robustlit.settings.attack import AttackSettings
from robustlit.threat import Threat

THREAT = Threat(eps=0.05)
NOT_DETERMINISTIC = "adaptive_avg_pool2d_backward_cuda does not have a deterministic implementation, but you set ..."


def with_backward(check):
    """The identity, whose backward pass calls ``check``."""

    def layer(values):
        if values.requires_grad:
            values.register_hook(lambda gradient: check())
        return values

    return layer


def fail(error):
    raise error


def run(problem, network, *custom, suite="pgd"):
    settings = AttackSettings(suite=suite, queries=0)
    return attack(Victim(network), problem.batch, problem.wins, THREAT, settings, seed=0, custom=custom)


@pytest.mark.parametrize("error", [RuntimeError("CUDA error"), RuntimeError(NOT_DETERMINISTIC), KeyError("oops")])
def test_a_failed_backward_pass_stops_the_attack_and_nothing_else(linear, behind, error):
    problem = linear()
    network = behind(problem.network, after=with_backward(lambda: fail(error)))
    with pytest.raises(RobustlitError, match=f"gradient: {type(error).__name__}"):
        run(problem, network)
    assert torch.equal(predict(Victim(network), problem.batch, seed=0), problem.batch.labels)


def test_a_full_memory_reaches_the_caller(linear, behind):
    problem = linear()
    with pytest.raises(torch.OutOfMemoryError):
        run(problem, behind(problem.network, after=with_backward(lambda: fail(torch.OutOfMemoryError()))))


@pytest.mark.parametrize("suite", ["pgd", "none"])
def test_a_ban_on_nondeterministic_kernels_does_not_weaken_the_attack(linear, worst_margin, behind, suite):
    def pooling():
        if torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(NOT_DETERMINISTIC)

    def sign_step(network, images, labels, wins, threat):
        torch.nn.functional.cross_entropy(network(images.requires_grad_()), labels).backward()
        return threat.project(images + threat.eps * images.grad.sign(), around=images)

    problem = linear(2)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.warns(UserWarning, match="from run to run"):
            won = run(problem, behind(problem.network, after=with_backward(pooling)), sign_step, suite=suite).won
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(won, worst_margin(problem, THREAT) < 0)


def test_an_operator_without_a_derivative_counts_as_no_gradient(linear, behind):
    problem = linear()
    with pytest.warns(UserWarning, match="no gradients.*not implemented"):
        run(problem, behind(problem.network, after=lambda logits: logits.nextafter(logits).igamma(logits.abs())))


def test_a_nan_in_one_unit_does_not_hide_the_gradient_of_the_others(linear, worst_margin, behind):
    problem = linear()
    network = behind(problem.network, after=lambda logits: logits + (0 * logits[:, :1]).sqrt())
    assert torch.equal(run(problem, network).won, worst_margin(problem, THREAT) < 0)
