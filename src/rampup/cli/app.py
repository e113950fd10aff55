"""The commands. They exit with 0 when done, 1 when the run failed, and 2 for bad input."""

import io
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

import rampup
from rampup.cli import bench, jobs, machines, models, options, output, scripts, submit, tuning
from rampup.cli import data as data_commands
from rampup.errors import InputError, RunError

app = Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown")
app.add_typer(tuning.app)
app.add_typer(models.app)
app.add_typer(submit.app)
app.add_typer(machines.app)
app.add_typer(bench.app)
app.add_typer(jobs.app, name="jobs")
app.add_typer(data_commands.app, name="data")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"rampup {version('rampup')}")
        raise Exit


@app.callback(epilog="Example: `rampup scale ncf --margin 2%`")
def _rampup(
    _: Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Make a training prototype many times faster, and show that its quality held."""


@app.command(epilog="Example: `rampup scale ncf --data ml-1m --ladder`")
def scale(
    context: Context,
    workload: options.Workload,
    more_words: Annotated[list[str] | None, Argument(hidden=True)] = None,
    data: options.Data = None,
    devices: Annotated[
        int | None, Option(help="The most devices to use. The default is all GPUs, or one process on a CPU.")
    ] = None,
    nodes: Annotated[int | None, Option(help="The most nodes to use. The default is all of the Slurm job's.")] = None,
    margin: Annotated[
        str | None,
        Option(help="The loss of quality to accept, relative (1%) or absolute (0.005). The default is the workload's."),
    ] = None,
    budget: Annotated[str | None, Option(help="The wall time for everything, such as 30m or 2h.")] = None,
    target: Annotated[float | None, Option(help="Reach this quality, and do not run the prototype.")] = None,
    reference: Annotated[
        list[Path] | None, Option(metavar="RUN...", help="Finished train runs of the prototype, in place of new ones.")
    ] = None,
    ladder: Annotated[
        bool, Option("--ladder", help="Also measure what each technique is worth. It comes on top of the budget.")
    ] = False,
    quick: Annotated[
        bool, Option("--quick", help="Look only for cheaper steps with the same result. It takes minutes.")
    ] = False,
    candidate: Annotated[Path | None, Option(metavar="FILE", help="Judge this recipe, in place of a search.")] = None,
    valid: scripts.Valid = None,
    test: scripts.Test = None,
    lower_is_better: scripts.LowerIsBetter = False,
    timeout: scripts.Timeout = None,
    recipe: Annotated[str, Option(help="The prototype: the workload's own, or a YAML file.")] = "prototype",
    batch_size: options.BatchSize = None,
    lr: options.Lr = None,
    optimizer: options.Optimizer = None,
    epochs: options.Epochs = None,
    precision: options.Precision = None,
    assignments: options.Set = None,
    seed: options.Seed = 0,
    out: options.Out = None,
    resume: options.Resume = False,
    same_code: options.SameCode = False,
    init_from: options.InitFrom = None,
    dry_run: options.DryRun = False,
    track: options.Track = None,
    as_json: options.Json = False,
) -> None:
    """Find the fastest recipe that keeps the prototype's quality, and confirm it on fresh seeds.

    For a script that stays as it is, give --valid, and after `--` its command with marks such as `{lr=0.001}`.
    """
    if valid is not None:
        outcome = rampup.scale_command(**scripts.arguments(context.params))
        output.show(outcome, scripts.show_plan if dry_run else output.show_scaling, as_json)
    else:
        outcome = rampup.scale(**options.arguments(rampup.scale, scripts.for_a_workload(context.params)))
        output.show(outcome, output.show_plan if dry_run else output.show_scaling, as_json)
    if not outcome.get("learns", True):
        raise Exit(1)


@app.command(epilog="Example: `rampup train ncf --recipe fast --devices 2`")
def train(
    context: Context,
    workload: options.Workload,
    data: options.Data = None,
    recipe: options.RecipeName = "prototype",
    devices: Annotated[int | None, Option(help="GPUs, or processes on a CPU. The default is the recipe's.")] = None,
    nodes: options.Nodes = None,
    target: Annotated[float | None, Option(help="Stop when validation reaches this quality.")] = None,
    batch_size: options.BatchSize = None,
    lr: options.Lr = None,
    optimizer: options.Optimizer = None,
    epochs: options.Epochs = None,
    precision: options.Precision = None,
    assignments: options.Set = None,
    seed: options.Seed = 0,
    out: options.Out = None,
    resume: options.Resume = False,
    same_code: options.SameCode = False,
    init_from: options.InitFrom = None,
    mirror_to: Annotated[
        str | None, Option(metavar="URL", help="Keep the checkpoints in s3:// or gs:// too. --resume fetches them.")
    ] = None,
    dry_run: options.DryRun = False,
    track: options.Track = None,
    as_json: options.Json = False,
) -> None:
    """Train with one recipe."""
    result = rampup.train(**options.arguments(rampup.train, context.params))
    if not output.speaks():
        return
    output.show(result, output.show_plan if dry_run else output.show_training, as_json)
    if result["status"] == "interrupted":
        output.say(f"To go on, repeat the command with\n  --resume --out {shlex.quote(result['out'])}")
        raise Exit(1)
    if result["status"] not in ("completed", "dry_run"):
        raise RunError(f"The run {result['status']}.")


@app.command(epilog="Example: `rampup check model.py --devices 4`")
def check(
    context: Context,
    workload: options.Workload,
    devices: Annotated[int, Option(help="GPUs, or processes on a CPU.")] = 2,
    nodes: options.Nodes = None,
    data: options.Data = None,
    recipe: options.RecipeName = "prototype",
    batch_size: options.BatchSize = None,
    lr: options.Lr = None,
    optimizer: options.Optimizer = None,
    epochs: options.Epochs = None,
    precision: options.Precision = None,
    assignments: options.Set = None,
    seed: options.Seed = 0,
    out: options.Out = None,
    init_from: options.InitFrom = None,
    track: options.Track = None,
    as_json: options.Json = False,
) -> None:
    """Before a big job, show that several ranks train as one process does."""
    result = rampup.check(**options.arguments(rampup.check, context.params))
    output.show(result, output.show_check, as_json)
    if result["status"] != "passed":
        raise RunError(
            "The ranks do not train as one process does. Look for rows that depend on the rest of their batch "
            "(in-batch negatives, a batch mean, mixup), and for random draws in the model or the loss, which belong "
            "in `transform`."
        )


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the terminal's encoding lacks
    try:
        app(prog_name="rampup")
    except (InputError, RunError) as error:
        if not getattr(error, "silent", False):
            output.error(error)
        status = 2 if isinstance(error, InputError) else 1
        if "torch" in sys.modules:  # This process was a rank. An orderly exit could wait for ever on the others.
            sys.stdout.flush()
            os._exit(status)
        sys.exit(status)
