import os
import subprocess
import sys

import pytest
import torch
from scipy import stats

from robustlit.seeding import Draws, derive_seed

CPU = torch.device("cpu")


def draws(*indices, seed=0):
    return Draws.of(torch.tensor(indices, dtype=torch.long), seed, "test", device=CPU)


def test_seeds_tell_parts_apart_and_fit_63_bits():
    seeds = [derive_seed(*parts) for parts in [(), (0,), ("0",), (1, 23), (12, 3), (23, 1), ("a", "b"), ("ab",), (-1,)]]
    assert len(set(seeds)) == len(seeds)
    assert all(0 <= seed < 2**63 for seed in seeds)


def test_seeds_are_the_same_in_another_process():
    program = "from robustlit.seeding import derive_seed; print(derive_seed(3, 'fog'))"
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "7"})
    assert int(printed) == derive_seed(3, "fog")


@pytest.mark.parametrize("kind", ["normal", "uniform"])
@pytest.mark.parametrize("shape", [(), (3,), (5, 7)])
def test_a_stream_follows_its_index_and_not_its_row(kind, shape):
    together = getattr(draws(4, 9, 2), kind)(*shape)
    assert together.shape == (3, *shape)
    assert torch.equal(getattr(draws(2, 4), kind)(*shape), together[[2, 0]])
    assert not torch.equal(getattr(draws(4, 9, 2, seed=1), kind)(*shape), together)


@pytest.mark.parametrize("rows", [torch.tensor([0, 2]), torch.tensor([True, False, True])])
def test_selected_streams_go_on_from_where_they_are(rows):
    some, every = draws(4, 9, 2), draws(4, 9, 2)
    first, _ = some.normal(20), every.normal(20)
    second = some[rows].normal(20)
    assert torch.equal(second, every.normal(20)[rows])
    assert not torch.equal(second, first[rows])


def test_neighbouring_indices_give_independent_numbers_of_the_right_law():
    normal = draws(*range(2000)).normal(16)
    assert stats.kstest(normal[:, 0], "norm").pvalue > 0.001
    assert stats.kstest(draws(*range(2000)).uniform(), "uniform").pvalue > 0.001
    assert abs((normal[1:] * normal[:-1]).mean()) < 0.025


def test_the_global_generator_is_left_alone():
    state = torch.get_rng_state()
    draws(1, 2).normal(3)
    assert torch.equal(torch.get_rng_state(), state)
