"""`profile` and `recipe`, which come before and after a search."""

from pathlib import Path
from typing import Annotated, Any, Literal

from rich.console import Console
from typer import Argument, Context, Option, Typer

import rampup
from rampup.cli import options, output
from rampup.wording import amount, memory

app = Typer()

_OPERATORS_SHOWN = 8


@app.command(epilog="Example: `rampup profile model.py --batch-size 256`")
def profile(
    context: Context,
    workload: options.Workload,
    data: options.Data = None,
    recipe: options.RecipeName = "prototype",
    devices: Annotated[int | None, Option(help="GPUs, or processes on a CPU. The default is the recipe's.")] = None,
    nodes: options.Nodes = None,
    batch_size: options.BatchSize = None,
    optimizer: options.Optimizer = None,
    precision: options.Precision = None,
    assignments: options.Set = None,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Show where a step's time goes and what would help, and write a trace for Perfetto."""
    output.show(rampup.profile(**options.arguments(rampup.profile, context.params)), _show_profile, as_json)


@app.command(epilog="Example: `rampup recipe search --for lightning`")
def recipe(
    search: Annotated[Path, Argument(help="The folder of a finished search.", show_default=False)],
    framework: Annotated[
        Literal["torch", "lightning", "trainer", "keras", "optax"] | None,
        Option("--for", help="Your framework. The default is torch, or optax for JAX.", show_default=False),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Print a search's winner as a few lines for your own code."""
    from rampup.api.recipe import winner_as_code

    found = winner_as_code(search, framework)
    output.show(found, lambda console, found: console.print(found["code"], end=""), as_json)
    output.say(found["remark"])


def _show_profile(console: Console, found: dict[str, Any]) -> None:
    measured, timeline = found["measurement"], found["timeline"]
    parts = measured["profile"]["seconds_by_part"]
    if found["data_label"]:
        console.print(f"Data: {found['data_label']}.")
    console.print(
        f"{amount(measured['samples_per_second'])} samples/s at batch {found['recipe']['batch_size']:,}, on "
        f"{found['world_size']} x {found['machine']['device']}, with a peak of "
        f"{memory(measured['peak_memory_bytes'])}. That is {found['matmul_share']:.1%} of the matrix-multiply rate.\n"
    )
    overlapping = {"copies": timeline["copies_seconds"], "all-reduce": timeline["collectives_seconds"]}
    overlapping = {f"{name}, beside the above": seconds for name, seconds in overlapping.items() if seconds}
    no_copies = {} if found["machine"]["gpus"] else {"copies": 0}
    console.print(_shares("part of a step", {"data": 0} | no_copies | parts | overlapping, sum(parts.values())))
    heaviest = sorted(timeline["operators"].items(), key=lambda each: -each[1])[:_OPERATORS_SHOWN]
    console.print()
    console.print(_shares("heaviest operators", dict(heaviest), sum(timeline["operators"].values())))
    console.print("\nWhat would help:")
    for step in found["advice"]:
        console.print(f"- {step}")
    console.print(f"\nOpen {output.near(found['trace'])} at ui.perfetto.dev for the timeline.")


def _shares(heading: str, seconds: dict[str, float], whole: float) -> Any:
    shown = output.table(heading, "ms a step", "share")
    for name, each in seconds.items():
        shown.add_row(name, f"{1000 * each:.3g}", f"{each / whole:.0%}")
    return shown
