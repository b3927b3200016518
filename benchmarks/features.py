"""Every feature through the command line and through Python, on a small input and on one ten times larger.

Each is run once, in a process of its own. The command's time includes starting Python and writing the report.
"""

import json
import multiprocessing
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, get_args

from benchmarks.harness import argument_parser, command, print_table, timed
from robustlit.scenario import builtin_scenarios
from robustlit.schema import tag_of
from robustlit.settings.certify import BoundMethod
from robustlit.settings.methods import METHODS, NoiseMethod, RampedMethod

# This process never imports torch, as its memory would count towards that of the processes that it starts.
WORK = "benchmarks.workloads"
UNPROVED, UNATTACKED = {"certify": {"method": "none"}}, {"attack": {"suite": "none"}}


class Feature(NamedTuple):
    name: str
    images: int
    """In the small input."""
    config: dict[str, Any]
    model: str | None = None
    """The checkpoint to evaluate; without one, the config is trained for an epoch."""
    data: str = "digits{}.npz"


def features() -> Iterator[Feature]:
    for method in METHODS.values():
        config = {
            "method": {"name": tag_of(method)} | ({"warmup": 0} if issubclass(method, RampedMethod) else {}),
            "threat": {"norm": "l2", "eps": 0.25} if issubclass(method, NoiseMethod) else {"eps": 0.02},
            "scenario": "digits" if method.needs_scenario else "none",
            "data": {"batch_size": 50, "validation": 0, "limit": 100},
            "trainer": {"max_epochs": 1},
            "checkpoints": {"count": 0},
        }
        yield Feature(f"train {tag_of(method)}", 200, config | UNPROVED | UNATTACKED)
    for method in ("auto", *get_args(BoundMethod)):
        images = 10 if method == "alpha_crown" else 100
        yield Feature(f"certify {method}", images, {"certify": {"method": method}} | UNATTACKED, "digits")
    yield Feature("certify smoothing", 10, UNATTACKED, "noisy")
    for suite, images in {"fgsm": 100, "pgd": 100, "strong": 10}.items():
        yield Feature(f"attack {suite}", images, {"attack": {"suite": suite}} | UNPROVED, "digits")
    for scenario in builtin_scenarios():
        yield Feature(f"scenario {scenario}", 120, {"scenario": scenario}, "badges", "badges{}.npz")
    for family in ("imagenet_c", "mnist_c"):
        config = {"threat": None, "corruptions": {"source": "generated", "family": family}}
        yield Feature(f"corruptions {family}", 100, config, "digits")
    yield Feature("perturbations", 10, {"threat": None, "perturbations": {"source": "generated"}}, "digits")
    for reader, data in {
        "npz": "digits{}.npz",
        "folders": "files{}",
        "zip": "files{}.zip",
        "CSV": "files{}.csv",
    }.items():
        yield Feature(f"read {reader}", 100, {"threat": None}, "digits", data)
    yield Feature("whole evaluation", 2000, {"certify": {"method": "ibp"}, "attack": {"suite": "fgsm"}}, "digits")


def _work(function: str, *arguments: object) -> tuple[Any, float, float]:
    result, seconds = timed(lambda: getattr(import_module(WORK), function)(*arguments))
    return result, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(feature: Feature, folder: Path, call: Callable[..., tuple[Any, float, float]]) -> list[object]:
    laps = []
    for images in (feature.images, 10 * feature.images):
        data = {**feature.config.get("data", {}), "path": str(call("data", folder, feature.data, images)[0])}
        (config := folder / "config.yaml").write_text(json.dumps(feature.config | {"data": data}))
        model = [call("checkpoint", folder, feature.model)[0]] if feature.model else []
        with TemporaryDirectory() as out:
            seconds, peak = command("evaluate" if model else "train", *model, config, f"out={out}")
        laps.append((seconds, call("evaluate" if model else "train", config, *model)[1], round(peak)))
    return [feature.name, feature.images, *(cell for pair in zip(*laps, strict=True) for cell in pair)]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="the features whose names start so")
    wanted = tuple(parser.parse_args().only)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([WORK])
    with TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:

        def call(*arguments: object) -> tuple[Any, float, float]:
            return pool.submit(_work, *arguments).result()

        columns = [f"{what}, {size}" for what in ("Command, s", "Python, s", "Peak MB") for size in ("1x", "10x")]
        rows = (measure(feature, Path(scratch), call) for feature in features() if feature.name.startswith(wanted))
        print_table("Features", ["Feature", "Images, 1x", *columns], rows)
        if "parts".startswith(wanted):
            print_table("Parts", ["Part", "Python, ms, 1x", "Python, ms, 10x"], call("parts", Path(scratch))[0])
        if "overhead".startswith(wanted):
            header = ["Network", "Bare loop, ms a step", "robustlit, ms a step", "Ratio"]
            print_table("Standard training beside a bare loop", header, call("overhead")[0])
            waits = {
                "--help": min(command("--help")[0] for _ in range(3)),
                "A config error": min(command("train", "quickstart", "sead=1", status=2)[0] for _ in range(3)),
            }
            print_table("Answers", ["Command", "Seconds"], waits.items())


if __name__ == "__main__":
    main()
