"""A sweep as CSV and as a page."""

import csv
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import fill

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from rampup.bench.comparing import Change
from rampup.bench.results import THROUGHPUT, Curve, Row, Sweep
from rampup.report.charts import PALETTE, STYLE, WIDTH, as_svg
from rampup.report.page import template
from rampup.runs.files import write_text
from rampup.runs.tables import inert
from rampup.wording import amount, counted

_MOST_BARS, _MOST_CHARTS = 40, 24
_COLUMNS = ("name", "system", "benchmark", "capability", "devices", "status", "repeats", "message")
_PARTS = ("median", "low", "high")  # of each metric


def write_outputs(sweep: Sweep, folder: Path) -> None:
    write_text(folder / "sweep.csv", as_csv(sweep))
    write_text(folder / "report.html", render(sweep, {}))


def as_csv(sweep: Sweep) -> str:
    params = list(dict.fromkeys(name for row in sweep.runs for name in row.params))
    metrics = list(dict.fromkeys(name for row in sweep.runs for name in row.metrics))
    heading = [*_COLUMNS, *(f"param.{name}" for name in params)]
    lines: list[list[object]] = [[*heading, *(f"{name}.{part}" for name in metrics for part in _PARTS)]]
    for row in sweep.runs:
        figures = (getattr(row.metrics.get(name), part, None) for name in metrics for part in _PARTS)
        lines.append([*(getattr(row, name) for name in _COLUMNS), *map(row.params.get, params), *figures])
    csv.writer(text := io.StringIO()).writerows([list(map(inert, line)) for line in lines])
    return text.getvalue()


def render(sweep: Sweep, comparisons: Mapping[str, Sequence[Change]]) -> str:
    sections: dict[str, list[Row]] = {}
    for row in sweep.runs:
        sections.setdefault(row.benchmark, []).append(row)
    charts = {}
    with matplotlib.rc_context(STYLE):
        for name, rows in list(sections.items())[:_MOST_CHARTS]:
            curves = [each for each in sweep.curves if each.benchmark == name]
            charts[name] = [Markup(as_svg(figure)) for figure in (_bars(rows), *_curves(curves)) if figure]
    rankings = {name: _by_speed(rows) for name, rows in sections.items()}
    machines = {f"{row.system} {row.machine.device}": row for row in sorted(sweep.runs, key=_detail) if row.machine}
    headline, next_step = _lead(sweep, [change for changes in comparisons.values() for change in changes])
    return template("sweep.html").render(
        sweep=sweep,
        headline=headline,
        next_step=next_step,
        comparisons=comparisons,
        sections=sections,
        fastest={name: ranked[-1] for name, ranked in rankings.items() if len(ranked) > 1},
        charts=charts,
        machines=machines.values(),
    )


def _lead(sweep: Sweep, changes: list[Change]) -> tuple[str, str]:
    """Gives the page's headline and the next step."""
    if worse := {change.before.name for change in changes if change.is_worse}:
        step = "The table lists those first. For a workload, `rampup profile` shows where a step's time goes."
        return f"{counted(len(worse), 'run')} became slower or broke", step
    if doubtful := {change.before.name for change in changes if change.may_be_slower}:
        return f"{counted(len(doubtful), 'run')} may have become slower", "To find out, measure with more `repeats`."
    if changes:
        return "No run became slower", ""
    statuses = Counter(row.status for row in sweep.runs)
    headline = f"{statuses['completed']:,} of {counted(len(sweep.runs), 'run')} completed"
    if statuses.keys() & {"failed", "timed_out", "out_of_memory"}:
        return headline, "Mend the causes, which are in red below. Then repeat the command with `--retry-failed`."
    return headline, "Repeat the command to measure the rest." if statuses["pending"] else ""


def _by_speed(rows: list[Row]) -> list[Row]:
    """Those that have a throughput, with the fastest last."""
    measured = [row for row in rows if THROUGHPUT in row.metrics]
    return sorted(measured, key=lambda row: row.metrics[THROUGHPUT].median)


def _detail(row: Row) -> int:
    """A workload's run knows more of the machine's software than a command's."""
    return len(row.machine.versions) if row.machine else 0


def _bars(rows: list[Row]) -> Figure | None:
    rows = _by_speed(rows)[-_MOST_BARS:]
    if len(rows) < 2:
        return None
    speeds = [row.metrics[THROUGHPUT] for row in rows]
    figure = Figure((WIDTH, 0.7 + 0.45 * len(rows)), layout="constrained")
    axes, kinds = figure.subplots(), sorted({row.capability for row in rows})
    errors = [[each.median - each.low for each in speeds], [each.high - each.median for each in speeds]]
    colours = [PALETTE[kinds.index(row.capability)] for row in rows]
    axes.barh(range(len(rows)), [each.median for each in speeds], xerr=errors, color=colours, height=0.4)
    for place, row in enumerate(rows):
        axes.annotate(row.label[:56], (0, place + 0.2), (4, 3), textcoords="offset points", fontsize=9, in_layout=False)
    axes.set(xlabel="Samples per second", yticks=[], ylim=(-0.4, len(rows) - 0.3))
    axes.locator_params("x", nbins=5)
    axes.xaxis.set_major_formatter(lambda value, _: amount(value))
    axes.grid(False, axis="y")
    return figure


def _curves(curves: list[Curve]) -> list[Figure]:
    if not curves:
        return []
    figures = [Figure((WIDTH, 3.2 + 0.2 * len(curves[: len(PALETTE)])), layout="constrained") for _ in range(2)]
    speed, efficiency = (figure.add_subplot() for figure in figures)
    for curve, colour in zip(curves, PALETTE, strict=False):
        measured = [point for point in curve.points if point.samples_per_second]
        counts, projected = [point.devices for point in measured], [point for point in curve.points if point.projected]
        label = fill(curve.label[:84], 42)
        speed.plot(counts, [point.samples_per_second or 0 for point in measured], "o-", color=colour, label=label)
        speed.plot(
            [point.devices for point in projected], [point.projected or 0 for point in projected], ":", color=colour
        )
        efficiency.plot(counts, [100 * (point.efficiency or 0) for point in measured], "o-", color=colour, label=label)
    if any(point.projected for curve in curves for point in curve.points):
        speed.plot([], [], ":", color=PALETTE[-1], label="Projected, not measured")
    speed.set(ylabel="Samples per second", ylim=(0, None))
    speed.yaxis.set_major_formatter(lambda value, _: amount(value))
    efficiency.set(ylabel="% of a perfect speed-up", ylim=(0, max(105, efficiency.get_ylim()[1])))
    for axes in (speed, efficiency):
        axes.set_xscale("log", base=2)
        axes.set_xlabel(
            "Devices, each with a whole batch" if curves[0].scaling == "weak" else "Devices, sharing one batch"
        )
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    for figure in figures:
        figure.legend(loc="outside lower left")
    return figures
