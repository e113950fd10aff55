"""`rampup submit`."""

import dataclasses
import inspect
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Context, Option, Typer

import rampup
from rampup.cli import options, output, scripts
from rampup.cli.jobs import followed
from rampup.errors import InputError, RunError

if TYPE_CHECKING:
    from rampup.launch.slurm.submit import Submission

app = Typer()

_VERBS = ("train", "scale", "run", "doctor")
_OWN_FLAGS = ("sbatch", "no_load", "dry_run", "wait", "as_json")  # The others are named as in a `Submission`.


def _in(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, show_default=False, **settings)


@app.command(epilog="Example: `rampup submit --site jureca --nodes 2 --time 2h -- train model.py`")
def submit(
    context: Context,
    words: Annotated[
        list[str],
        Argument(
            metavar="-- train|scale|run|doctor ...", help="The job's command, with its usual flags.", show_default=False
        ),
    ],
    site: Annotated[str, Option(help="A built-in site such as jureca, or a TOML file.")] = "slurm",
    nodes: Annotated[int | None, _in("Resources", "The number of nodes. The default is 1.", min=1)] = None,
    devices: Annotated[
        int | None, _in("Resources", "Ranks on each node. The default is the site's GPUs, or else one.", min=1)
    ] = None,
    gpus: Annotated[
        int | None,
        _in("Resources", "GPUs on each node. The default is one for each rank, if the partition has any.", min=0),
    ] = None,
    cores: Annotated[
        int | None,
        _in(
            "Resources", "Cores for each rank. The default is one GPU's share of the node's.", "--cpus-per-task", min=1
        ),
    ] = None,
    time: Annotated[
        str | None, _in("Resources", "The time limit, such as 90m, 2h or 1-12:00:00. The default is 1h.")
    ] = None,
    account: Annotated[str | None, _in("Slurm", "The account to charge.")] = None,
    partition: Annotated[str | None, _in("Slurm", "The partition, in place of the site's.")] = None,
    dev: Annotated[bool, _in("Slurm", "Use the site's development partition.", "--dev")] = False,
    name: Annotated[str | None, _in("Slurm", "The job's name.", "--name")] = None,
    mail: Annotated[str | None, _in("Slurm", "An address to tell when the job ends.")] = None,
    sbatch: Annotated[
        list[str] | None,
        _in("Slurm", "Any other option but --job-name, --output and --array, as in --sbatch=--mem=64G."),
    ] = None,
    modules: Annotated[list[str] | None, _in("Software", "A module to load, after the site's.", "--module")] = None,
    container: Annotated[str | None, _in("Software", "An image that has rampup in it.")] = None,
    container_runtime: Annotated[
        Literal["pyxis", "apptainer"] | None, _in("Software", "The default is Apptainer for a .sif file, else pyxis.")
    ] = None,
    mounts: Annotated[list[str] | None, _in("Software", "One more folder for the container to see.", "--mount")] = None,
    out: options.Out = None,
    no_load: Annotated[bool, Option("--no-load", help="Do not load the workload here first.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the job and print its script, but do not queue it.")
    ] = False,
    wait: Annotated[bool, Option("--wait", help="Show the job's output until it ends, and end as it does.")] = False,
    as_json: options.Json = False,
) -> None:
    """Run a command as a Slurm job. train and scale save and requeue when their time is up."""
    from rampup.api.submit import prepare, use_cache_of
    from rampup.launch.slurm import submit as slurm
    from rampup.report.live import Display

    given = {name: value for name, value in context.params.items() if value is not None and name not in _OWN_FLAGS}
    asked = slurm.Submission(**given, options=sbatch or ())
    display = Display()
    use_cache_of(site)
    request, script = prepare(_with_command(asked, context), display, load=not no_load)
    if dry_run:
        print(json.dumps({"status": "dry_run", "script": script}) if as_json else script.rstrip())
        return
    job = slurm.submit(request, script)
    found = {"job_id": job.id, "out": job.out, "script": str(request.folder.slurm / "job.sbatch"), "state": "PENDING"}
    output.console(stderr=as_json).print(f"Job {job.id} is queued. Its run is in {output.near(job.out)}.")
    if wait:
        found["state"] = followed(job, from_start=False)
    else:
        display.say(f"To watch it: rampup jobs logs {job.id} --follow")
    if as_json:
        print(json.dumps(found))
    if wait and found["state"] != "COMPLETED":
        raise RunError(f"Job {job.id} ended as {found['state']}. Its output is in {output.near(str(job.log))}.")


def _with_command(asked: "Submission", context: Context) -> "Submission":
    """Has the inner command parse its own flags, so that a mistake in them shows now and not after the wait."""
    from rampup.api.request import build_spec
    from rampup.api.scale_command import command_spec

    verb, *words = asked.words
    if verb not in _VERBS:
        verbs = ", ".join(_VERBS)
        raise InputError(f"submit takes one of {verbs} after --, not {verb!r}. A script goes after `run --`.")
    root: Any = context.find_root()
    flags = root.command.get_command(root, verb).make_context(verb, words, parent=root).params
    if flags.get("dry_run"):
        raise InputError("This would queue a job that does nothing. Put --dry-run before the --.")
    found: dict[str, Any] = {"resume": flags.get("resume", False)}
    for name in ("out", "devices", "nodes"):
        inner, outer = flags.get(name), getattr(asked, name)
        if None not in (inner, outer) and str(inner) != str(outer):
            raise InputError(f"submit has --{name} {outer} and its command --{name} {inner}. Keep one.")
        found[name] = outer or inner
    found["out"] = found["out"] and Path(found["out"])
    if verb == "run":
        first, second = (*flags["command"], "")[:2]
        found["script"] = second if Path(first).name.startswith("python") and second.endswith(".py") else first
    elif flags.get("valid") is not None:
        taken = inspect.signature(command_spec).parameters
        found["spec"] = command_spec(**{name: each for name, each in scripts.arguments(flags).items() if name in taken})
    elif verb != "doctor":
        flags = scripts.for_a_workload(flags) if verb == "scale" else flags
        changes = options.changes_for(getattr(rampup, verb), flags | {"devices": None, "nodes": None})
        spec = build_spec(flags["workload"], flags["data"], flags["recipe"], flags["seed"], flags["init_from"], changes)
        found["spec"] = spec.replace(kind=verb, same_code=flags["same_code"])
    return dataclasses.replace(asked, **found)
