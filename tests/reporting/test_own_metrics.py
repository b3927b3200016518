"""A report states what a user's metric is, so claims and comparisons need none of its code."""

import csv
import io

import pytest
from rich.console import Console

from robustlit.errors import InputError
from robustlit.measures import Estimate, Measure
from robustlit.reporting import Scope, check_claims, compare, failed_claims, judge_claims, print_report, write_report
from robustlit.reporting.comparison import Comparison
from robustlit.reporting.tables import main_tables
from robustlit.settings.claims import Claim
from robustlit.threat import Threat

COST = Measure(title="<b>Cost", higher_is_better=False, format=".2f", source="Cost(fine=2)")
SHARE = Measure(title="Share", higher_is_better=True, source="Share()")


@pytest.fixture
def run(small):
    def made(measure, figure, claim=None, **fields):
        report = small({"accuracy": 0.95, "own": figure}, measures={"own": measure}, **fields)
        claims = judge_claims(report, [] if claim is None else [Claim(metric="own", value=claim)])
        return report.model_copy(update={"claims": claims})

    return made


def statuses(report, *values, **claim):
    return [verdict.status for verdict in judge_claims(report, [Claim(metric="own", value=v, **claim) for v in values])]


def test_a_share_is_judged_by_its_interval_in_its_own_direction(run):
    # 800 of 1,000 has the interval 77.4 to 82.4.
    values, verdicts = (0.77, 0.79, 0.81, 0.83), ["proved", "unrefuted", "unmet", "refuted"]
    assert statuses(run(SHARE, 0.8), *values) == verdicts
    assert statuses(run(SHARE.model_copy(update={"higher_is_better": False}), 0.8), *values) == verdicts[::-1]


def test_with_no_interval_nothing_is_proved_and_strict_claims_fail(run):
    report = run(COST, Estimate(12.5, 1000))
    assert statuses(report, 12, 1000) == ["refuted", "unrefuted"]
    strict = [Claim(metric="own", value=1000, **{form: True}) for form in ("must_prove", "must_survive")]
    assert len(failed_claims(verdicts := judge_claims(report, strict))) == 2
    assert "no interval" in verdicts[0].reason


@pytest.mark.parametrize(("need", "best"), [("proof", "proved"), ("attack", "unrefuted")])
def test_a_figure_from_proofs_or_attacks_holds_only_for_their_threat(run, need, best):
    report = run(SHARE.model_copy(update={"needs": (need,)}), 0.8)
    assert statuses(report, 0.5) == [best]
    saved = Claim(metric="own", value=0.5).pinned(data="digits", threat=Threat(eps=0.3))
    assert judge_claims(report, [saved])[0].status == "untested"
    assert judge_claims(run(SHARE, 0.8), [saved])[0].status == "proved"


@pytest.mark.parametrize(
    ("measure", "claim", "cause"),
    [
        (SHARE, {"metric": "onw"}, "did you mean 'own'"),
        (SHARE, {"value": 80}, "did you mean 0.8"),
        (Measure(title="Own", source="Own()"), {}, "higher_is_better"),
        (SHARE.model_copy(update={"needs": ("attack",)}), {"must_prove": True}, "an attack proves nothing"),
        (SHARE.model_copy(update={"needs": ("attack",)}), {"threat": {"eps": 0.3}}, "needs an attack at"),
    ],
)
def test_hopeless_claims_are_refused_before_any_work(measure, claim, cause):
    scope = Scope(data=["digits"], threat=Threat(eps=0.1), attack_eps=0.1, measures={"own": measure})
    with pytest.raises(InputError, match=cause):
        check_claims([Claim(**{"metric": "own", "value": 0.5} | claim)], scope)


def test_it_is_shown_ranked_and_exported_from_the_files_alone(run, tmp_path):
    runs = {"dear": run(COST, Estimate(12.5, 1000), 20), "cheap": run(COST, Estimate(3.25, 1000), 20, sha256="b")}
    console = Console(file=io.StringIO(), width=80)
    for name, report in runs.items():
        write_report(report, tmp_path / name)
    print_report(runs["dear"], console=console)
    assert "<b>Cost" in console.file.getvalue() and "clean/own is at most 20 on" in console.file.getvalue()
    assert "&lt;b&gt;Cost" in (page := (tmp_path / "dear" / "report.html").read_text()) and "12.50" in page

    path = compare([tmp_path / name for name in runs], tmp_path, console=console)
    assert "cheap has the lowest &lt;b&gt;Cost: 3.25." in path.read_text() and "no intervals" in path.read_text()
    assert "| 1 | cheap | 20 | unrefuted | 3.25 | cheap |" in path.with_suffix(".md").read_text()
    with path.with_suffix(".csv").open() as file:
        assert [row["value"] for row in csv.DictReader(file) if row["metric"] == "clean/own"] == ["12.5", "3.25"]


def test_a_measure_within_a_scenario_keeps_its_format(small):
    report = small({"clean/group/bank/tries": Estimate(4.5, 10)}, measures={"group/bank/tries": COST})
    [[_, _, cell]] = main_tables(report)["own_metrics"].rows
    assert cell.text == "4.50"


def test_metrics_that_share_only_a_key_are_not_set_against_each_other(run):
    other = COST.model_copy(update={"source": "Cost(fine=9)"})
    comparison = Comparison({"a": run(COST, Estimate(12.5, 1000), 20), "b": run(other, Estimate(90, 1000), 99)})
    assert "own is not the same in every run" in comparison.cautions()[0]
    assert not [finding for finding in comparison.findings() if "Cost" in finding.headline]
    assert [[row[3].text for row in table.rows] for table in comparison.tables["claims"]] == [["unrefuted"]] * 2


@pytest.mark.parametrize(("higher", "values"), [(True, (-4, -2.5)), (False, (-0.9, -0.9995))])
def test_smoothing_may_err_whatever_a_metrics_sign_and_direction(run, higher, values):
    measure = COST.model_copy(update={"needs": ("proof",), "higher_is_better": higher})
    certifier = {"method": "smoothing", "engine": "smoothing", "precision": "float32", "alpha": 0.001}
    report = run(measure, Estimate(-2, 1000, (-3, -1)), certifier=certifier)
    assert statuses(report, *values) == ["proved", "unrefuted"]
