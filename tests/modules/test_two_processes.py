"""Real DDP on two CPU processes. One pair of processes runs every check, since starting them is most of the cost."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from robustlit.errors import RobustlitError
from robustlit.modules import StandardModule

ENGINES = ["native", *(["auto_lirpa"] if find_spec("auto_LiRPA") else [])]
RUNS = [("gaussian_noise", "native"), ("group_adversarial", "native"), *(("crown_ibp", engine) for engine in ENGINES)]


def fit(toy, name, engine, *, norm, batch_size, **trainer):
    module = toy.module(name, toy.network(norm=norm), engine=engine)
    toy.trainer(max_epochs=2, **trainer).fit(module, toy.data(batch_size=batch_size))
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach()


def validate(toy, **trainer):
    module, plain = toy.module("gaussian_noise"), DataLoader(TensorDataset(*toy.tensors(13)), batch_size=3)
    sources = plain, toy.data(validation=13, batch_size=3), toy.data(validation=1)
    return [toy.trainer(**trainer).validate(module, source, verbose=False) for source in sources]


def on_each_rank(toy, folder):
    class NanOnOneRank(StandardModule):
        def loss(self, images, labels):
            results["draw"] = torch.rand(1)
            return super().loss(images, labels) * (torch.nan if self.global_rank else 1)

    ddp = {"devices": 2, "strategy": "ddp"}
    results = {" ".join(run): fit(toy, *run, norm=True, batch_size=4, **ddp) for run in RUNS}
    results |= {engine: fit(toy, "crown_ibp", engine, norm=False, batch_size=4, **ddp) for engine in ENGINES}
    results["validation"] = validate(toy, **ddp)
    module = NanOnOneRank(toy.network())
    try:
        toy.trainer(max_epochs=1, **ddp).fit(module, toy.data())
    except RobustlitError as error:
        results["error"] = str(error)
    torch.save(results, folder / f"{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    subprocess.run([sys.executable, __file__, folder], env=environment, check=True, timeout=300)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("run", RUNS, ids=" ".join)
def test_ranks_end_with_the_same_weights(ranks, run):
    assert torch.equal(*(results[" ".join(run)] for results in ranks))


@pytest.mark.parametrize("engine", ENGINES)
def test_two_half_batches_train_as_one_whole_batch(ranks, toy, engine):
    alone = fit(toy, "crown_ibp", engine, norm=False, batch_size=8)
    torch.testing.assert_close(ranks[0][engine], alone, atol=1e-4, rtol=0)


def test_validation_counts_each_image_of_an_odd_set_once(ranks, toy):
    assert ranks[0]["validation"] == ranks[1]["validation"] == validate(toy)


def test_ranks_draw_different_noise(ranks):
    assert ranks[0]["draw"] != ranks[1]["draw"]


def test_a_nan_on_one_rank_stops_both(ranks):
    assert all("loss is NaN" in results["error"] for results in ranks)


if __name__ == "__main__":
    from conftest import Toy

    on_each_rank(Toy(), Path(sys.argv[1]))
