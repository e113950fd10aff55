"""`bench` and `report`."""

import shlex
import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from rampup.api.request import command_line
from rampup.api.runner import Runner
from rampup.bench.attempts import Attempts
from rampup.bench.comparing import Change, compare
from rampup.bench.document import Document
from rampup.bench.file import read_file
from rampup.bench.init_file import starter_file
from rampup.bench.outdated import set_aside_outdated
from rampup.bench.plan import Run, plan_runs
from rampup.bench.results import THROUGHPUT, Attempt, Sweep, attempt_folder, attempts_of, notes_of, row_of
from rampup.bench.scaling import scaling_curves
from rampup.bench.scheduling import in_parallel
from rampup.bench.standard import TEMPLATES
from rampup.disk import expanded
from rampup.errors import InputError
from rampup.launch.sites import load_site
from rampup.report.live import Display
from rampup.report.tracking import checked_trackers, tracked
from rampup.runs.files import write_text
from rampup.runs.folder import RunFolder, locked
from rampup.secrets import hidden_in_shell, redacted, shell_line
from rampup.wording import amount

_SUMMARY = "sweep.json"
_PLANNED = {
    "name",
    "system",
    "benchmark",
    "capability",
    "params",
    "devices",
    "nodes",
    "repeats",
    "preparation",
    "notes",
}
_RETRIED = ("failed", "out_of_memory", "timed_out")


