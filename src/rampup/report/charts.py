"""Charts: those of a search's report, as inline SVG, and the plot of a run's quality by period."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from rampup.runs.files import replacing
from rampup.runs.results import Measurement, Result
from rampup.tuning.outcome import Outcome, Trial
from rampup.wording import amount, counted, duration, settings_text

PROTOTYPE, WINNER = "#6b7280", "#0b6bcb"
WIDTH = 4.2  # in inches. A chart keeps about its size on a phone, and two fit side by side on a laptop.
PALETTE = (WINNER, "#e08a00", "#1a8a5a", "#a23bb5", "#c2372e", PROTOTYPE)
_PARTS = ("data", "forward", "backward", "communication", "optimizer", "compiled step")
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rampup",
    "text.parse_math": False,  # A metric's name is text, whatever signs it holds.
    "font.family": "sans-serif",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9ebef",
    "legend.frameon": False,
}


def draw_charts(outcome: Outcome) -> dict[str, str]:
    """The charts that there is data for, by name."""
    figures = {}
    with matplotlib.rc_context(STYLE):
        if any(np.isfinite(quality) for each in outcome.reference + outcome.confirmation for _, quality in each.curve):
            figures["quality"] = _quality(outcome)
        measured = [each for each in outcome.probes if each.status == "completed"]
        if len({each.settings["batch_size"] for each in measured}) > 1:
            figures |= _by_batch(measured, outcome.profiles["prototype"], outcome.prototype.batch_size)
        if profiled := {side: each for side, each in outcome.profiles.items() if each.profile}:
            figures["step"] = _step(profiled)
        return {name: as_svg(figure) for name, figure in figures.items()}


def _quality(outcome: Outcome) -> Figure:
    figure = Figure((WIDTH, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, colour, trials in (("Prototype", PROTOTYPE, outcome.reference), ("Winner", WINNER, outcome.confirmation)):
        _curves(axes, [trial for trial in trials if trial.curve], name, colour)
    levels = [trial.valid for trial in outcome.confirmation if np.isfinite(trial.valid)]
    if outcome.target is not None or levels:
        level, label = (np.mean(levels), "Winner's best") if outcome.target is None else (outcome.target, "Target")
        axes.axhline(float(level), color=WINNER, linestyle=":", linewidth=1, label=label)
    axes.set(xscale="log", xlabel="Seconds (log scale)", ylabel=f"Validation {outcome.workload.quality_measure}")
    first, last = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if last < 200 * first else (1,)))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def _curves(axes: Axes, trials: Sequence[Trial], name: str, colour: str) -> None:
    """The mean over seeds at each evaluation, in a band from the lowest seed to the highest."""
    if trials:
        shortest = min(len(trial.curve) for trial in trials)
        seconds, quality = np.array([trial.curve[:shortest] for trial in trials]).T
        times = np.median(seconds, axis=1)
        axes.fill_between(times, quality.min(axis=1), quality.max(axis=1), color=colour, alpha=0.25, linewidth=0)
        axes.vlines(times[-1], quality[-1].min(), quality[-1].max(), color=colour)
        label = f"{name}, {counted(len(trials), 'seed')}"
        axes.plot(times, quality.mean(axis=1), "o-", color=colour, markersize=3, label=label)


def _by_batch(measurements: Sequence[Measurement], prototype: Measurement, prototype_batch: int) -> dict[str, Figure]:
    series: dict[str, dict[int, Measurement]] = {}
    for each in measurements:
        others = {key: value for key, value in each.settings.items() if key != "batch_size"}
        series.setdefault(settings_text(others), {})[each.settings["batch_size"]] = each
    swept = {name: points for name, points in series.items() if len(points) > 1}
    lines = [(name, sorted(points.items()), PALETTE[n % 5]) for n, (name, points) in enumerate(swept.items())]
    figures = {name: Figure((WIDTH, 3 + 0.2 * len(lines)), layout="constrained") for name in ("speed", "memory")}
    speed, memory = (figure.subplots() for figure in figures.values())
    for name, points, colour in [("prototype", [(prototype_batch, prototype)], PROTOTYPE), *lines]:
        sizes = [size for size, _ in points]
        style: Any = {"marker": "o", "markersize": 4, "color": colour, "label": fill(name, 42)}
        speed.plot(sizes, [each.samples_per_second for _, each in points], **style)
        memory.plot(sizes, [each.peak_memory_bytes / 1e9 for _, each in points], **style)
    for axes, label in ((speed, "Samples per second"), (memory, "Peak memory per device, GB")):
        axes.set_xscale("log", base=2)
        axes.set(xlabel="Batch size, over all devices", ylabel=label, ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.xaxis.set_major_locator(LogLocator(base=2, numticks=6))
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.0f}")
    speed.yaxis.set_major_formatter(lambda value, _: amount(value))
    for figure in figures.values():
        figure.legend(loc="outside lower left")
    return figures


def _step(profiles: Mapping[str, Measurement]) -> Figure:
    figure = Figure((WIDTH, 0.8 + 0.55 * len(profiles)), layout="constrained")
    axes = figure.subplots()
    parts = [each.profile.seconds_by_part for each in profiles.values() if each.profile]
    totals = np.array([sum(seconds.values()) for seconds in parts])
    names = [f"{side.capitalize()}\n{_short(total)} a step" for side, total in zip(profiles, totals, strict=True)]
    left = np.zeros(len(parts))
    for part, colour in zip(_PARTS, PALETTE, strict=True):
        if not any(part in seconds for seconds in parts):
            continue
        shares = 100 * np.array([seconds.get(part, 0) for seconds in parts]) / totals
        bars = axes.barh(names, shares, left=left, color=colour, label=part, height=0.7)
        labels = [f"{share:.0f}%" if share >= 12 else "" for share in shares]
        axes.bar_label(bars, labels, label_type="center", color="w")
        left += shares
    axes.set(xlim=(0, 100), xticks=[])
    axes.invert_yaxis()
    axes.grid(False)
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, columnspacing=1, handlelength=1)
    return figure


def _short(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else duration(seconds)


def plot_periods(result: Result, path: Path) -> None:
    """The quality measure beside its baselines, whose names end with its name; and below, how many rows it is of."""
    periods, quality = result.periods, result.quality_measure or ""
    names = [name for name in periods[0].metrics if name == quality or name.endswith(f"_{quality}")]
    with matplotlib.rc_context(STYLE):
        figure = Figure((9, 4.8), layout="constrained")
        scores, rows = figure.subplots(2, sharex=True, height_ratios=(4, 1))
        for name, colour in zip(names, PALETTE, strict=False):
            label = "model" if name == quality else name.removesuffix(f"_{quality}")
            label += f", mean {result.metrics['test'][name]:.3f}" if result.metrics else ""
            style = {"marker": "o" if len(periods) <= 60 else "", "markersize": 3, "linewidth": 1.2}
            values = [each.metrics.get(name) for each in periods]
            scores.plot(values, color=colour, label=label, zorder=2 + (name == quality), **style)
        scores.set(ylabel=f"Test {quality}")
        figure.legend(loc="outside upper center", ncols=len(names))
        rows.bar(range(len(periods)), [each.weights[quality] for each in periods], color=PALETTE[-1])
        rows.set(ylabel="Rows", xlabel="Period", xlim=(-0.6, len(periods) - 0.4))
        rows.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
        rows.xaxis.set_major_formatter(lambda x, _: periods[int(x)].name if 0 <= x < len(periods) else "")
        with replacing(path) as partial:
            figure.savefig(partial, format="png", dpi=130)


def as_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
