"""Images that play a scenario's rare sources from outside the sample, and so count only where they bias nothing."""

from collections.abc import Mapping

import numpy as np

from robustlit.evaluation.figures import set_details, set_figures
from robustlit.evaluation.plan import Plan
from robustlit.evaluation.report import Report
from robustlit.evaluation.results import SetResults
from robustlit.evaluation.sets import EvaluationSets, NamedSet


def in_sample(results: Mapping[str, SetResults], suite: EvaluationSets) -> dict[str, SetResults]:
    return {named.name: _in_sample(results[named.name], named) for named in suite.sets}


def with_stand_ins(report: Report, results: Mapping[str, SetResults], suite: EvaluationSets, plan: Plan) -> Report:
    """A team draws one image of each source, however rare. A lone attacker's figure weighs sources by their shares,
    so it takes stand-ins only where the sample holds no source at all. The risks of each pair always do.
    """
    metrics, sets = dict(report.metrics), dict(report.sets)
    for named in (named for named in suite.sets if named.stand_ins):
        figures = set_figures(named, results[named.name], results["clean"], plan)
        groups = set_details(named, results[named.name], plan).groups
        for game in plan.named_games:
            keys = [key for end in ("certified", "attacked") if (key := f"group/{game.name}/{end}") in figures]
            if game.need or not game.sources[named.sample.labels].any():
                metrics |= {f"{named.name}/{key}": figures[key] for key in keys}
            elif game.name in groups:
                groups[game.name] = (
                    sets[named.name].groups[game.name].model_copy(update={"risks": groups[game.name].risks})
                )
        sets[named.name] = sets[named.name].model_copy(update={"groups": groups})
    return report.model_copy(update={"metrics": metrics, "sets": sets})


def _in_sample(results: SetResults, named: NamedSet) -> SetResults:
    if not named.stand_ins:
        return results
    answers, measures, kept = results.predictions, results.verdicts, named.sample.indices.numpy()
    return SetResults(answers[np.isin(answers.index, kept)], measures and measures[np.isin(measures.index, kept)])
