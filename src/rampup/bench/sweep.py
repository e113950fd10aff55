"""A sweep from its file to its summary. It does only the attempts that its folder lacks."""

import shutil
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from rampup.bench.attempts import Attempts, Task
from rampup.bench.document import Document
from rampup.bench.file import SweepFile, read_file
from rampup.bench.outdated import set_aside_outdated
from rampup.bench.plan import Run, Workloads, plan_runs
from rampup.bench.results import THROUGHPUT, Attempt, Sweep, attempt_folder, attempts_of, notes_of, row_of
from rampup.bench.scaling import scaling_curves
from rampup.bench.standard import TEMPLATES
from rampup.disk import expanded
from rampup.errors import InputError
from rampup.launch.executor import Executor
from rampup.launch.sites import load_site
from rampup.report.live import Display
from rampup.report.tracking import tracked
from rampup.runs.folder import RunFolder, locked
from rampup.secrets import hidden_in_shell, redacted, shell_line
from rampup.wording import amount

SUMMARY = "sweep.json"
_PLANNED = {"name", "system", "benchmark", "capability", "params", "devices", "nodes", "repeats", "notes"}
_RETRIED = ("failed", "out_of_memory", "timed_out")


class Sweeper:
    """Making one reads and checks the file."""

    def __init__(self, path: Path, out: Path | None, built_in: bool, workloads: Workloads, display: Display) -> None:
        document = Document(path)
        file = read_file(document)
        runs = plan_runs(document, file, built_in)
        _require_sites(document, file)
        engineless = [run.benchmark for run in runs if run.container and not shutil.which(run.container.engine)]
        for name in dict.fromkeys(engineless):
            if file.benchmarks[name].benchmark_template in TEMPLATES:
                display.say(f"{name} needs a container engine, and there is none. --built-in runs it without.")
        self.path, self.display = path, display
        self.out = expanded(out or Path("runs", f"{path.stem}-bench")).absolute()
        self.runs = [run.as_stored_in(self.out) for run in runs]
        self.attempts = Attempts(file, path.absolute().parent, self.out, workloads)
        self._done: dict[str, dict[int, Attempt]] = {}  # by run, then by repeat

    def plan(self) -> list[dict[str, Any]]:
        return [
            run.model_dump(include=_PLANNED) | {"command": self._command(run), "preparation": redacted(run.preparation)}
            for run in self.runs
        ]

    def run(self, executor: Executor, trackers: list[str], retry: bool, same_code: bool) -> Sweep:
        """Does what is left of the runs, and stores their summary, even if it is stopped."""
        out = self.out
        for note in notes_of(self.runs):
            self.display.say(note)
        with locked(out):
            Sweep.read_if_sound(out / SUMMARY)  # One of a newer format must not be replaced.
            if not (out / SUMMARY).exists() and any(not entry.name.startswith(".") for entry in out.iterdir()):
                raise InputError(f"{out} is not empty and holds no sweep. Choose another --out.")
            set_aside_outdated(out, self.runs, self.attempts.workloads, same_code, self.display.say)
            executor.close()  # Its fork server would hold memory beside the attempts.
            if retry:
                self._forget_failures()
            self._done = {run.name: attempts_of(out, run) for run in self.runs}
            self._store_summary()
            try:
                changed = self._do_the_rest(executor)
                if trackers:  # Only now, since a tracker would take cores from the runs.
                    self._track(trackers, changed)
            finally:
                sweep = self._store_summary()
            from rampup.bench.page import write_outputs

            write_outputs(sweep, out)
        return sweep

    def _forget_failures(self) -> None:
        for run in self.runs:
            for repeat, attempt in attempts_of(self.out, run).items():
                if attempt.status in _RETRIED:
                    RunFolder(attempt_folder(self.out, run, repeat)).remove_own_files()

    def _is_unspoilt(self, run: Run) -> bool:
        return all(each.status == "completed" for each in self._done[run.name].values())

    def _tasks_left(self) -> list[Task]:
        """Every run gets its first repeat before any gets its second, so that a drift of the machine hits all alike."""
        return [
            self.attempts.task(run, repeat)
            for repeat in range(max(run.repeats for run in self.runs))
            for run in self.runs
            if repeat < run.repeats and repeat not in self._done[run.name] and self._is_unspoilt(run)
        ]

    def _do_the_rest(self, executor: Executor) -> set[str]:
        """Returns the names of the runs that gained an attempt."""
        attempts, tasks, say = self.attempts, self._tasks_left(), self.display.say
        opening = f"{len(self.runs):,} run(s), with {len(tasks):,} attempt(s) left to do in {self.out}."
        if any(task.need.kind == "core" for task in tasks) and not attempts.gpus:
            opening += " There is no GPU, so device ids stand for CPU cores."
        say(opening)
        with self.display.working("Preparing"):
            for task in tasks:
                attempts.prepare(task.run)
        changed = set()
        with closing(self._in_parallel(executor, tasks)) as ending:
            for count, (task, attempt) in enumerate(ending, 1):
                assert attempt is not None
                self._done[task.run.name][task.repeat] = attempt
                changed.add(task.run.name)
                say(f"[{count:,}] {task.run.name}, repeat {task.repeat + 1}: {_outcome(attempt)}")
        return changed

    def _in_parallel(self, executor: Executor, tasks: list[Task]) -> Generator[tuple[Task, Attempt | None], None, None]:
        """Starts the earliest tasks whose devices are free, and yields each as it ends."""
        running: dict[Future[Attempt | None], Task] = {}
        try:
            while tasks or running:
                rounds = {task.need.kind: task.repeat for task in reversed(tasks)}  # Small runs must not race ahead.
                waiting = []
                for task in tasks:
                    is_running = any(other.run.name == task.run.name for other in running.values())
                    if task.repeat <= rounds[task.need.kind] and not is_running and executor.pool.has_free(task.need):
                        running[executor.start(task.need, partial(self.attempts.attempt, task))] = task
                    else:
                        waiting.append(task)
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    yield running.pop(future), future.result()
                tasks = [task for task in waiting if self._is_unspoilt(task.run)]
        finally:
            self.attempts.stop.set()
            wait(running)

    def _track(self, trackers: list[str], changed: set[str]) -> None:
        for run in self.runs:
            folder = self.out / "runs" / run.name
            left = [name for name in trackers if run.name in changed or not (folder / name).exists()]
            row = row_of(run, "", list(self._done[run.name].values()))
            if left and row.status == "completed":
                with tracked(folder, left, self.display.say, self.attempts.variables(run)) as record:
                    record(config=run.params, summary={name: each.median for name, each in row.metrics.items()})

    def _store_summary(self) -> Sweep:
        rows = [row_of(run, self._command(run), list(self._done[run.name].values())) for run in self.runs]
        sweep = Sweep(file=self.path.name, runs=rows, curves=scaling_curves(rows))
        sweep.write(self.out / SUMMARY)
        return sweep

    def _command(self, run: Run) -> str:
        """Gives the command to show. For a workload, that is the training whose steps are timed."""
        if how := run.measuring:
            flags = {"data": how.data, "recipe": how.recipe}
            return self.attempts.workloads.command_line("train", how.workload, flags, how.changes)
        if run.container:
            return shell_line(self.attempts.words(run, run.pool, attempt_folder(self.out, run, 0)))
        return hidden_in_shell(run.command or "")


def _require_sites(document: Document, file: SweepFile) -> None:
    for name, system in file.systems.items():
        try:
            if system.active and system.site:
                load_site(system.site)
        except InputError as error:
            raise document.error(("systems", name, "site"), error) from None


def _outcome(attempt: Attempt) -> str:
    if attempt.status != "completed":
        return f"{attempt.status.replace('_', ' ')}. {attempt.message}"
    return f"{amount(attempt.metrics[THROUGHPUT])} samples/s" if THROUGHPUT in attempt.metrics else "completed"