def init(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists already. Give another name, or remove it.")
    write_text(path, starter_file(shlex.quote(path.name)))


def bench(
    path: Path,
    out: Path | None,
    dry_run: bool,
    retry: bool,
    track: Sequence[str],
    display: Display,
    built_in: bool = False,
    same_code: bool = False,
) -> dict[str, Any]:
    """Does what is left of the file's runs. Returns the content of `sweep.json`, or for a dry run the plan."""
    document = Document(path)
    runs = plan_runs(document, file := read_file(document), built_in)
    for name, system in file.systems.items():
        try:
            if system.active and system.site:
                load_site(system.site)
        except InputError as error:
            raise document.error(("systems", name, "site"), error) from None
    out = expanded(out or Path("runs", f"{path.stem}-bench")).absolute()
    runs = [run.as_stored_in(out) for run in runs]
    attempts = Attempts(file, path.absolute().parent, out)
    trackers = checked_trackers([*track, *["wandb"] * bool(file.wandb and file.wandb.active)])
    for name in dict.fromkeys(
        run.benchmark for run in runs if run.container and not shutil.which(run.container.engine)
    ):
        if file.benchmarks[name].benchmark_template in TEMPLATES:
            display.say(f"{name} needs a container engine, and there is none. --built-in runs it without.")
    if dry_run:
        planned = [run.model_dump(include=_PLANNED) | {"command": _command(attempts, run)} for run in runs]
        planned = [each | {"preparation": redacted(each["preparation"])} for each in planned]
        return {"status": "dry_run", "runs": planned}
    for note in notes_of(runs):
        display.say(note)
    with locked(out):
        Sweep.read_if_sound(out / _SUMMARY)  # One of a newer format must not be replaced.
        if not (out / _SUMMARY).exists() and any(not entry.name.startswith(".") for entry in out.iterdir()):
            raise InputError(f"{out} is not empty and holds no sweep. Choose another --out.")
        with closing(runner := Runner("bench", display)):
            set_aside_outdated(out, runs, runner, same_code)
        if retry:
            for run in runs:
                for repeat in [repeat for repeat, each in attempts_of(out, run).items() if each.status in _RETRIED]:
                    RunFolder(attempt_folder(out, run, repeat)).remove_own_files()
        done = {run.name: attempts_of(out, run) for run in runs}
        _summary(path, attempts, runs, done).write(out / _SUMMARY)
        try:
            _do_the_rest(attempts, runs, done, trackers, display)
        finally:
            (sweep := _summary(path, attempts, runs, done)).write(out / _SUMMARY)
        from rampup.bench.page import write_outputs

        write_outputs(sweep, out)
    return {**sweep.model_dump(mode="json"), "out": str(out)}


def _do_the_rest(
    attempts: Attempts, runs: list[Run], done: dict[str, dict[int, Attempt]], trackers: list[str], display: Display
) -> None:
    """Every run gets its first repeat before any gets its second, so that a drift of the machine touches all alike."""

    def unspoilt(run: Run) -> bool:
        return all(each.status == "completed" for each in done[run.name].values())

    repeats = range(max(run.repeats for run in runs))
    tasks = [
        attempts.task(run, n)
        for n in repeats
        for run in runs
        if n < run.repeats and n not in done[run.name] and unspoilt(run)
    ]
    on_cores = " There is no GPU, so device ids stand for CPU cores." * any(
        task.kind == "core" and not attempts.gpus for task in tasks
    )
    display.say(f"{len(runs):,} run(s), with {len(tasks):,} attempt(s) left to do in {attempts.out}.{on_cores}")
    with display.working("Preparing"):
        for task in tasks:
            attempts.prepare(task.run)
    finished = []
    with closing(in_parallel(tasks, attempts.attempt, lambda task: unspoilt(task.run), attempts.stop)) as ending:
        for task, attempt in ending:
            assert attempt is not None
            done[task.run.name][task.repeat] = attempt
            finished.append(task)
            speed = f"{amount(attempt.metrics[THROUGHPUT])} samples/s" if THROUGHPUT in attempt.metrics else "completed"
            outcome = (
                speed if attempt.status == "completed" else f"{attempt.status.replace('_', ' ')}. {attempt.message}"
            )
            display.say(f"[{len(finished):,}] {task.run.name}, repeat {task.repeat + 1}: {outcome}")
    for run in runs if trackers else ():  # Only now, since a tracker would take cores from the runs.
        folder = attempts.out / "runs" / run.name
        left = [name for name in trackers if not (folder / name).exists() or any(task.run is run for task in finished)]
        if left and (row := row_of(run, "", list(done[run.name].values()))).status == "completed":
            with tracked(folder, left, display.say, attempts.variables(run)) as record:
                record(config=run.params, summary={name: each.median for name, each in row.metrics.items()})


def _summary(path: Path, attempts: Attempts, runs: list[Run], done: dict[str, dict[int, Attempt]]) -> Sweep:
    rows = [row_of(run, _command(attempts, run), list(done[run.name].values())) for run in runs]
    return Sweep(file=path.name, runs=rows, curves=scaling_curves(rows))


def _command(attempts: Attempts, run: Run) -> str:
    """For a workload, the training whose steps are timed."""
    if how := run.measuring:
        return command_line("train", how.workload, {"data": how.data, "recipe": how.recipe}, how.changes)
    if run.container:
        return shell_line(attempts.words(run, run.pool, attempt_folder(attempts.out, run, 0)))
    return hidden_in_shell(run.command or "")


def read_sweep(folder: Path) -> Sweep:
    if not (path := folder if folder.is_file() else folder / _SUMMARY).exists():
        raise InputError(f"{folder} holds no sweep. Give the --out of `rampup bench`, or its {_SUMMARY}.")
    return Sweep.read(path)


def report(folders: Sequence[Path], tolerance: float, html: Path | None) -> tuple[list[Sweep], list[list[Change]]]:
    """The sweeps, and how each later one differs from the first."""
    sweeps = list(map(read_sweep, folders))
    changes = [compare(sweeps[0], later, tolerance) for later in sweeps[1:]]
    if html:
        from rampup.bench.page import render

        if html.exists():
            raise InputError(f"{html} exists already. Give another name, or remove it.")
        compared = {f"{folder} against {folders[0]}": each for folder, each in zip(folders[1:], changes, strict=True)}
        write_text(html, render(sweeps[-1], compared))
    return sweeps, changes
