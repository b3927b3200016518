import base64
import errno
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rich.console import Console

from robustlit.errors import InputError
from robustlit.evaluation.report import Report
from robustlit.measures import MEASURES, Estimate, measure_of
from robustlit.reporting import judge_claims, print_report, read_report, report_files, wording, write_report
from robustlit.reporting.page import report_page
from robustlit.settings.claims import Claim

AWKWARD = '<b>猫 $\\x$ [/red] & "é"\x1b[2J'
AS_SHOWN = AWKWARD.replace("\x1b", "\\x1b")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.ids, self.text = set(), [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        self.ids += [value for name, value in attributes if name == "id"]

    def handle_data(self, data):
        self.text += data + " "

    @property
    def chart_text(self):
        charts = [base64.b64decode(link.split(",")[1]) for link in self.links if link.startswith("data:image/svg")]
        return " ".join(text for chart in charts for text in ElementTree.fromstring(chart).itertext())


def printed(report, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    print_report(report, console=Console(file=file, width=80))
    file.seek(0)
    return file.read()


@pytest.fixture(scope="module")
def report(full):
    report = full(classes=(AWKWARD, *"12345678", "<script>"), shift=AWKWARD.replace("/", ""))
    return report.model_copy(update={"claims": judge_claims(report, [Claim(metric="accuracy", value=0.99)])})


@pytest.fixture(scope="module")
def folder(report, tmp_path_factory):
    write_report(report, out := tmp_path_factory.mktemp("run"))
    return out


@pytest.fixture(scope="module")
def page(folder):
    return Page((folder / "report.html").read_text(encoding="utf-8"))


def test_a_report_reads_back_equal_and_its_json_holds_no_image(report, folder):
    assert read_report(folder) == read_report(folder / "report.json") == report
    text = (folder / "report.json").read_text()
    assert json.loads(text)["schema"] == 1
    assert json.loads(text)["metrics"]["clean/accuracy"]["value"] == 0.95
    assert not any(picture.png in text for picture in report.pictures)


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"schema": 2}', "upgrade"), ('{"schema": 1, "met', "cut off"), ("[]", "not a robustlit report")],
)
def test_unreadable_reports_are_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "report.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        read_report(tmp_path)


def test_a_full_disk_leaves_no_report_json(report, tmp_path, monkeypatch):
    def write_text(path, text):
        if path.name == report_files.PICTURES_FILE:
            raise OSError(errno.ENOSPC, "No space left on device")
        path.write_text(text, encoding="utf-8")

    monkeypatch.setattr(report_files, "write_text", write_text)
    with pytest.raises(OSError, match="No space"):
        write_report(report.model_copy(update={"history": []}), tmp_path)
    assert not (tmp_path / "report.json").exists()


def test_pictures_of_an_earlier_report_do_not_outlive_it(small, tmp_path):
    (tmp_path / report_files.PICTURES_FILE).write_text("[stale]")
    write_report(small(), tmp_path)
    assert read_report(tmp_path).pictures == []


def test_the_page_has_every_section_and_fetches_nothing(page):
    assert page.ids == [
        *("findings", "brackets", "correct-and-certified", "radius", "corruptions", "shifts", "confused-pairs"),
        *("group-robustness", "gallery", "checkpoints", "masked-gradients", "provenance"),
    ]
    assert all(link.startswith(("data:image/", "#")) for link in page.links)
    assert not page.tags & {"script", "link", "iframe"}
    for words in (
        "between 85.5% and 90.2%",
        "mCE is 76.7",
        "Risk matrix",
        "Weakest pairs",
        "Impersonations",
        "refuted",
    ):
        assert words in page.text


def test_names_stay_text_on_the_page_and_in_its_charts(page):
    assert AS_SHOWN in page.text
    assert "<script>" in page.text
    assert AS_SHOWN.replace("/", "") in page.chart_text


def test_names_stay_text_on_a_terminal_of_80_columns(report, small):
    text = printed(report)
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text
    assert "\N{HORIZONTAL ELLIPSIS}" not in text
    assert re.search(r"clean +1,000 +95.0% +85.5% +90.2%", text)
    named = small(model={"source": AWKWARD, "sha256": "0"})
    assert AS_SHOWN in printed(named)
    assert "\\u732b" in printed(named, encoding="ascii")


def test_generated_sets_and_their_smaller_sample_are_labelled(full, page):
    text = printed(full())
    assert re.search(r"corruptions \(generated\) +1,000 +72.0% +- +-", text)
    assert re.search(r"corruptions \(generated\), +100 +72.0% +65.0% +68.0%", text)
    assert "corruptions (generated)" in page.chart_text
    assert not re.search(r"corruptions/\w+/\d(?! \(generated\))", page.text)


def test_two_radii_are_never_one_bracket(full):
    report = full(attack={"suite": "pgd", "eps": 0.3}, history=[], severities=1)
    page, text = Page(report_page(report)), printed(report)
    assert "Certified at 0.1" in page.text
    assert "Attacked at 0.3" in page.text
    assert "not one bracket" in " ".join(text.split())
    assert not re.search(r"between \d|lies between", page.text + text)
    assert "% to " not in page.chart_text


def test_masking_is_called_out_before_the_findings(small):
    signs = [{"check": "zero gradients", "found": True, "detail": "64 of 64 images"}]
    report = small(attack={"suite": "pgd", "eps": 0.1, "masking": signs})
    text = Page(report_page(report)).text
    assert text.index("64 of 64 images") < text.index("The model is right")
    assert "Gradients may be masked" in printed(report)


@pytest.mark.parametrize(
    ("gone", "words"),
    [
        (["certifier"], "certified|confusion"),
        (["attack"], "attacked"),
        (["threat", "certifier", "attack"], "certified|attacked|confusion|group"),
    ],
)
def test_any_measure_may_be_absent(full, gone, words):
    tree = full(severities=1).model_dump(by_alias=True) | dict.fromkeys(gone) | {"history": []}
    tree["metrics"] = {key: figure for key, figure in tree["metrics"].items() if not re.search(words, key)}
    for details in tree["sets"].values():
        details["curve"] = []
        for risk in details["groups"]["exam"]["risks"]:
            risk |= {"open": None} if "certifier" in gone else {"reached": None}
    report = Report.model_validate(tree)
    for text in (Page(report_page(report)).text, printed(report)):
        assert "95.0%" in text
        assert "None" not in text
        assert not re.search(r"between \d", text)


def test_a_thousand_classes_make_a_small_page(full):
    html = report_page(full(classes=[f"class {number}" for number in range(1000)], history=[], severities=1))
    assert "16 weakest of 1,000 classes" in html
    assert len(html) < 1_000_000


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("clean/certified_accuracy", 0.9996, "99.9%"),
        ("clean/certified_accuracy", 0.8499, "84.9%"),
        ("clean/group/exam/certified", 0.8499, "84.9%"),
        ("clean/accuracy", 0.8499, "85.0%"),
        ("clean/attacked_accuracy", 0.9996, "99.9%"),
        ("clean/confusion/incorrect_certified", 0.0001, "<0.1%"),
        ("clean/certified_accuracy", 1, "100.0%"),
        ("corruptions/mce", 0.767, "76.7"),
    ],
)
def test_rounding_never_flatters(key, value, shown):
    assert wording.show(measure_of(key, {}), value) == shown


def test_exact_figures_are_not_rounded_down_and_intervals_round_outwards():
    assert all(wording.percent(k / 1000, down=True) == f"{k // 10}.{k % 10}%" for k in range(1001))
    assert wording.interval(MEASURES["accuracy"], Estimate(value=0.5, n=9, interval=(0.4999, 0.5001))) == "49.9 to 50.1"


def test_a_report_of_format_1_stays_readable_and_whole(tmp_path):
    """Written by a real training run. Never regenerate it: add another for a new format."""
    path = Path(__file__).with_name("format1.json")
    write_report(read_report(path), tmp_path)
    assert json.loads((tmp_path / "report.json").read_text()) == json.loads(path.read_text())
    assert "88.0%" in Page((tmp_path / "report.html").read_text(encoding="utf-8")).text
