"""The command line. Torch is imported only once the config has passed its checks."""

import argparse
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from robustlit.errors import InputError, RobustlitError, SoundnessError

if TYPE_CHECKING:
    from robustlit.evaluation.report import Report

FAILED, BAD_INPUT, CLAIM_FAILED, UNSOUND, INTERRUPTED = 1, 2, 3, 4, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = _parser()
    options, dashed = parser.parse_known_args(arguments)
    if dashed and "settings" not in options:
        parser.error(f"unrecognized arguments: {' '.join(dashed)}")
    # W&B sweeps write overrides as --key=value.
    options.settings = [*getattr(options, "settings", ()), *dashed]
    from robustlit.commands.signals import ending_on_signals, say_interrupted

    try:
        with ending_on_signals():
            return options.run(options)
    except (RobustlitError, OSError) as error:
        print(f"robustlit: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return UNSOUND if isinstance(error, SoundnessError) else BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        say_interrupted()
        return INTERRUPTED


@contextmanager
def _importing() -> Iterator[None]:
    """Torch and Lightning make many objects that live for good. Collecting among them is a third of the start."""
    from robustlit.commands.signals import ending_abruptly

    first = "torch" not in sys.modules
    gc.disable()
    try:
        with ending_abruptly():
            yield
            from robustlit.plugins.importing import forget_edited_code

            forget_edited_code()  # for a process that runs more than one command
    finally:
        if first:
            gc.freeze()
        gc.enable()


def _train(options: argparse.Namespace) -> int:
    from robustlit.config import Request

    config = Request.read(options.recipe, options.settings).config()
    if config.method is None or not (config.data.name or config.data.path):
        raise InputError("training needs method.name, and data.name or data.path")

    config.method.check(config.threat)

    with _importing():
        from robustlit.commands.train import train

    return _status(train(config, name=Path(options.recipe).stem))


def _evaluate(options: argparse.Namespace) -> int:
    from robustlit.config import Request

    settings = list(options.settings)
    file = settings.pop(0) if settings and ("=" not in settings[0] or Path(settings[0]).is_file()) else None
    request = Request.read(file, settings)
    request.check()

    with _importing():
        from robustlit.commands.evaluate import evaluate

    return _status(evaluate(options.model, request))


def _study(options: argparse.Namespace) -> int:
    from robustlit.config.study import Study

    study = Study.read(options.study, options.settings)

    with _importing():
        from robustlit.commands.study import run_study

    return max(map(_status, run_study(study)))


def _status(report: "Report") -> int:
    """Only the first process tells, since a launcher ends all the others as soon as one fails."""
    from robustlit.reporting import failed_claims
    from robustlit.reporting.tracking import is_first_process

    return CLAIM_FAILED if failed_claims(report.claims) and is_first_process() else 0


def _compare(options: argparse.Namespace) -> int:
    from robustlit.reporting import compare

    runs = [Path(run) for run in options.settings if not run.startswith("out=")]
    outs = [run.removeprefix("out=") for run in options.settings if run.startswith("out=")]
    compare(runs, Path(outs[-1] if outs else "runs/compare"))
    return 0


def _list(_: argparse.Namespace) -> int:
    from robustlit.commands.catalogue import print_catalogue

    print_catalogue()
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="robustlit",
        description="How does an image classifier fail? Every figure is a bracket: proved, and survived attack.",
        epilog="Exit status: 0 done, 1 failed, 2 bad input, 3 a claim failed, 4 an attack broke a certificate, "
        "130 or 143 interrupted.",
    )
    parser.add_argument("--version", action="version", version=version("robustlit"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], int], purpose: str) -> Callable[..., object]:
        own = commands.add_parser(run.__name__.lstrip("_"), help=purpose, allow_abbrev=False)
        own.set_defaults(run=run)
        return own.add_argument

    argument = command(_train, "train a model, then evaluate it")
    argument("recipe", metavar="RECIPE|FILE.yaml", help="`robustlit list` shows the recipes")
    argument("settings", nargs="*", metavar="key=value", help="such as threat.eps=8/255 out=runs/mine")

    argument = command(_evaluate, "evaluate any model")
    models = "a checkpoint, a run folder, a state dict, a torch.export file, timm:NAME or torchvision:NAME"
    argument("model", metavar="MODEL", help=models)
    argument("settings", nargs="*", metavar="[FILE.yaml] key=value", help="such as data.path=test.npz threat.eps=8/255")

    argument = command(_study, "train several recipes, test them alike, and compare")
    argument("study", metavar="STUDY|FILE.yaml", help="`robustlit list` shows the studies")
    argument("settings", nargs="*", metavar="key=value", help="for every recipe, such as data.limit=500")

    argument = command(_compare, "one table and one page for several runs")
    argument("settings", nargs="+", metavar="RUN", help="run folders or reports, and out=FOLDER")

    command(_list, "recipes, data sets, networks, methods and scenarios")
    return parser
