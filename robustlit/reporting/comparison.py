"""Several runs side by side. Runs are set against each other only where data and threat model are the same."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from robustlit.evaluation.report import Report
from robustlit.measures import CELLS, Measure
from robustlit.reporting import tables, wording
from robustlit.reporting.leaderboard import baseline_errors, fingerprint, leaderboards
from robustlit.reporting.summary import Headline, cautions
from robustlit.reporting.table import Row, Table

_LED = {
    "accuracy": "accuracy",
    "certified_accuracy": "certified accuracy",
    "attacked_accuracy": "accuracy under attack",
}


def setting(report: Report) -> str:
    """The data and the threat model, in words."""
    words = [f"{wording.data_name(report)} [{fingerprint(report, 'clean')[:8]}]"]
    words.append(wording.ball(report.threat) if report.threat else "no threat")
    if wording.two_radii(report) and (attacked := wording.attack_ball(report)):
        words.append(f"but attacked at {wording.radius(attacked)}, so not one bracket")
    return ", ".join(words)


@dataclass(frozen=True)
class Comparison:
    runs: dict[str, Report]

    @cached_property
    def cohorts(self) -> dict[str, dict[str, Report]]:
        """The runs that can be set against each other, under their setting's number. A lone setting has none."""
        found: dict[object, dict[str, Report]] = defaultdict(dict)
        for name, report in self.runs.items():
            attacked = wording.attack_ball(report) or report.threat
            found[fingerprint(report, "clean"), report.threat, attacked][name] = report
        return {str(number) * (len(found) > 1): cohort for number, cohort in enumerate(found.values(), start=1)}

    @cached_property
    def _sets(self) -> list[str]:
        return list(dict.fromkeys(name for report in self.runs.values() for name in wording.main_sets(report)))

    @cached_property
    def _legend(self) -> str:
        return " ".join(
            f"{f'Setting {number}:' if number else 'All on'} {setting(next(iter(cohort.values())))}."
            for number, cohort in self.cohorts.items()
        )

    @cached_property
    def _own_measures(self) -> dict[str, list[Measure]]:
        """The different metrics that each of the users' keys stands for."""
        found: dict[str, list[Measure]] = defaultdict(list)
        for key, measure in dict.fromkeys(pair for report in self.runs.values() for pair in report.measures.items()):
            found[key].append(measure)
        return found

    def _stacked(
        self,
        title: str,
        keys: Sequence[str],
        rows_of: Callable[[Report, str, Sequence[str]], list[Row]] = tables.figure_rows,
        *more: str,
    ) -> Table:
        """``rows_of`` gives one run's rows on one set, with a cell at the end for each of the ``more`` columns."""
        rows = [
            [number, label, run, *cells]
            for number, cohort in self.cohorts.items()
            for name in self._sets
            for run, report in cohort.items()
            for label, *cells in rows_of(report, name, keys)
        ]
        first = next(iter(self.runs.values()))
        headings = [self._own_measures.get(key, [first.measure(key)])[0].title for key in keys]
        return Table.of(title, ["Setting", "Set", "Run", "Images", *headings, *more], rows, self._legend)

    @cached_property
    def tables(self) -> dict[str, list[Table]]:
        """By the section of the page. Those that no run can fill are left out."""

        def with_baseline(report: Report, name: str, keys: Sequence[str]) -> list[Row]:
            baseline = report.corruptions.baseline if report.corruptions else None
            return [[*row, baseline or ""] for row in tables.figure_rows(report, name, keys)]

        played = [scenario for report in self.runs.values() for scenario in wording.scenarios(report)]
        runs = [
            [number, run, r.model.method or "", r.model.sha256[:12], wording.certifier_name(r), wording.attack_name(r)]
            for number, cohort in self.cohorts.items()
            for run, r in cohort.items()
        ]
        found = {
            "accuracy": [self._stacked("Accuracy", tables.BRACKET, tables.accuracy_rows)],
            "cells": [
                self._stacked(title, [f"{kind}/{cell}" for cell in CELLS])
                for kind, title in tables.FOUR_CELL_TITLES.items()
            ],
            "uncertified": [self._stacked("Broken and open", tables.UNCERTIFIED)],
            "groups": [
                self._stacked(f"Group robustness: {scenario}", tables.group_keys(scenario), tables.group_rows)
                for scenario in dict.fromkeys([*played, *wording.ORDINARY_GAMES])
            ],
            "corruptions": [self._stacked("Corruptions", tables.MEANS, with_baseline, "Baseline")],
            "own_metrics": [self._stacked("Further metrics", list(self._own_measures))],
            "claims": leaderboards(self.runs),
            "runs": [
                Table.of("Runs", ["Setting", "Run", "Training", "Model", "Certifier", "Attack"], runs, self._legend)
            ],
        }
        return {section: list(filter(None, members)) for section, members in found.items()}

    def cautions(self) -> list[str]:
        found = []
        if len(self.cohorts) > 1:
            found.append("These runs differ in data or threat model. Compare figures only within one setting.")
        for cohort in self.cohorts.values():
            for name in self._sets:
                measured = [report for report in cohort.values() if f"{name}/accuracy" in report.metrics]
                if len({fingerprint(report, name) for report in measured}) > 1:
                    found.append(f"The images of {name} differ among {', '.join(cohort)}: do not compare those rows.")
            if len({baseline_errors(report) for report in cohort.values() if "corruptions/mce" in report.metrics}) > 1:
                found.append(f"The baselines differ among {', '.join(cohort)}: compare mean errors, and not mCE.")
        for key, measures in self._own_measures.items():
            if len(measures) > 1:
                sources = "; ".join(measure.source for measure in measures)
                found.append(f"The metric {key} is not the same in every run, so do not compare it: {sources}.")
        return found + [f"{run}: {caution}" for run, report in self.runs.items() for caution in cautions(report)]

    def findings(self) -> Iterator[Headline]:
        """The leader on each clean measure, within each setting."""
        own = {key: first.title for key, (first, *others) in self._own_measures.items() if not others}
        for number, cohort in self.cohorts.items():
            for key, words in (_LED | own).items():
                yield from _leader(cohort, f"clean/{key}", words + f" in setting {number}" * bool(number))

    def records(self) -> Iterator[Sequence[str | float | None]]:
        """A header, then every figure of every run, unrounded, with what it was measured on."""
        yield (
            *("run", "metric", "value", "n", "low", "high", "generated"),
            *("data", "fingerprint", "norm", "eps", "clip", "attack", "attack_eps", "certifier", "model_sha256"),
        )
        for run, report in self.runs.items():
            threat, attack = report.threat, report.attack
            context = (
                *(wording.data_name(report), fingerprint(report, "clean")),
                *((threat.norm or str(threat), threat.eps, threat.clip) if threat else (None,) * 3),
                *((attack.name, attack.eps) if attack else (None,) * 2),
                *(report.certifier.method if report.certifier else None, report.model.sha256),
            )
            for key, figure in report.metrics.items():
                generated = wording.is_generated(report, key.partition("/")[0])
                yield (run, key, figure.value, figure.n, *(figure.interval or (None, None)), generated, *context)


def _leader(cohort: dict[str, Report], key: str, words: str) -> Iterator[Headline]:
    figures = {run: report.metrics[key] for run, report in cohort.items() if key in report.metrics}
    if len(figures) < 2 or (measure := cohort[next(iter(figures))].measure(key)).higher_is_better is None:
        return
    first, second = sorted(figures, key=lambda run: figures[run].value, reverse=measure.higher_is_better)[:2]
    best, next_best = figures[first], figures[second]
    detail = f"{second} has {wording.show(measure, next_best.value)}."
    if not (best.interval and next_best.interval):
        detail += " They have no intervals, so the order may be chance."
    elif best.interval[0] <= next_best.interval[1] and next_best.interval[0] <= best.interval[1]:
        detail += " Their intervals overlap, so the order may be chance."
    if "attack" in measure.needs and wording.attack_name(cohort[first]) != wording.attack_name(cohort[second]):
        detail += " They faced different attacks."
    verb, end = (
        "shares" if best.value == next_best.value else "has",
        "highest" if measure.higher_is_better else "lowest",
    )
    yield Headline(f"{first} {verb} the {end} {words}: {wording.show(measure, best.value)}.", detail)
