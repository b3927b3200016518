import multiprocessing

import lightning
import pytest
import torch
from torch import distributed
from torch.utils.data import DataLoader, TensorDataset

from robustlit.metrics import Aurra, CertifiedConfusion, FlipProbability, GroupRobustness, MeanCorruptionError
from robustlit.scenario import load_scenario

BANK = load_scenario("bank").resolve([str(number) for number in range(10)])
NOISE = torch.rand(41, 10, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(41) % 5


def measure(rows):
    """Everything that the metrics say of these rows, and of those of any other process."""
    confusion, group, aurra = CertifiedConfusion(), GroupRobustness(BANK, trials=500), Aurra()
    errors, flips = MeanCorruptionError(["fog"], [1]), FlipProbability(["tilt"])
    for part in rows.split(8) if len(rows) else []:
        noise = NOISE[part]
        confusion.update(noise[:, 0] < 0.7, noise[:, 1] < 0.4)
        group.update(noise < 0.15, LABELS[part], part)
        aurra.update(noise[:, 0], noise[:, 1] < 0.5)
        errors.update("fog", 1, noise.argmax(dim=1), LABELS[part])
        flips.update("tilt", noise < 0.5)
    found = {**confusion.compute(), **errors.compute(), **flips.compute(), "aurra": aurra.compute()}
    intervals = [*group.estimate().interval, *confusion.estimates()["correct_certified"].interval]
    return [*map(float, found.values()), float(group.compute()), *intervals, errors.is_partial()]


def measure_as_rank(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    rows = torch.arange(41)
    torch.save([measure(rows[rank::2]), measure(rows[: 41 * rank])], folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:This process", "ignore:The ``compute`` method")
def test_two_processes_agree_with_one_even_if_one_has_no_images(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def work(rank):
        torch.set_num_threads(1)  # The parent's thread pool does not survive the fork.
        measure_as_rank(rank, tmp_path)

    ranks = [multiprocessing.get_context("fork").Process(target=work, args=(rank,), daemon=True) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(timeout=120)
    assert [process.exitcode for process in ranks] == [0, 0]
    expected = pytest.approx(measure(torch.arange(41)))
    assert [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)] == [[expected, expected]] * 2


def test_the_confusion_keeps_wrong_certified_answers_apart():
    correct, certified = torch.tensor([[1, 1, 1, 1, 1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 0, 0, 0, 1, 1, 0]]).bool()
    found = {cell: float(share) for cell, share in CertifiedConfusion()(correct, certified).items()}
    assert found == {
        "correct_certified": 0.4,
        "correct_uncertified": 0.3,
        "incorrect_certified": 0.2,
        "incorrect_uncertified": 0.1,
    }


@pytest.mark.filterwarnings("ignore")
def test_a_users_own_trainer_logs_and_resets_a_game():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.bank = GroupRobustness(BANK)

        def validation_step(self, batch):
            self.bank.update(*batch)
            self.log("bank", self.bank)

    module, rows = Module(), torch.arange(41)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    for rate in (0.3, 0.1):
        loader = DataLoader(TensorDataset(rate > NOISE, LABELS, rows), batch_size=4)
        expected = float(GroupRobustness(BANK)(rate > NOISE, LABELS, rows))
        assert trainer.validate(module, loader, verbose=False) == [{"bank": pytest.approx(expected)}]


def test_a_device_that_may_lack_float64_is_given_none():
    here, there = GroupRobustness(BANK), GroupRobustness(BANK).to("meta")
    for metric in (here, there):
        metric.update(NOISE < 0.15, LABELS, torch.arange(41))
    assert there.estimate() == here.estimate()
    assert (there.compute().device.type, there.compute().dtype) == ("meta", torch.float32)
