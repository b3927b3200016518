import csv
import io

import pytest
from rich.console import Console

from robustlit.errors import InputError
from robustlit.reporting import compare, judge_claims
from robustlit.reporting.comparison import Comparison
from robustlit.reporting.table import Table, to_csv, to_latex, to_markdown
from robustlit.settings.claims import Claim


def claiming(report, value, metric="robust_accuracy"):
    return report.model_copy(update={"claims": judge_claims(report, [Claim(metric=metric, value=value)])})


def boards(**runs):
    return [[[cell.text for cell in row] for row in table.rows] for table in Comparison(runs).tables["claims"]]


def test_compare_prints_and_exports_every_run(full, small, tmp_path):
    runs = {
        tmp_path / "=a_1" / "run": full(severities=1, history=[]),
        tmp_path / "b" / "run": small(fingerprint="f00dclean"),
    }
    for path, report in runs.items():
        path.mkdir(parents=True)
        (path / "report.json").write_text(report.model_dump_json(by_alias=True))
    console = Console(file=io.StringIO(), width=80)
    page = compare([*runs, tmp_path / "b" / "run" / "report.json"], tmp_path / "out", console=console)

    with page.with_suffix(".csv").open(newline="") as file:
        rows = {(row["run"], row["metric"]): row for row in csv.DictReader(file)}
    assert len(rows) == sum(len(report.metrics) for report in runs.values())
    assert float(rows["b/run", "clean/certified_accuracy"]["value"]) == 0.8
    assert rows["'=a_1/run", "corruptions/mce"]["generated"] == "True"
    assert r"clean & =a\_1/run & 1,000 & 85.5\% & 9.5\% & 1.5\% & 3.5\% \\" in page.with_suffix(".tex").read_text()
    assert "| Incorrect, certified |" in page.with_suffix(".md").read_text()
    assert "=a_1/run has the highest certified accuracy: 85.5%." in page.read_text(encoding="utf-8")
    assert "b/run" in console.file.getvalue()


def test_a_missing_run_writes_nothing(tmp_path):
    with pytest.raises(InputError, match="cannot read"):
        compare([tmp_path / "absent"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_best_analysis_of_the_same_model_decides(small):
    author = claiming(small({"certified_accuracy": 0.5, "attacked_accuracy": 0.9}), 0.85)
    breaker = small({"attacked_accuracy": 0.7}, data="a copy of digits")
    prover = small({"certified_accuracy": 0.6})
    rival = claiming(small(sha256="b"), 0.75)
    assert boards(author=author, breaker=breaker, prover=prover, rival=rival) == [
        [
            ["1", "rival", "75%", "proved", "80.0%", "rival", "90.0%", "rival"],
            ["2", "author", "85%", "refuted", "60.0%", "prover", "70.0%", "breaker"],
        ]
    ]


@pytest.mark.parametrize(
    ("other", "verdict"),
    [({"certified_accuracy": 0.5}, "unmet"), ({"certified_accuracy": 0.86, "attacked_accuracy": 0.9}, "unrefuted")],
)
def test_a_better_verifier_meets_a_claim_that_a_weak_one_did_not(small, other, verdict):
    [[row]] = boards(author=claiming(small(), 0.85, "certified_accuracy"), other=small(other))
    assert row[3] == verdict


@pytest.mark.parametrize(
    "other",
    [
        {"sha256": "b"},
        {"fingerprint": "other"},
        {"attack": {"suite": "pgd", "eps": 0.3}},
        {"certifier": {"method": "smoothing", "precision": "float32", "sigma": 0.5, "n": 10, "alpha": 0.001}},
    ],
)
def test_an_attack_on_something_else_refutes_nothing(small, other):
    [[row]] = boards(author=claiming(small(), 0.85), other=small({"attacked_accuracy": 0.1}, **other))
    assert row[3:] == ["unrefuted", "80.0%", "author", "90.0%", "author"]


def test_another_sample_of_the_same_images_refutes_but_is_not_ranked(small):
    other = small({"attacked_accuracy": 0.1}, fingerprint="other", digest="d")
    [[row]] = boards(author=claiming(small(digest="d"), 0.85), other=other)
    assert row[3:] == ["refuted", "80.0%", "author", "90.0%", "author"]


def test_mce_against_different_baselines_of_one_name_is_not_ranked(small):
    corruptions = {"source": "generated", "generated": True, "categories": {"fog": "weather"}, "baseline": "standard"}

    def run(error, ce):
        metrics = {"corruptions/fog/error": error, "corruptions/fog/ce": ce, "corruptions/mce": ce}
        return claiming(small(metrics, sha256=f"{error}{ce}", corruptions=corruptions), 0.9, "mce")

    runs = {"a": run(0.4, 0.8), "b": run(0.2, 0.4), "c": run(0.2, 0.8)}
    assert [[row[1] for row in rows] for rows in boards(**runs)] == [["b", "a"], ["c"]]
    assert "baselines differ" in Comparison(runs).cautions()[0]


def test_a_model_that_was_not_attacked_has_no_rank(small):
    unattacked = claiming(small({"accuracy": 0.96}, sha256="b", attack=None, certifier=None), 0.99)
    [rows] = boards(unattacked=unattacked, attacked=claiming(small(), 0.85))
    assert [row[:2] for row in rows] == [["1", "attacked"], ["-", "unattacked"]]


@pytest.mark.parametrize(
    "other",
    [
        {"fingerprint": "other"},
        {"threat": {"eps": 0.1, "norm": "l2"}},
        {"threat": {"eps": 0.1, "clip": False}},
        {"threat": {"eps": 0.2}, "attack": {"suite": "pgd", "eps": 0.2}},
    ],
)
def test_runs_on_other_data_or_threats_are_never_ranked_together(small, other):
    runs = {"a": claiming(small(), 0.7), "b": claiming(small(sha256="b", **other), 0.7)}
    assert [len(rows) for rows in boards(**runs)] == [1, 1]
    assert list(Comparison(runs).findings()) == []
    assert "differ in data or threat model" in Comparison(runs).cautions()[0]


def test_shifts_that_share_only_a_name_are_called_out(full):
    first = full(severities=1)
    sets = first.sets | {"handwriting": first.sets["handwriting"].model_copy(update={"fingerprint": "other"})}
    [caution] = Comparison({"a": first, "b": first.model_copy(update={"sets": sets})}).cautions()
    assert "images of handwriting differ" in caution


def test_csv_keeps_numbers_and_disarms_formulas():
    [row] = csv.reader(io.StringIO(to_csv([["=1+1", " @x", "-2", "\t+3", "a;=b", 'é,"\n', -0.5]])))
    assert row == ["'=1+1", "' @x", "'-2", "\\t+3", "a;'=b", 'é,"\\n', "-0.5"]


def test_names_stay_text_in_latex_and_markdown():
    table = Table.of("T", ["Name"], [[r"[a] \input{b} 5% c_d & $e^~ #"], ["<i>|*x*\nnext"]])
    assert r"{[}a{]} \textbackslash{}input\{b\} 5\% c\_d \& \$e\textasciicircum{}\textasciitilde{} \# \\" in to_latex(
        table
    )
    assert r"| \<i\>\|\*x\*\\nnext |" in to_markdown(table).splitlines()
