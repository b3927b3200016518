"""The charts, drawn without pyplot, so that no window opens and no global state changes."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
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
from robustlit.measures import Estimate
from robustlit.reporting import wording
from robustlit.reporting.tables import end_names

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
Panels = Mapping[str, Mapping[str, Series]]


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


def bars(report: Report, name: str, label: str) -> list[Bar]:
    """One bar for a set, or one for each radius where proof and attack differ in it."""
    measures = ("sample_accuracy", "accuracy", "certified_accuracy", "attacked_accuracy")
    sample, whole, certified, attacked = (
        figure.value if (figure := report.metrics.get(f"{name}/{measure}")) else None for measure in measures
    )
    accuracy = whole if sample is None else sample
    if not wording.two_radii(report) or attacked is None:
        return [Bar(label, accuracy, certified, attacked)] if accuracy is not None else []
    proof, attack = (f"{_short(label, 28)}, {end.lower()}" for end in end_names(report))
    return [Bar(proof, accuracy, certified, None)] * (certified is not None) + [Bar(attack, accuracy, None, attacked)]


def bracket_chart(title: str, rows: Sequence[Bar]) -> Chart | None:
    return Chart(title, 0.85 + 0.42 * len(rows), partial(_draw_bars, rows)) if rows else None


def line_chart(title: str, panels: Panels, *, axis: str, steps: bool = False) -> Chart | None:
    """With ``steps``, a point's value holds only to its left, as a certificate holds only for smaller radii."""
    filled = {name: {label: line for label, line in lines.items() if line} for name, lines in panels.items()}
    filled = {name: lines for name, lines in filled.items() if lines}
    if not filled:
        return None
    return Chart(title, 0.4 + 3 * -(-len(filled) // 3), partial(_draw_panels, filled, axis, steps))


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


def _draw_panels(panels: Panels, axis: str, steps: bool, canvas: Canvas) -> None:
    labels = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    rows = -(-len(panels) // 3)
    columns, handles = -(-len(panels) // rows), {}
    for at, (title, lines) in enumerate(panels.items(), start=1):
        axes = canvas.add_subplot(rows, columns, at)
        for label, line in lines.items():
            handles[label] = _draw_line(axes, line, labels.index(label), steps)
        axes.set(title=_short(title), xlabel=axis)
        axes.set_ylim(bottom=0)
        axes.grid(axis="y")
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=not steps))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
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


def curve(report: Report, name: str) -> Series:
    return [
        (point.radius, point.certified_accuracy)
        for point in report.sets[name].curve
        if len(report.sets[name].curve) > 1
    ]


def history(report: Report, key: str) -> Series:
    if len(report.history) < 2:
        return []
    return [(snapshot.step, snapshot.metrics[key]) for snapshot in report.history if key in snapshot.metrics]


def followed_measures(report: Report) -> dict[str, str]:
    """From the title of each panel over checkpoints to its key within a set."""
    certified, attacked = end_names(report)
    measures = {
        "Accuracy": "accuracy",
        certified: "certified_accuracy",
        attacked: "attacked_accuracy",
        "Incorrect, certified": "confusion/incorrect_certified",
    }
    for scenario in wording.scenarios(report)[:2]:
        measures[f"{scenario}: {certified.lower()}"] = f"group/{scenario}/certified"
        measures[f"{scenario}: {attacked.lower()}"] = f"group/{scenario}/attacked"
    return measures


def report_charts(report: Report) -> dict[str, Chart]:
    """Those of ``brackets``, ``radius`` and ``checkpoints`` that the report has figures for."""
    labels = {name: wording.set_label(report, name) for name in wording.main_sets(report)}
    curves = {label: curve(report, name) for name, label in labels.items() if name in report.sets}
    panels = {
        title: {label: history(report, f"{name}/{measure}") for name, label in labels.items()}
        for title, measure in followed_measures(report).items()
    }
    charts = {
        "brackets": bracket_chart(
            "Brackets", [bar for name, label in labels.items() for bar in bars(report, name, label)]
        ),
        "radius": line_chart("Certified accuracy against radius", {"": curves}, axis="radius", steps=True),
        "checkpoints": line_chart("Over checkpoints", panels, axis="training step"),
    }
    return {name: chart for name, chart in charts.items() if chart}
