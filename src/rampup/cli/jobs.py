"""`rampup jobs`: the Slurm jobs that were submitted with rampup."""

import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from typer import Argument, Context, Option, Typer

from rampup.cli import options, output
from rampup.wording import duration

if TYPE_CHECKING:
    from rampup.launch.slurm.queue import Job

app = Typer(epilog="Example: `rampup jobs --all`")

_RECENT_JOBS = 20


def followed(job: "Job", from_start: bool) -> str:
    """Shows its output until it ends, and returns its last state."""
    from rampup.launch.slurm.queue import follow

    try:
        return follow(job, (sys.stdout if from_start else sys.stderr).write, from_start).state
    except KeyboardInterrupt:
        output.say(f"\nThe job goes on. To end it: rampup jobs cancel {job.id}")
        raise


@app.callback(invoke_without_command=True)
def jobs(
    context: Context,
    everything: Annotated[bool, Option("--all", help=f"List all jobs, and not only the last {_RECENT_JOBS}.")] = False,
    as_json: options.Json = False,
) -> None:
    """List the jobs that you submitted with rampup, show their logs, or cancel them."""
    if context.invoked_subcommand is None:
        from rampup.api import jobs as submitted

        output.show({"jobs": submitted.list_jobs(None if everything else _RECENT_JOBS)}, _show_jobs, as_json)


@app.command(epilog="Example: `rampup jobs logs --follow`")
def logs(
    number: Annotated[
        int | None, Argument(metavar="[JOB]", help="The job's number. The default is the newest.")
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
) -> None:
    """Show a job's output."""
    from rampup.api import jobs as submitted

    job = submitted.find_job(number)
    if follow:
        output.say(f"Job {job.id} ended as {followed(job, from_start=True)}.")
    elif job.log.exists():
        sys.stdout.write(job.log.read_text(errors="replace"))
    else:
        output.say(f"Job {job.id} has written nothing to {job.log}. It may still be waiting.")


@app.command(epilog="Example: `rampup jobs cancel 1234`")
def cancel(
    numbers: Annotated[list[int], Argument(metavar="JOB...", help="The jobs' numbers.", show_default=False)],
) -> None:
    """End jobs. A training run saves first, if Slurm leaves it the time."""
    from rampup.api import jobs as submitted

    for job in list(map(submitted.find_job, numbers)):
        before = submitted.cancel(job)
        print(f"Job {job.id} had already ended as {before.state}." if before.ended else f"Job {job.id} is cancelled.")


def _show_jobs(console: Console, found: dict[str, Any]) -> None:
    table = output.table("job", "state", "nodes", "submitted", "run", "", justify="left")
    for job in found["jobs"]:
        age = f"{duration(max(20, time.time() - job['submitted']))} ago"
        table.add_row(str(job["id"]), job["state"], str(job["nodes"]), age, str(output.near(job["out"])), job["detail"])
    console.print(table if found["jobs"] else "You have submitted no jobs with rampup.")
