"""The inputs of the feature benchmark, and its work as a Python user would call it."""

import csv
import io
import shutil
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import torch
from lightning import Trainer
from PIL import Image
from torch import nn

import robustlit
import robustlit.commands.train
from benchmarks.harness import race, timed
from robustlit.cli import main
from robustlit.commands.devices import quieten_lightning
from robustlit.config import Request
from robustlit.corruptions import FAMILIES, corrupt
from robustlit.data import load_test_set, load_training_sets
from robustlit.data.datamodule import ImageDataModule
from robustlit.models import build_network
from robustlit.modules import StandardModule, build_module
from robustlit.reporting import compare, write_report
from robustlit.settings.data import DataSettings
from robustlit.settings.model import ModelSettings

MODELS = {
    "digits": "data=digits method=ibp threat.eps=0.05",
    "badges": "data=badges method=ibp threat.eps=0.02",
    "noisy": "data=digits method=gaussian_noise threat.norm=l2 threat.eps=0.25",
}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def checkpoint(folder: Path, name: str) -> Path:
    best = folder / name / "checkpoints" / "best.ckpt"
    if not best.exists():
        (recipe := folder / "brief.yaml").write_text("{trainer: {max_epochs: 8}, checkpoints: {count: 0}}")
        quick = "data.batch_size=64 data.limit=10 certify.method=none attack.suite=none"
        with redirect_stdout(io.StringIO()):
            main(["train", str(recipe), *MODELS[name].split(), *quick.split(), f"out={folder / name}"])
    return best


def data(folder: Path, pattern: str, count: int) -> Path:
    """``count`` test images, with every class alike, and repeated if need be. An npz has as many to train on."""
    path, source = folder / pattern.format(count), DataSettings(name="badges" if "badges" in pattern else "digits")
    if path.exists():
        return path
    arrays = {}
    for split, images in {"train": load_training_sets(source, seed=0).train, "test": load_test_set(source)}.items():
        members = [np.flatnonzero(images.labels == label) for label in range(len(images.classes))]
        rows = np.stack([np.resize(own, count // len(members)) for own in members], axis=1).flatten()
        pixels, labels, _ = images.batch(torch.from_numpy(rows))
        arrays |= {f"x_{split}": pixels[:, 0].mul(255).round().byte().numpy(), f"y_{split}": labels.numpy()}
    if path.suffix == ".npz":
        np.savez(path, **arrays)
        return path
    root, table = path.with_suffix(""), [("file", "label")]
    for number, (pixels, label) in enumerate(zip(arrays["x_test"], arrays["y_test"], strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / f"{label}/{number}.png")
        table.append((f"{root.name}/{label}/{number}.png", label))
    shutil.make_archive(str(root), "zip", root)
    with root.with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file).writerows(table)
    return path


def train(file: Path) -> None:
    quieten_lightning()
    config = Request.read(str(file)).config()
    sets = load_training_sets(config.data, seed=0)
    network = build_network(config.model, shape=sets.train.shape, classes=len(sets.train.classes))
    game = config.scenario[0].resolve(sets.train.classes) if config.scenario else None
    module = build_module(network, config.method, threat=config.threat, game=game)
    Trainer(max_epochs=1, **QUIET).fit(module, ImageDataModule(config.data, sets=sets))


def evaluate(file: Path, model: Path) -> robustlit.Report:
    options = Request.read(str(file)).tree
    return robustlit.evaluate(robustlit.load_model(model), options.pop("data")["path"], **options)


def parts(folder: Path) -> list[list[object]]:
    """Each corruption at all its severities on 100 and 1,000 digits, and the pages of one report and of ten."""
    images, _, indices = load_test_set(DataSettings(name="digits")).batch(slice(None))

    def generate(family: str, name: str, count: int) -> None:
        for severity in FAMILIES[family][name]:
            corrupt(images[:count], name, severity, indices=indices[:count], seed=0, family=family)

    rows: list[list[object]] = []
    for family, names in FAMILIES.items():
        for name in names:
            seconds = race({str(count): partial(generate, family, name, count) for count in (100, 1000)}, rounds=1)
            rows.append([f"{family} {name}", *(round(1000 * lap) for lap in seconds.values())])
    model, laps = robustlit.load_model(checkpoint(folder, "digits")), []
    corruptions = {"source": "generated", "sample": 10}
    for count in (100, 1000):
        report = robustlit.evaluate(model, "digits", limit=count, certify="ibp", attack="fgsm", corruptions=corruptions)
        laps.append(timed(partial(write_report, report, folder / "run0"))[1])
    rows.append(["report", *(round(1000 * lap) for lap in laps)])
    runs = [Path(shutil.copytree(folder / "run0", folder / f"run{number}")) for number in range(1, 21)]
    with redirect_stdout(io.StringIO()):
        laps = [timed(partial(compare, runs[:count], folder / f"compared{count}"))[1] for count in (2, 20)]
    return [*rows, ["compare (2 and 20 runs)", *(round(1000 * lap) for lap in laps)]]


def overhead() -> list[list[object]]:
    """The same network, batches, optimiser and gradient clipping, with and without Lightning and robustlit."""
    quieten_lightning()
    settings = DataSettings(name="digits", validation=0)
    sets = load_training_sets(settings, seed=0)
    images, labels, _ = sets.train.batch(slice(None))

    def bare(network: nn.Module, steps: int) -> None:
        optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
        orders = (torch.randperm(len(images)).split(settings.batch_size) for _ in range(steps))
        for rows in [rows for order in orders for rows in order][:steps]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[rows]), labels[rows]).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 10)
            optimizer.step()

    def ours(network: nn.Module, steps: int) -> None:
        Trainer(max_steps=steps, accelerator="cpu", **QUIET).fit(
            StandardModule(network), ImageDataModule(settings, sets=sets)
        )

    rows = []
    for name, steps in {"small_cnn": 320, "large_cnn": 64, "resnet20": 12}.items():
        network = build_network(ModelSettings(name=name), shape=sets.train.shape, classes=10)
        laps = race({loop.__name__: partial(loop, network, steps) for loop in (bare, ours)})
        rows.append([name, *(1000 * lap / steps for lap in laps.values()), laps["ours"] / laps["bare"]])
    return rows
