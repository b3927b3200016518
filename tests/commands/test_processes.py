"""The commands as real processes: killed, interrupted, side by side, and under SLURM."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from robustlit.reporting import read_report

ROOT = Path(__file__).parents[2]
SBATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
PLAIN = ("method=standard", "threat=null", "checkpoints.count=0")


def start(*arguments, threads, environment=(), **options):
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)} | dict(environment)
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, **options)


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


@pytest.mark.parametrize(("number", "devices"), [(signal.SIGINT, 1), (signal.SIGTERM, 1), (signal.SIGTERM, 2)])
def test_a_signal_ends_every_process_with_its_status_and_frees_the_folder(bars, run, number, devices):
    arguments = (bars.recipe, *PLAIN, "trainer.max_epochs=100000", f"trainer.devices={devices}", "out=run")
    options = {"stderr": subprocess.PIPE, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with start(ROOT / "train.py", *arguments, threads=1, environment=SBATCH, **options) as process:
        try:
            while process.poll() is None and not Path("run/checkpoints/last.ckpt").exists():
                time.sleep(0.005)
            assert "in use" in run("train", bars.recipe, *PLAIN, "out=run", "overwrite=true").error
            process.send_signal(number)
            said = process.communicate(timeout=30)[1].decode()  # the pipe closes only when the children have ended
        finally:
            process.kill()
    assert (process.returncode, said.count("same command"), "Traceback" in said) == (128 + number, 1, False)
    last = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    assert last["global_step"] == (last["epoch"] + 1) * {1: 11, 2: 5}[devices]  # sbatch alone starts no second process
    assert run("train", bars.recipe, *PLAIN, "out=run", "overwrite=true").status == 0


@pytest.mark.parametrize("out", ["run", "."])
def test_under_slurm_a_new_run_takes_no_other_runs_checkpoint(bars, trained, run, monkeypatch, out):
    assert run("train", bars.recipe, *PLAIN, "out=alone").status == 0
    shutil.copy(trained / "checkpoints/last.ckpt", "hpc_ckpt_1.ckpt")
    for name, value in (SBATCH | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NUM_NODES": "1"}).items():
        monkeypatch.setenv(name, value)
    assert run("train", bars.recipe, *PLAIN, f"out={out}").status == 0
    ours, alone = (torch.load(f"{folder}/checkpoints/last.ckpt", weights_only=True) for folder in (out, "alone"))
    torch.testing.assert_close(ours["state_dict"], alone["state_dict"], rtol=0, atol=0)


def test_several_nodes_need_srun(bars, run, monkeypatch):
    for name, value in SBATCH.items():
        monkeypatch.setenv(name, value)
    done = run("train", bars.recipe, "trainer.num_nodes=2")
    assert (done.status, "srun" in done.error) == (2, True)
