"""The HTML pages: one file each, with no script and nothing to fetch."""

from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from robustlit.evaluation.report import Report
from robustlit.reporting import charts, details, summary, tables, wording
from robustlit.reporting.comparison import Comparison, setting
from robustlit.reporting.table import Cell

# Colours from harmless to total loss; light where most figures lie, so that small differences show.
_HEAT = (
    (0.0, (247, 249, 250)),
    (0.1, (254, 236, 200)),
    (0.35, (246, 170, 106)),
    (0.65, (205, 78, 62)),
    (1.0, (110, 22, 50)),
)


def report_page(report: Report) -> str:
    return _render("report.html", report=report)


def comparison_page(comparison: Comparison) -> str:
    drawn = [
        (
            setting(next(iter(cohort.values()))),
            charts.charts_of({run: (found, "clean") for run, found in cohort.items()}),
        )
        for cohort in comparison.cohorts.values()
    ]
    return _render("compare.html", comparison=comparison, drawn=drawn)


def _render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("robustlit.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.plain(value) if type(value) is str else value,
    )
    environment.globals.update(
        Cell=Cell, charts=charts, details=details, summary=summary, tables=tables, wording=wording
    )
    environment.filters["heat"] = _heat
    return environment.get_template(template).render(**values)


def _heat(share: float) -> Markup:
    stops, colours = [stop for stop, _ in _HEAT], np.array([colour for _, colour in _HEAT])
    red, green, blue = (round(np.interp(share, stops, channel)) for channel in colours.T)
    return Markup(f"background:rgb({red},{green},{blue}){';color:#fff' * (share > 0.56)}")
