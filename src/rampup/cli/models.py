"""`workloads`, `predict` and `export`."""

import json
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Context, Option, Typer

import rampup
from rampup.cli import options, output
from rampup.errors import unknown
from rampup.extras import install_command

app = Typer()

Run = Annotated[Path, Argument(help="The folder of a finished run.", show_default=False)]
Workload = Annotated[str | None, Option(metavar="FILE", help="Where the run's workload is now, if it has moved.")]


@app.command(epilog="Example: `rampup workloads ssd`")
def workloads(
    name: Annotated[str | None, Argument(help="Show only this one.", show_default=False)] = None,
    as_json: options.Json = False,
) -> None:
    """List the built-in and installed workloads, with their options and the extras that they lack."""
    from rampup.engine.listing import registered_workloads

    found = registered_workloads()
    if name and not (chosen := [each for each in found if each["name"] == name]):
        raise unknown("workload", name, (each["name"] for each in found))
    listed = json.loads(json.dumps(chosen if name else found, default=str))
    output.show({"workloads": listed}, _show_workloads, as_json)


@app.command(epilog="Example: `rampup predict runs/first --data new.parquet --out scores.csv`")
def predict(
    context: Context,
    run: Run,
    data: Annotated[str | None, Option(help="The rows. The default is the test rows, or all users.")] = None,
    out: Annotated[Path | None, Option(help="A .parquet, .jsonl or .csv file. The default is in RUN.")] = None,
    devices: Annotated[int | None, Option(help="GPUs, or processes on a CPU.")] = None,
    nodes: options.Nodes = None,
    batch_size: Annotated[int | None, Option(help="The global batch. The default is that of evaluation.")] = None,
    top_k: Annotated[int | None, Option(help="For a recommender or a classifier, how many to give.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="An option of the workload, or workers.")
    ] = None,
    workload: Workload = None,
    same_code: options.SameCode = False,
    as_json: options.Json = False,
) -> None:
    """Write a prediction for every row, in order."""
    predicted = rampup.predict(**options.arguments(rampup.predict, context.params))
    output.show(predicted, _show_predictions, as_json)


@app.command(epilog="Example: `rampup export runs/first --format onnx --out served`")
def export(
    run: Run,
    formats: Annotated[
        list[str] | None,
        Option("--format", help="onnx, torch, triton, tensorrt or jax. By default, all but tensorrt."),
    ] = None,
    out: Annotated[Path | None, Option(help="A new folder. The default is RUN/export.")] = None,
    workload: Workload = None,
    same_code: options.SameCode = False,
    as_json: options.Json = False,
) -> None:
    """Write a trained model for ONNX Runtime, torch.export, Triton or jax.export, and check its answers."""
    exported = rampup.export(run, formats=formats or (), out=out, workload=workload, same_code=same_code)
    output.show(exported, _show_exported, as_json)


def _show_workloads(console: Console, found: dict[str, Any]) -> None:
    table = output.table("workload", "", justify="left")
    for each in found["workloads"]:
        defaults = " ".join(name if value is None else f"{name}={value}" for name, value in each["options"].items())
        lines = [each["about"], defaults and f"Options: {defaults}", each["error"] and f"Broken: {each['error']}"]
        needs = each["missing_extras"] and f"Needs: {install_command(each['missing_extras'])}"
        table.add_row(each["name"], "\n".join(filter(None, [*lines, needs])))
    console.print(table, soft_wrap=False)


def _show_predictions(console: Console, found: dict[str, Any]) -> None:
    console.print(f"Predicted {found['rows']:,} row(s) of {found['origin']}, as {', '.join(found['columns'])}.")
    console.print(f"They are in {output.near(found['out'])}.")


def _show_exported(console: Console, found: dict[str, Any]) -> None:
    table = output.table("", "name", "type", "shape", justify="left")
    for side in ("input", "output"):
        for port in found[f"{side}s"]:
            sizes = ("any" if size is None else str(size) for size in port["shape"][1:])
            table.add_row(side, port["name"], port["type"], " x ".join(["batch", *sizes]))
    console.print(table)
    differences = " and ".join(f"{name} within {value:.0e}" for name, value in found["differences"].items())
    console.print(f"On a few batches, the model's outputs are matched by {differences} of their largest value.")
    console.print(f"{output.near(found['out'])} has {', '.join(found['files'])}.")
