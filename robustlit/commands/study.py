"""``robustlit study``."""

from pathlib import Path

from robustlit.callbacks.checkpoints import BEST
from robustlit.commands.evaluate import evaluate
from robustlit.commands.finish import refuse_idle_claims
from robustlit.commands.folder import locked
from robustlit.commands.layout import CHECKPOINTS
from robustlit.commands.train import train
from robustlit.config.study import RecipeRuns, Study
from robustlit.data import load_test_set
from robustlit.evaluation.evaluator import Evaluator
from robustlit.evaluation.options import with_noise_of
from robustlit.evaluation.report import Report
from robustlit.models import Card
from robustlit.modules.registry import checked_method
from robustlit.reporting import compare


def run_study(study: Study) -> list[Report]:
    """Train each recipe, evaluate it at each attack radius, and compare them all. Finished runs are not repeated."""
    for entry in study.entries:
        _check_test_sets(entry)
    reports = {}
    with locked(study.out):
        for name, training, evaluations in study.entries:
            train(training, name=name, reuse=True)
            checkpoint = Path(str(training.out), CHECKPOINTS, BEST)
            for folder, request in evaluations.items():
                reports[folder] = evaluate(str(checkpoint), request, reuse=True)
        print(f"\nComparison: {compare(list(reports), study.out)}")
    return list(reports.values())


def _check_test_sets(entry: RecipeRuns) -> None:
    """A missing shift must show now, and not after hours of training."""
    assert entry.training.method
    card = Card(sigma=checked_method(entry.training.method).noise(entry.training.threat))
    config = with_noise_of(card, next(iter(entry.evaluations.values())).config().with_threat_imported())
    refuse_idle_claims(Evaluator(load_test_set(config.data), config, source=config.data))
