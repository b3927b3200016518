"""The charts, drawn without pyplot, so that no window opens and no global state changes."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from robustlit.evaluation.report import Report
from robustlit.measures import MEASURES, Estimate, Measure
from robustlit.reporting import wording
from robustlit.reporting.tables import BRACKET, group_keys

WIDTH = 11
MAX_LABEL = 44
PROVED, UNDECIDED, BROKEN, WRONG, UNKNOWN = "#0f766e", "#99d5cc", "#f0a94b", "#e6e9ee", "#9aa7b8"
_SEGMENTS = {
    PROVED: "proved",
    UNDECIDED: "neither proved nor broken",
    BROKEN: "broken by attack",
    UNKNOWN: "correct, with no proof",
    WRONG: "wrong",
}
_LINES = ("#0f766e", "#d9822b", "#4f5fc4", "#c2415d", "#7a8a2e", "#2b9bd0", "#8a5a44", "#64748b")
_STYLE = {
    "text.parse_math": False,
    # Text stays text, so the browser finds glyphs for any script.
    "svg.fonttype": "none",
    "svg.hashsalt": "robustlit",
    "font.sans-serif": ["Inter", "Segoe UI", "Helvetica Neue", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "text.color": "#1c2430",
    "axes.edgecolor": "#c9d0d9",
    "axes.labelcolor": "#5b6675",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.axisbelow": True,
    "grid.color": "#eceff3",
    "xtick.color": "#5b6675",
    "ytick.color": "#5b6675",
    "legend.frameon": False,
}

Series = Sequence[tuple[float, Estimate]]
Subjects = Mapping[str, tuple[Report, str]]
"""From the label of each line or bar to the report and the set that it shows."""


class Panel(NamedTuple):
    title: str
    measure: Measure
    lines: Mapping[str, Series]


@dataclass(frozen=True)
class Chart:
    title: str
    height: float
    draw: Callable[[Canvas], None]

    def render(self, kind: str) -> bytes:
        """As ``svg`` or ``png``."""
        file = io.BytesIO()
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="Glyph .* missing|Matplotlib currently does not support")
            canvas = Canvas(figsize=(WIDTH, self.height), layout="constrained")
            self.draw(canvas)
            canvas.savefig(file, format=kind, metadata={"Date": None} if kind == "svg" else None)
        return file.getvalue()

    @property
    def uri(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.render("svg")).decode()


class Bar(NamedTuple):
    """Figures of one sample at one radius."""

    label: str
    accuracy: float | None
    certified: float | None
    attacked: float | None


def _bars(report: Report, name: str, label: str) -> list[Bar]:
    """One bar for a set, or one for each radius where proof and attack differ in it."""
    measures = ("sample_accuracy", "accuracy", "certified_accuracy", "attacked_accuracy")
    sample, whole, certified, attacked = (
        figure.value if (figure := report.metrics.get(f"{name}/{measure}")) else None for measure in measures
    )
    accuracy = whole if sample is None else sample
    if not wording.two_radii(report) or attacked is None:
        return [Bar(label, accuracy, certified, attacked)] if accuracy is not None else []
    proof, attack = (
        f"{_short(label, 28)}, {end.lower()}" for end in wording.headings(report, ["certified", "attacked"])
    )
    return [Bar(proof, accuracy, certified, None)] * (certified is not None) + [Bar(attack, accuracy, None, attacked)]


def report_charts(report: Report) -> dict[str, Chart]:
    return charts_of({wording.set_label(report, name): (report, name) for name in wording.main_sets(report)})


def charts_of(subjects: Subjects) -> dict[str, Chart]:
    """Those of ``brackets``, ``radius`` and ``checkpoints`` that there are figures for. All share one threat model."""
    bars = [bar for label, (report, name) in subjects.items() for bar in _bars(report, name, label)]
    curves = {
        label: [(point.radius, point.certified_accuracy) for point in report.sets[name].curve]
        for label, (report, name) in subjects.items()
        if name in report.sets and len(report.sets[name].curve) > 1
    }
    found = {
        "brackets": Chart("Brackets", 0.85 + 0.42 * len(bars), partial(_draw_bars, bars)) if bars else None,
        "radius": _line_chart(
            "Certified accuracy against radius", [Panel("", MEASURES["certified"], curves)], "radius"
        ),
        "checkpoints": _line_chart("Over checkpoints", list(_histories(subjects)), "training step"),
    }
    return {name: chart for name, chart in found.items() if chart}


def _histories(subjects: Subjects) -> Iterator[Panel]:
    for first, _ in list(subjects.values())[:1]:
        keys = dict.fromkeys([*BRACKET, "confusion/incorrect_certified", *first.measures], "")
        keys |= {key: scenario for scenario in wording.scenarios(first)[:2] for key in group_keys(scenario)[:2]}
        for (key, scenario), title in zip(keys.items(), wording.headings(first, keys), strict=True):
            lines = {
                label: [(at.step, figure) for at in report.history if (figure := at.metrics.get(f"{name}/{key}"))]
                for label, (report, name) in subjects.items()
                if len(report.history) > 1 and report.measure(key) == first.measure(key)
            }
            filled = {label: line for label, line in lines.items() if line}
            yield Panel(f"{scenario}: {title.lower()}" if scenario else title, first.measure(key), filled)


def _line_chart(title: str, panels: Sequence[Panel], axis: str) -> Chart | None:
    filled = [panel for panel in panels if panel.lines]
    return Chart(title, 0.4 + 3 * -(-len(filled) // 3), partial(_draw_panels, filled, axis)) if filled else None


def _short(text: str, length: int = MAX_LABEL) -> str:
    """Shortened in the middle, since "(generated)" comes last."""
    text = wording.plain(text)
    return text if len(text) <= length else f"{text[: length - 15]}\N{HORIZONTAL ELLIPSIS}{text[-14:]}"


def _draw_bars(rows: Sequence[Bar], canvas: Canvas) -> None:
    axes = canvas.subplots()
    used: set[str] = set()
    for at, bar in enumerate(rows):
        layers = [
            (1.0, WRONG),
            (bar.accuracy, UNKNOWN if bar.attacked is None else BROKEN),
            (bar.attacked, UNDECIDED),
            (bar.certified, PROVED),
        ]
        values, colours = zip(*((value, colour) for value, colour in layers if value is not None), strict=True)
        axes.barh(at, values, height=0.62, color=colours)
        used.update(colours)
        ends = [(bar.certified, True), (bar.attacked, False)]
        texts = [wording.percent(value, down=down) for value, down in ends if value is not None]
        axes.text(1.015, at, " to ".join(texts) or wording.percent(bar.accuracy or 0), va="center", weight="bold")
    axes.set_yticks(range(len(rows)), [_short(bar.label, 52) for bar in rows], color="#1c2430")
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    handles = [Patch(color=colour, label=label) for colour, label in _SEGMENTS.items() if colour in used]
    canvas.legend(handles=handles, loc="outside lower center", ncols=len(handles), handlelength=1)


def _draw_panels(panels: Sequence[Panel], axis: str, canvas: Canvas) -> None:
    # Against the radius, a point's value holds only to its left, as a certificate holds only for smaller radii.
    steps = axis == "radius"
    labels = list(dict.fromkeys(label for panel in panels for label in panel.lines))
    rows = -(-len(panels) // 3)
    columns, handles = -(-len(panels) // rows), {}
    for at, (title, measure, lines) in enumerate(panels, start=1):
        axes = canvas.add_subplot(rows, columns, at)
        for label, line in lines.items():
            handles[label] = _draw_line(axes, line, labels.index(label), steps)
        axes.set(title=_short(title), xlabel=axis)
        axes.grid(axis="y")
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=not steps))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        if measure.format in ("percent", "proved"):
            axes.set_ylim(bottom=0)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    canvas.legend(list(handles.values()), list(map(_short, handles)), loc="outside lower center", ncols=4)


def _draw_line(axes: Axes, line: Series, number: int, steps: bool) -> Line2D:
    points = sorted(line, key=lambda point: point[0])
    xs, colour = [x for x, _ in points], _LINES[number % len(_LINES)]
    lows, highs = zip(*(figure.interval or (figure.value,) * 2 for _, figure in points), strict=True)
    axes.fill_between(xs, lows, highs, color=colour, alpha=0.12, linewidth=0, step="pre" if steps else None)
    return axes.plot(
        xs,
        [figure.value for _, figure in points],
        color=colour,
        linestyle=("-", "--", ":")[number // len(_LINES) % 3],
        marker="o" if len(xs) <= 30 else "",
        markersize=3.5,
        drawstyle="steps-pre" if steps else "default",
    )[0]
