"""Sweeps as text."""

from typing import Any

from rich.console import Console

from rampup.bench.comparing import Change
from rampup.bench.results import THROUGHPUT, Row, Sweep, notes_of
from rampup.cli import output
from rampup.wording import amount, duration, memory


def show_plan(console: Console, plan: dict[str, Any]) -> None:
    lines = ((run["name"], *run["preparation"].splitlines(), run["command"]) for run in plan["runs"])
    console.out("\n".join("\n    ".join(each) for each in lines), highlight=False)
    for note in dict.fromkeys(f"{run['benchmark']}: {note}" for run in plan["runs"] for note in run["notes"]):
        console.print(note, style="yellow")
    console.print(f"{len(plan['runs']):,} run(s), {sum(run['repeats'] for run in plan['runs']):,} with their repeats.")


def show_result(console: Console, found: dict[str, Any]) -> None:
    show_sweep(console, Sweep.model_validate(found))
    console.print(f"report.html, sweep.json and sweep.csv are in {output.near(found['out'])}.")


def show_sweep(console: Console, sweep: Sweep) -> None:
    table = output.table("run", "samples/s", "interval", "time", "memory")
    for row in sweep.runs:
        table.add_row(_name(row), *_figures(row))
    console.print(table, soft_wrap=False)
    if synthetic := dict.fromkeys(row.benchmark for row in sweep.runs if "synthetic" in (row.data_label or "")):
        console.print(f"On synthetic data: {', '.join(synthetic)}.")
    for note in notes_of(sweep.runs):
        console.print(note, style="yellow")
    for curve in sweep.curves:
        points = (f"{point.efficiency:.0%} on {point.devices}" for point in curve.points[1:] if point.efficiency)
        console.print(f"Efficiency of {curve.benchmark} {curve.label}, {curve.scaling} scaling: {', '.join(points)}.")


def show_changes(console: Console, first: str, second: str, changes: list[Change]) -> None:
    table = output.table("run", first, second, "ratio", "")
    for change in changes:
        sides = [row and row.median(THROUGHPUT) for row in (change.before, change.after)]
        speeds = [amount(each) if isinstance(each, float) else "" for each in sides]
        table.add_row(_name(change.before), *speeds, f"{change.ratio:.2f}" if change.ratio else "", change.verdict)
    console.print(table, soft_wrap=False)


def _name(row: Row) -> str:
    return f"{row.benchmark} {row.label}"


def _figures(row: Row) -> list[str]:
    speed, step, peak = row.metrics.get(THROUGHPUT), row.median("step_seconds_p50"), row.median("peak_memory_bytes")
    whole = row.median("seconds_to_target") or row.median("wall_seconds")
    whole_text = duration(whole) if whole else ""
    return [
        amount(speed.median) if speed else row.status.replace("_", " "),
        f"{amount(speed.low)} to {amount(speed.high)}" if speed and row.repeats > 1 else "",
        f"{1000 * step:,.2f} ms/step" if step else whole_text,
        memory(peak) if peak else "",
    ]
