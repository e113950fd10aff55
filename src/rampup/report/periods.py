"""The plot of a run's quality by period."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from rampup.report.charts import PALETTE, STYLE
from rampup.runs.files import replacing
from rampup.runs.results import Result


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
            scores.plot(
                [each.metrics.get(name) for each in periods],
                color=colour,
                label=label,
                zorder=2 + (name == quality),
                **style,
            )
        scores.set(ylabel=f"Test {quality}")
        figure.legend(loc="outside upper center", ncols=len(names))
        rows.bar(range(len(periods)), [each.weights[quality] for each in periods], color=PALETTE[-1])
        rows.set(ylabel="Rows", xlabel="Period", xlim=(-0.6, len(periods) - 0.4))
        rows.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
        rows.xaxis.set_major_formatter(
            FuncFormatter(lambda x, _: periods[int(x)].name if 0 <= x < len(periods) else "")
        )
        with replacing(path) as partial:
            figure.savefig(partial, format="png", dpi=130)
