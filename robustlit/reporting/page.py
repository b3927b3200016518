"""report.html."""

from html import escape

from robustlit.evaluation.report import Report
from robustlit.reporting.findings import findings


def report_page(report: Report, *, pictures: bool = True) -> str:
    return "<!doctype html><meta charset=utf-8>" + "".join(f"<p>{escape(' '.join(f))}" for f in findings(report))
