"""Several runs side by side. Runs are set against each other only where data and threat model are the same."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from robustlit.evaluation.report import Report
from robustlit.reporting import tables, wording
from robustlit.reporting.leaderboard import baseline_errors, fingerprint, leaderboards
from robustlit.reporting.summary import Headline, cautions
from robustlit.reporting.table import Cell, Table
from robustlit.reporting.tables import Row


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
    def cohorts(self) -> list[dict[str, Report]]:
        """The runs that can be set against each other, in the order given."""
        found: dict[object, dict[str, Report]] = defaultdict(dict)
        for name, report in self.runs.items():
            attacked = wording.attack_ball(report) or report.threat
            found[fingerprint(report, "clean"), report.threat, attacked][name] = report
        return list(found.values())

    def _ordered(self) -> Iterator[tuple[str, str, Report]]:
        for number, cohort in enumerate(self.cohorts, start=1):
            for name, report in cohort.items():
                yield (str(number) if len(self.cohorts) > 1 else ""), name, report

    def _sets(self) -> list[str]:
        return list(dict.fromkeys(name for report in self.runs.values() for name in wording.main_sets(report)))

    def _legend(self) -> str:
        settings = [setting(next(iter(cohort.values()))) for cohort in self.cohorts]
        if len(settings) == 1:
            return f"All on {settings[0]}."
        return " ".join(f"Setting {number}: {words}." for number, words in enumerate(settings, start=1))

    def _stacked(self, title: str, columns: Sequence[str], rows_of: Callable[[Report, str], Iterable[Row]]) -> Table:
        """``rows_of`` gives the rows of one run on one set, each starting with the set's label."""
        rows = [
            [number, row[0], run, *row[1:]]
            for cohort_number in dict.fromkeys(number for number, _, _ in self._ordered())
            for name in self._sets()
            for number, run, report in self._ordered()
            if number == cohort_number
            for row in rows_of(report, name)
        ]
        return Table.of(title, ["Setting", "Set", "Run", *columns], rows, self._legend())

    def run_table(self) -> Table:
        rows = [
            [
                number,
                run,
                report.model.method or "",
                report.model.sha256[:12],
                wording.certifier_name(report),
                wording.attack_name(report),
            ]
            for number, run, report in self._ordered()
        ]
        return Table.of("Runs", ["Setting", "Run", "Training", "Model", "Certifier", "Attack"], rows, self._legend())

    def accuracy_table(self) -> Table:
        return self._stacked("Accuracy", ["Images", "Accuracy", "Certified", "Attacked"], tables.accuracy_rows)

    def four_cell_tables(self) -> list[Table]:
        return [
            self._stacked(title, ["Images", *tables.CELLS.values()], partial(tables.four_cell_rows, kind=kind))
            for kind, title in tables.FOUR_CELL_TITLES.items()
        ]

    def group_tables(self) -> list[Table]:
        columns = ["Certified", "Attacked", "Accuracy", "Target accuracy"]
        played = [scenario for report in self.runs.values() for scenario in wording.scenarios(report)]
        return [
            self._stacked(f"Group robustness: {scenario}", columns, partial(tables.group_rows, scenario=scenario))
            for scenario in dict.fromkeys([*played, "targeted", "untargeted"])
        ]

    def corruption_table(self) -> Table:
        measures = {"mean_error": "Mean error", "mce": "mCE", "relative_mce": "Relative mCE"}

        def rows_of(report: Report, name: str) -> Iterator[Row]:
            if name == "corruptions" and report.corruptions:
                keys = [f"corruptions/{measure}" for measure in measures]
                cells = [Cell.of(key, report.metrics.get(key), with_n=True) for key in keys]
                yield [wording.set_label(report, name), *cells, report.corruptions.baseline or ""]

        return self._stacked("Corruptions", [*measures.values(), "Baseline"], rows_of)

    def leaderboards(self) -> list[Table]:
        return leaderboards(self.runs)

    def tables(self) -> list[Table]:
        """All that have rows."""
        found = [self.accuracy_table(), *self.four_cell_tables(), *self.group_tables(), self.corruption_table()]
        return [table for table in [*found, *self.leaderboards(), self.run_table()] if table]

    def cautions(self) -> list[str]:
        found = []
        if len(self.cohorts) > 1:
            found.append("These runs differ in data or threat model. Compare figures only within one setting.")
        for cohort in self.cohorts:
            for name in self._sets():
                measured = [report for report in cohort.values() if f"{name}/accuracy" in report.metrics]
                if len({fingerprint(report, name) for report in measured}) > 1:
                    found.append(f"The images of {name} differ among {', '.join(cohort)}: do not compare those rows.")
            if len({baseline_errors(report) for report in cohort.values() if "corruptions/mce" in report.metrics}) > 1:
                found.append(f"The baselines differ among {', '.join(cohort)}: compare mean errors, and not mCE.")
        return found + [f"{run}: {caution}" for run, report in self.runs.items() for caution in cautions(report)]

    def findings(self) -> list[Headline]:
        """The leader on each clean measure, within each setting."""
        measures = {
            "accuracy": "accuracy",
            "certified_accuracy": "certified accuracy",
            "attacked_accuracy": "accuracy under attack",
        }
        found = []
        for number, cohort in enumerate(self.cohorts, start=1):
            for measure, words in measures.items():
                key = f"clean/{measure}"
                figures = {run: report.metrics[key] for run, report in cohort.items() if key in report.metrics}
                if len(figures) < 2:
                    continue
                first, second = sorted(figures, key=lambda run: -figures[run].value)[:2]
                best, next_best = figures[first], figures[second]
                apart = best.interval and next_best.interval and best.interval[0] > next_best.interval[1]
                detail = f"{second} has {wording.show(key, next_best.value)}."
                detail += "" if apart else " Their intervals overlap, so the order may be chance."
                suites = {wording.attack_name(cohort[run]) for run in (first, second)}
                detail += " They faced different attacks." * (measure == "attacked_accuracy" and len(suites) > 1)
                where = f" in setting {number}" * (len(self.cohorts) > 1)
                verb = "shares" if best.value == next_best.value else "has"
                found.append(
                    Headline(f"{first} {verb} the highest {words}{where}: {wording.show(key, best.value)}.", detail)
                )
        return found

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
                *((threat.norm, threat.eps, threat.clip) if threat else (None,) * 3),
                *((attack.name, attack.eps) if attack else (None,) * 2),
                *(report.certifier.method if report.certifier else None, report.model.sha256),
            )
            for key, figure in report.metrics.items():
                generated = wording.is_generated(report, key.partition("/")[0])
                yield (run, key, figure.value, figure.n, *(figure.interval or (None, None)), generated, *context)
