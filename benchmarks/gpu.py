"""Train by every method on a GPU, then evaluate on the GPU and on the CPU, and compare image by image."""

import csv
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import argument_parser, command, print_table

BRIEF = "data.limit=50 checkpoints.count=1 trainer.max_epochs=2"
TRAININGS = {
    "ibp": "digits_ibp trainer.max_epochs=8",
    "standard": "digits_standard",
    "smoothadv": "digits_smoothadv",
    "exam_certified": "exam_certified trainer.max_epochs=4",
    "crown_ibp": "quickstart corruptions.source=none corruptions.baseline=none",
    "crown_ibp, bfloat16": "digits_ibp method=crown_ibp bounds.engine=native trainer.precision=bf16-mixed",
    "crown_ibp, compiled": "digits_ibp method=crown_ibp bounds.compile=true",
    "crown_ibp_decoys": "digits_ibp method=crown_ibp_decoys",
    "dual": "digits_ibp method=dual",
    "mtl_ibp": "digits_mtl_ibp",
    "sabr, deterministic": "digits_sabr trainer.deterministic=true",
    "adversarial, float16": "digits_adversarial trainer.precision=16-mixed",
    "group_adversarial": "exam",
    "consistency": "digits_consistency",
}
EVALUATIONS = {
    "default": "ibp data.limit=300 threat.eps=0.12",
    "crown, a curve": "ibp data.limit=200 certify.method=crown certify.radii=[0.05,0.15] attack.suite=fgsm",
    "alpha_crown": "standard data.limit=10 threat.eps=0.02 certify.method=alpha_crown",
    "auto_LiRPA": "ibp data.limit=100 bounds.engine=auto_lirpa",
    "L2": "standard data.limit=100 threat.norm=l2 threat.eps=1",
    "strong": "standard data.limit=20 threat.eps=0.08 attack.suite=strong",
    "scenarios": "exam_certified data.limit=200 threat.eps=0.15",
    "stages, a team": "exam_certified data.limit=200 scenario=bank evaluation.stages=[ibp,rivals,mdmul,every_target] "
    "attack.steps=10 attack.teams=[md_after] evaluation.trials=100",
    "smoothing": "smoothadv data.limit=20 certify.n=2000",
    "smoothing, half": "smoothadv data.limit=20 certify.n=2000 certify.precision=half",
    "corruptions": "ibp data.limit=100 corruptions.source=generated corruptions.sample=10 attack.suite=fgsm",
    "MNIST-C": "standard data.limit=100 threat=null corruptions.source=generated corruptions.family=mnist_c",
    "perturbations": "standard data.limit=20 threat=null perturbations.source=generated",
}
OUTCOMES = ("correct", "certified", "survived")


def attempt(*arguments: object) -> float | None:
    """The seconds of a command; a failure is shown, and lets the others go on."""
    try:
        return command(*arguments)[0]
    except RuntimeError as error:
        print(f"FAILED robustlit {' '.join(map(str, arguments))}\n{error}", file=sys.stderr, flush=True)
        return None


def outcomes(run: Path) -> dict[tuple[str, str, str], bool]:
    """By set, image and outcome, where that was measured."""
    found = {}
    for file in (run / "results").rglob("*.csv"):
        with file.open(newline="") as text:
            for row in csv.DictReader(text):
                columns = {"prediction": row["label"], "certified": "True", "attacked_prediction": row["label"]}
                for outcome, (column, wanted) in zip(OUTCOMES, columns.items(), strict=True):
                    if row.get(column):
                        found[str(file.relative_to(run)), row["index"], outcome] = row[column] == wanted
    return found


def comparison(cpu: Path, gpu: Path) -> list[str]:
    ours, theirs = outcomes(cpu), outcomes(gpu)
    cells = []
    for outcome in OUTCOMES:
        pairs = [(ours[key], theirs[key]) for key in ours.keys() & theirs.keys() if key[2] == outcome]
        counts = [sum(side) for side in zip(*pairs, strict=True)]
        cells.append(f"{counts[0]} / {counts[1]} of {len(pairs)}; {sum(a != b for a, b in pairs)}" if pairs else "")
    return cells


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--accelerator", default="cuda")
    parser.add_argument("--jobs", type=int, default=max((os.cpu_count() or 2) // 2, 1), help="commands at once")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    sides = {"cpu": "cpu", "gpu": arguments.accelerator}
    with TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as pool:
        folder = Path(scratch)

        def train(name: str) -> float | None:
            recipe, *keys = TRAININGS[name].split()
            keys = [*BRIEF.split(), *keys, f"trainer.accelerator={sides['gpu']}", f"out={folder / name}"]
            return attempt("train", recipe, *keys)

        def evaluate(name: str, side: str) -> float | None:
            model, *keys = EVALUATIONS[name].split()
            trainings[model].result()
            keys += [f"trainer.accelerator={sides[side]}", f"out={folder / side / name}"]
            return attempt("evaluate", folder / model / "checkpoints" / "best.ckpt", *keys)

        trainings = {name: pool.submit(train, name) for name in TRAININGS}
        evaluations = {job: pool.submit(evaluate, *job) for job in product(EVALUATIONS, sides)}
        print_table("Brief trainings", ["Method", "Seconds"], ((name, job.result()) for name, job in trainings.items()))
        rows = (
            [
                name,
                *(evaluations[name, side].result() for side in sides),
                *comparison(*(folder / side / name for side in sides)),
            ]
            for name in EVALUATIONS
        )
        header = ["Evaluation", "CPU, s", "GPU, s", *map(str.capitalize, OUTCOMES)]
        print_table("Images on the CPU / on the GPU, and how many differ", header, rows)
    sys.exit(any(job.result() is None for job in (*trainings.values(), *evaluations.values())))


if __name__ == "__main__":
    main()
