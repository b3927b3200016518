"""The terminal table, report.json, report.html, comparisons, claims and W&B, all made from one Report."""

from robustlit.reporting.claims import Scope, check_claims, failed_claims, judge_claims
from robustlit.reporting.compare_runs import compare
from robustlit.reporting.report_files import read_report, write_report
from robustlit.reporting.terminal import print_report

__all__ = [
    "Scope",
    "check_claims",
    "compare",
    "failed_claims",
    "judge_claims",
    "print_report",
    "read_report",
    "write_report",
]
