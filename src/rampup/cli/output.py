"""Results as text."""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from rich.console import Console
from rich.table import Table

from rampup.wording import amount, duration, memory, score, setting, settings_text
from rampup.world import World


def console(stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    console(stderr=True).print(text)


def error(message: object) -> None:
    console(stderr=True).print(f"Error: {message}", style="red")


def speaks() -> bool:
    """Of the processes that a launcher started with one command, only the first does."""
    return World.launched().rank == 0


def show(result: dict[str, Any], as_text: Callable[[Console, dict[str, Any]], None], as_json: bool) -> None:
    if not speaks():
        return
    as_text(console(stderr=as_json), result)
    if as_json:
        print(json.dumps(result))


def show_plan(console: Console, plan: dict[str, Any]) -> None:
    from rampup.recipe import Recipe
    from rampup.recipe.scaling import explain_rate

    recipe = Recipe(**plan["recipe"])
    if plan["data_label"]:
        console.print(f"Data: {plan['data_label']}.")
    console.print(f"Rows: {', '.join(f'{count:,} {split}' for split, count in plan['rows'].items())}.")
    console.print(f"Model: {plan['parameters']:,} parameters, on {plan['machine']['device']}.")
    console.print(f"Recipe: {settings_text(recipe.model_dump(exclude={'command_choices'}))}")
    for member in ("optimizer", "schedule"):
        if plan[f"own_{member}"]:
            console.print(f"The workload brings its own {member}.")
    if rule := explain_rate(recipe):
        console.print(rule)
    for note in plan["notes"]:
        console.print(note)
    if expected := plan.get("expected_seconds"):
        stages = ", ".join(f"{stage} {duration(seconds)}" for stage, seconds in expected.items())
        console.print(f"Expect about {duration(sum(expected.values()))} in all: {stages}.")
    first = f" in the first of {plan['periods']:,} periods" if plan["periods"] else ""
    console.print(f"A run takes {plan['steps']:,} steps{first}. This was a dry run, so nothing was trained or stored.")


def show_training(console: Console, result: dict[str, Any]) -> None:
    if metrics := result["metrics"]:
        periods = len(result["periods"])
        headings = (f"{periods:,} period(s)", "mean", "weighted by rows") if periods else ("best checkpoint", *metrics)
        shown = table(*headings)
        for name in next(iter(metrics.values())):
            shown.add_row(name, *(score(scores.get(name)) for scores in metrics.values()))
        console.print(shown)
    skipped = f" ({result['skipped_steps']:,} skipped)" if result["skipped_steps"] else ""
    console.print(
        f"{result['steps']:,} steps{skipped} in {duration(result['seconds'])}, at "
        f"{amount(result['samples_per_second'])} samples/s and a peak of {memory(result['peak_memory_bytes'])}."
    )
    if result["stopped_by"] == "max_steps":
        console.print("It stopped at max_steps, before the end of its schedule. --resume with more continues it.")
    if result["stopped_by"] == "patience":
        console.print(f"It stopped early, after {result['recipe']['patience']} evaluation(s) without improvement.")
    if result["stopped_by"] == "after_validation":
        console.print("It stopped early, as the workload's after_validation asked.")
    for warning in result["warnings"]:
        console.print(f"Warning: {warning}", style="yellow")
    plot = ", with a plot in periods.png" if result["periods"] else ""
    console.print(f"The run is in {near(result['out'])}{plot}.")


def show_check(console: Console, result: dict[str, Any]) -> None:
    shown = table(f"{result['world_size']} ranks against 1", "relative difference", "allowed", "")
    for each in result["differences"]:
        difference = each["difference"]
        agrees = difference is not None and difference <= each["tolerance"]
        size = "n/a" if difference is None else f"{difference:.1e}" if difference else "0"
        shown.add_row(each["what"], size, f"{each['tolerance']:g}", "ok" if agrees else "DIFFERS")
    console.print(shown)
    if result["status"] == "passed":
        console.print(f"Passed: over {result['steps']} steps, {result['world_size']} ranks train as one process does.")


def show_scaling(console: Console, outcome: dict[str, Any]) -> None:
    folder, repaid = near(outcome["out"]), outcome["runs_to_repay"]
    console.print(f"\n{outcome['verdict']}: {outcome['summary']}", style="bold")
    for warning in outcome["warnings"]:
        console.print(f"Warning: {warning}", style="yellow")
    searching, whole = outcome["search_seconds"], duration(sum(outcome["seconds"].values()))
    took = f"The search took {duration(searching)}, and everything {whole}" if searching else f"It took {whole}"
    console.print(took + (f", which {repaid:,} runs repay." if repaid else "."))
    console.print(f"Report: {folder / 'report.html'}")
    for step in outcome["advice"]:
        console.print(f"Next: {step}")
    if outcome["winner_command"]:
        console.print(f"To use it, run\n  {outcome['winner_command']}")
    elif repaid or outcome["verdict"] == "same_result":
        console.print(f"To use it, give `rampup train` the same workload and --recipe {folder / 'recipe.yaml'}")
        console.print(
            f"For your own code: rampup recipe {shlex.quote(str(folder))} --for torch|lightning|trainer|keras|optax"
        )


def show_finished(console: Console, found: dict[str, Any]) -> None:
    """Shows the trainings side by side, and then each search."""
    trainings = [run for run in found["runs"] if run["kind"] == "train"]
    if trainings:
        console.print(_side_by_side(trainings), soft_wrap=False)
    for label in dict.fromkeys(run["data_label"] for run in trainings if run["data_label"]):
        console.print(f"Data: {label}.")
    for run in found["runs"]:
        if run["kind"] == "scale":
            show_scaling(console, run)


def _side_by_side(runs: list[dict[str, Any]]) -> Table:
    """Makes a table of the settings in which the runs differ, their scores and their speed."""
    shown = table("", *(str(near(run["out"])) for run in runs))
    for key in runs[0]["recipe"]:
        values = [setting(run["recipe"][key]) for run in runs]
        if len(set(values)) > 1:
            shown.add_row(key, *values)
    scored = [(split, name) for run in runs for split, metrics in run["metrics"].items() for name in metrics]
    for split, name in dict.fromkeys(scored):
        shown.add_row(f"{split} {name}", *(score(run["metrics"].get(split, {}).get(name)) for run in runs))
    shown.add_row("time", *(duration(run["seconds"]) for run in runs))
    shown.add_row("samples/s", *(amount(run["samples_per_second"]) for run in runs))
    shown.add_row("status", *(run["status"] for run in runs))
    return shown


def table(first: str, *others: str, justify: Literal["left", "right"] = "right") -> Table:
    made = Table(first, box=None, pad_edge=False)
    for heading in others:
        made.add_column(heading, justify=justify, overflow="fold")
    return made


def near(path: str) -> Path:
    return Path(path).relative_to(Path.cwd()) if Path(path).is_relative_to(Path.cwd()) else Path(path)
