"""`bench` and `report`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from rampup.cli import options, output
from rampup.errors import InputError, RunError

app = Typer()

_BAD = ("failed", "timed_out")


@app.command(epilog="Example: `rampup bench --init && rampup bench benchmarks.yml`")
def bench(
    file: Annotated[Path, Argument(help="The sweep's YAML file.")] = Path("benchmarks.yml"),
    init: Annotated[bool, Option("--init", help="Write a working file for this machine's devices.")] = False,
    out: Annotated[Path | None, Option(help="The sweep's folder. The default is runs/NAME-bench.")] = None,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Also repeat what failed or ran out.")] = False,
    built_in: Annotated[
        bool, Option("--built-in", help="Run the eight built-in templates as rampup's models, in place of containers.")
    ] = False,
    same_code: options.SameCode = False,
    track: options.Track = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs and their commands.")] = False,
    as_json: options.Json = False,
) -> None:
    """Measure a sweep of systems, workloads and parameters. A second call does only what is left."""
    from rampup.api import bench as sweeps
    from rampup.cli import sweep_tables
    from rampup.report.live import Display

    if init:
        sweeps.init(file)
        message = f"Wrote {file}. Now: rampup bench {file}"
        output.show({"file": str(file)}, lambda console, _: console.print(message), as_json)
        return
    found = sweeps.bench(file, out, dry_run, retry_failed, track or (), Display(), built_in, same_code)
    output.show(found, sweep_tables.show_plan if dry_run else sweep_tables.show_result, as_json)
    if bad := sum(run.get("status") in _BAD for run in found["runs"]):
        raise RunError(f"{bad:,} run(s) failed or timed out. --retry-failed tries them again.")


@app.command(epilog="Example: `rampup report runs/before runs/after --fail-on-regression`")
def report(
    folders: Annotated[
        list[Path], Argument(help="Runs, or sweeps. Later sweeps are compared with the first.", show_default=False)
    ],
    fail_on_regression: Annotated[
        bool, Option("--fail-on-regression", help="Exit with 1 if a run got slower or broke.")
    ] = False,
    tolerance: Annotated[float, Option(help="A change of up to this share never counts.", min=0, max=1)] = 0.05,
    html: Annotated[Path | None, Option(help="Also write the page to this new file.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show finished runs side by side, or a sweep, or compare sweeps of other days or machines."""
    from rampup.api.report import compare_sweeps, hold_runs, read_run
    from rampup.cli import sweep_tables

    if hold_runs(folders):
        if fail_on_regression or html:
            raise InputError("--fail-on-regression and --html are for sweeps, and these are runs. Leave them out.")
        output.show({"runs": list(map(read_run, folders))}, output.show_finished, as_json)
        return
    found, comparisons = compare_sweeps(folders, tolerance, html)
    console = output.console(stderr=as_json)
    if not comparisons:
        sweep_tables.show_sweep(console, found[0])
    for folder, changes in zip(folders[1:], comparisons, strict=True):
        sweep_tables.show_changes(console, str(folders[0]), str(folder), changes)
    worse = [each for changes in comparisons for each in changes if each.is_regression]
    if as_json:
        compared = [[each.model_dump(mode="json") for each in changes] for changes in comparisons]
        summary = {"comparisons": compared, "regressions": len(worse)}
        print(json.dumps(summary) if compared else found[0].model_dump_json())
    raise Exit(bool(worse) and fail_on_regression)


@app.command(hidden=True)
def measure(folder: Path) -> None:
    from rampup.api.measure import measure as measure_workload

    measure_workload(folder)
