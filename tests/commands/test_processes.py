"""The commands as real processes: killed, and side by side."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from robustlit.reporting import read_report

ROOT = Path(__file__).parents[2]


def start(*arguments, threads):
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, stdout=subprocess.DEVNULL)


def test_a_killed_run_resumes_to_the_same_weights_and_curves(bars, run):
    arguments = (bars.recipe, "trainer.max_epochs=12", "data.augment=[{name: HorizontalFlip}]")
    with start(ROOT / "train.py", *arguments, "out=killed", threads=torch.get_num_threads()) as process:
        while process.poll() is None and not Path("killed/history.json").exists():
            time.sleep(0.005)
        process.kill()
    assert not Path("killed/report.json").exists()
    assert run("train", *arguments, "out=killed").status == run("train", *arguments, "out=whole").status == 0
    killed, whole = (torch.load(f"{out}/checkpoints/last.ckpt", weights_only=True) for out in ("killed", "whole"))
    torch.testing.assert_close(killed["state_dict"], whole["state_dict"], rtol=0, atol=0)
    assert read_report("killed").history == read_report("whole").history


def test_two_processes_train_and_count_as_one_does(bars, run):
    measures = (
        "attack.steps=5",
        "evaluation.batch_size=8",
        "scenario=targeted",
        "shifts.flip.augment=[{name: VerticalFlip}]",
    )
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    assert start(*torchrun, ROOT / "train.py", bars.recipe, *measures, "out=two", threads=1).wait() == 0
    model = "two/checkpoints/best.ckpt"
    both = ("trainer.devices=2", "trainer.accelerator=cpu")
    assert start(ROOT / "evaluate.py", model, *measures, *both, "out=both", threads=1).wait() == 0
    assert run("evaluate", model, *measures, "out=one").status == 0
    assert read_report("two").metrics == read_report("both").metrics == read_report("one").metrics
    assert read_report("two").metrics["clean/accuracy"].n == 61
    assert read_report("two").history[-1].step == 4 * 5  # each process takes half of the images
    assert Path("both/results/clean.csv").read_text() == Path("one/results/clean.csv").read_text()
