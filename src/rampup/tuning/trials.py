"""The runs that `scale` makes, each in a folder of its own."""

import dataclasses
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from rampup.errors import InputError, OutOfMemoryError, RunError
from rampup.launch.slots import Slot
from rampup.launch.slurm.steps import PYTHON_VARIABLE
from rampup.recipe import Recipe
from rampup.runs.files import writing
from rampup.runs.folder import RunFolder
from rampup.runs.identity import difference
from rampup.runs.results import Description, Measurement, Probe, Result
from rampup.runs.spec import RunSpec
from rampup.techniques.technique import Settings
from rampup.tuning.blame import Blame, blame, is_in_doubt
from rampup.tuning.clock import Run, held_up, read_events
from rampup.tuning.load import DISTURBED, Load, Meter
from rampup.tuning.patience import Patience
from rampup.tuning.trainable import Trainable
from rampup.tuning.trial_folders import MARKER, Finished, Stage, Task, TrialFolders

# All are guesses.
_PAUSES_SECONDS = (0.5, 2)  # before each retry, for each minute that the search has taken
_MOST_MINUTES = 30
_TURNS = 3  # of one disturbed trial


class Runner(Protocol):
    is_a_rank: bool  # It trains in this process, so nothing can run beside it.

    def run(self, folder: RunFolder, label: str) -> object:
        """Does the run that the folder's spec describes, or raises."""

    def run_side_by_side(self, labels: Mapping[RunFolder, str], slots: Sequence[Slot]) -> list[bool]:
        """Does each folder's run in a slot, and says of each whether it ended well."""

    def say(self, text: str) -> None: ...

    def show_status(self, text: str) -> None: ...


class Candidate(NamedTuple):
    """A trial that the search asks for."""

    recipe: Recipe
    seed: int
    max_seconds: float
    label: str


@dataclass(frozen=True)
class Probed:
    measurements: list[Measurement]
    load: Load
    seconds: float  # without failed attempts, waits and repeats


@dataclass(frozen=True)
class _Trial:
    task: Task
    folder: RunFolder
    finished: Finished
    record: Result | Probe | None

    @property
    def load(self) -> Load:
        if self.finished.load is None and isinstance(self.record, Result):
            return Load(lost=held_up(self.record, read_events(self.folder)))
        return self.finished.load or Load()


def start(folder: RunFolder, spec: RunSpec, label: str, runner: Runner) -> None:
    """Does a run from its beginning, whatever an earlier attempt left in the folder."""
    _prepare(folder, spec)
    runner.run(folder, label)


def _prepare(folder: RunFolder, spec: RunSpec) -> None:
    with writing(folder.path):
        (folder.path / MARKER).unlink(missing_ok=True)
        folder.remove_own_files()
        folder.path.mkdir(parents=True, exist_ok=True)
    spec.write(folder.spec)


class Trials:
    """Runs each distinct spec once, and afterwards answers from its folder.

    That is all there is to resuming: `scale` starts from the top, gets the same answers and so takes the same
    decisions, until it reaches a trial that never finished. That one starts anew, which keeps its clock honest. Whether
    a disturbed trial was measured again is stored with it, so that a resume decides alike.
    """

    def __init__(self, folders: TrialFolders, trainable: Trainable, workload: Description, runner: Runner) -> None:
        self._folders, self._trainable, self._workload, self._runner = folders, trainable, workload, runner
        self.say = runner.say
        self.patience = Patience(0, 0, runner.say)
        self.latest_load = Load()  # of the trial that was last asked for
        self._spent: dict[Path, tuple[Stage, float]] = {}

    @property
    def seconds(self) -> dict[str, float]:
        """By stage, with the retries, the repeats and the waiting."""
        seconds: dict[str, float] = defaultdict(float)
        for stage, spent in self._spent.values():
            seconds["confirm" if stage == "timing" else stage] += spent
        return dict(seconds)

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())

    @contextmanager
    def charged(self, stage: Stage, folder: RunFolder) -> Iterator[None]:
        """Counts the time of a run that is never reused."""
        started = time.perf_counter()
        yield
        self._spent[folder.path] = stage, time.perf_counter() - started

    def probe(
        self, stage: Stage, recipe: Recipe, variants: list[Settings], label: str, insist: bool = True, **options: Any
    ) -> Probed:
        """With `insist`, a disturbed probe is made again as far as patience allows."""
        trial = self._trial(Task(stage, self._trainable.probing(recipe, variants, **options), label))
        trial = self._calmest(trial) if insist else trial
        measurements = list(trial.record.measurements) if isinstance(trial.record, Probe) else []
        if (error := trial.finished.error) and len(measurements) < len(variants):
            failed = Measurement(settings=variants[len(measurements)], status=trial.finished.failure, message=error)
            measurements.append(failed)
            if (untried := variants[len(measurements) :]) and len(measurements) > 1 and not options.get("ascending"):
                rest = self.probe(stage, recipe, untried, label, insist, **options)  # in a process that is sound
                return Probed(measurements + rest.measurements, trial.load, trial.finished.seconds + rest.seconds)
        return Probed(measurements, trial.load, trial.finished.seconds)

    def train(
        self, stage: Stage, recipe: Recipe, seed: int, label: str, max_seconds: float | None = None, insist: bool = True
    ) -> Run:
        """With `insist`, a disturbed run is made again as far as patience allows."""
        trial = self._trial(self._training(stage, recipe, seed, label, max_seconds))
        return _as_run(self._calmest(trial) if insist else trial)

    def confirm(self, recipe: Recipe, seed: int, label: str, anew: bool) -> Run:
        """The latest run of the winner on a seed. With `anew`, one that an earlier command timed is made again."""
        task = self._training("confirm", recipe, seed, label, None)
        while (stored := self._stored(task)) and _as_run(stored).result.status == "completed":
            later = dataclasses.replace(task, turn=task.turn + _TURNS)
            if not (anew or self._stored(later)):
                break
            self._trial(task)  # Its time was spent all the same.
            task = later
        return _as_run(self._calmest(self._trial(task)))

    def try_round(self, candidates: Sequence[Candidate], slots: Sequence[Slot]) -> list[Run]:
        """Trains them side by side. One that fails there is made again alone, since the others may be the cause."""
        tasks = [self._training("search", each.recipe, each.seed, each.label, each.max_seconds) for each in candidates]
        missing = [task for task in tasks if not self._stored(task)]
        if slots and len(missing) > 1:
            self._side_by_side(missing, slots)
        return [self._try_out(*each) for each in candidates]

    def _side_by_side(self, tasks: Sequence[Task], slots: Sequence[Slot]) -> None:
        """Each is charged an equal part of the round's time."""
        folders = {self._folders.of(task): task for task in tasks}
        for folder, task in folders.items():
            _prepare(folder, task.spec)
        with Meter() as meter:
            ended_well = self._runner.run_side_by_side({folder: task.label for folder, task in folders.items()}, slots)
        records = {folder: self._checked_record(folder, task.spec) for folder, task in folders.items()}
        sound = [folder for folder, is_well in zip(folders, ended_well, strict=True) if is_well and records[folder]]
        for folder in sound:
            here = meter.usage.load() if slots[0].first_node is None else Load()
            load = self._load(here, folder, folders[folder].spec, records[folder])
            Finished(seconds=meter.usage.wall / len(sound), blamed=True, load=load).write(folder.path / MARKER)

    def _try_out(self, recipe: Recipe, seed: int, max_seconds: float, label: str) -> Run:
        """A trial of the search. Only its quality counts, unless other work made it miss its time limit."""
        trial = self._trial(self._training("search", recipe, seed, label, max_seconds))
        if _as_run(trial).result.status == "out_of_time" and trial.load.disturbed:
            self._decide(trial)  # It is repeated in any case, but best on a quiet machine.
            trial = self._trial(self._training("search", recipe, seed, label, None, turn=2))
        return _as_run(trial)

    def has_trained(self, stage: Stage, recipe: Recipe, seed: int) -> bool:
        return self._stored(self._training(stage, recipe, seed, "", None)) is not None

    def _training(
        self, stage: Stage, recipe: Recipe, seed: int, label: str, max_seconds: float | None, turn: int = 1
    ) -> Task:
        """The search's runs are never scored on the test rows."""
        score: Literal["valid", "test"] = "valid" if stage in ("probe", "search", "timing") else "test"
        return Task(stage, self._trainable.training(recipe, seed, score, max_seconds), label, turn)

    def _calmest(self, trial: _Trial) -> _Trial:
        turns = [trial]
        while trial.load.disturbed and not trial.finished.error and len(turns) < _TURNS and self._decide(trial):
            self.say(f"  {trial.task.label} lost {trial.load.lost:.0%} of its time to other work. Measuring it again.")
            trial = self._trial(dataclasses.replace(trial.task, turn=trial.task.turn + 1))
            self.patience.repeated(trial.finished.seconds)
            turns.append(trial)
        return min(turns, key=lambda each: (bool(each.finished.error), each.load.lost))

    def _decide(self, trial: _Trial) -> bool:
        """Whether the machine is quiet enough, and there is time, to measure a disturbed trial again."""
        finished = trial.finished
        if finished.again is None:
            started = time.perf_counter()
            again = self.patience.allows_repeat(trial.load, finished.seconds, self.total_seconds)
            finished = finished.model_copy(update={"again": again, "waited_seconds": time.perf_counter() - started})
            finished.write(trial.folder.path / MARKER)
        spent = finished.seconds + finished.failed_seconds + finished.waited_seconds
        self._spent[trial.folder.path] = trial.task.stage, spent
        return bool(finished.again)

    def _trial(self, task: Task) -> _Trial:
        trial = self._stored(task) or self._made(task)
        self.latest_load = trial.load
        self._spent.setdefault(trial.folder.path, (task.stage, trial.finished.seconds + trial.finished.failed_seconds))
        return trial

    def _stored(self, task: Task) -> _Trial | None:
        """Gives None for a trial that is unfinished, damaged or of other work, or whose failure nobody looked into."""
        folder = self._folders.of(task)
        finished, record = Finished.read_if_sound(folder.path / MARKER), _read(folder, task.spec)
        if finished is None or not (record or finished.error) or self._change(record):
            return None
        if (finished.error or _doubtful(record)) and not finished.blamed:
            return None
        stored = RunSpec.read_if_sound(folder.spec)
        return _Trial(task, folder, finished, record) if stored and self._folders.usable(stored) else None

    def _made(self, task: Task) -> _Trial:
        """Runs a task until it ends well or by its recipe's own fault.

        A failure of unknown cause is the recipe's if the prototype then runs, and the recipe then fails again.
        """
        folder, started = self._folders.of(task), time.perf_counter()
        is_prototype, prototype_runs = task.stage in ("reference", "timing"), False
        pauses = [pause * min(_MOST_MINUTES, max(1, self.total_seconds / 60)) for pause in _PAUSES_SECONDS]
        while True:
            failed_seconds = time.perf_counter() - started
            with Meter() as meter:
                error, record = self._attempt(folder, task.spec, task.label)
            message = str(error) if error else _doubtful(record)
            cause: Blame | None = None if message is None else blame(message, isinstance(error, OutOfMemoryError))
            is_final = cause == "recipe" or (cause == "unknown" and not self._spent) or self._workload.command
            if error and is_prototype and is_final:
                raise error  # Not remembered: the user may mend the cause and resume.
            if cause in (None, "recipe") or (cause == "unknown" and prototype_runs):
                break
            if not pauses:
                raise RunError(
                    f"{task.label} keeps failing, and not for its settings. The finished trials are kept: once the "
                    f"cause is gone, repeat the command with --resume.\n{message}"
                ) from error
            self.say(f"  {task.label} failed, and is tried again. {message}")
            pause = pauses.pop(0)
            prototype_runs = cause == "unknown" and not is_prototype and self._prototype_runs(folder)
            time.sleep(0 if prototype_runs else pause)

        finished = Finished(
            seconds=meter.usage.wall,
            error=str(error) if error else None,
            out_of_memory=isinstance(error, OutOfMemoryError),
            blamed=True,
            failed_seconds=failed_seconds,
            load=self._load(meter.usage.load(), folder, task.spec, record),
        )
        finished.write(folder.path / MARKER)
        return _Trial(task, folder, finished, record)

    def _attempt(self, folder: RunFolder, spec: RunSpec, label: str) -> tuple[Exception | None, Result | Probe | None]:
        error: Exception | None = None
        try:
            start(folder, spec, label, self._runner)
        except (InputError, RunError) as caught:
            error = caught
        record = self._checked_record(folder, spec)
        return error or (None if record else RunError(f"Cannot read {folder.result} after the run.")), record

    def _checked_record(self, folder: RunFolder, spec: RunSpec) -> Result | Probe | None:
        """Reads what a run has just left. Raises if it was interrupted, or of other work than the search's."""
        record = _read(folder, spec)
        if isinstance(record, Result) and record.status == "interrupted":
            raise KeyboardInterrupt
        if change := self._change(record):
            raise InputError(
                f"The search stops, because since it began {change}. Its finished trials are kept: undo the change, "
                "and repeat the command with --resume. If you changed nothing, seed whatever makes or splits the data."
            )
        return record

    def _prototype_runs(self, folder: RunFolder) -> bool:
        two_steps = self._workload.recipe.replace(max_steps=2)
        spec = self._trainable.training(two_steps, self._trainable.seed, "valid", None)
        return self._attempt(folder, spec, "Checking that the prototype still runs")[0] is None

    def _change(self, record: Result | Probe | None) -> str | None:
        if record is None:
            return None
        ours, theirs = self._workload.identity.without_recipe(), record.identity.without_recipe()
        return difference(ours, theirs, self._trainable.same_code)

    def _load(self, here: Load, folder: RunFolder, spec: RunSpec, record: Result | Probe | None) -> Load:
        """The cores say nothing of other nodes or of a GPU, but the run's own pace may.

        On a CPU the pace counts only if the cores show a trace of other work, since some runs are uneven by nature.
        """
        elsewhere = spec.nodes > 1 or PYTHON_VARIABLE in os.environ
        load = Load() if elsewhere else here
        if isinstance(record, Result) and (elsewhere or self._workload.machine.gpus or here.lost > DISTURBED / 2):
            return Load(lost=max(load.lost, held_up(record, read_events(folder))), cores=load.cores)
        return load


def _read(folder: RunFolder, spec: RunSpec) -> Result | Probe | None:
    return Probe.read_if_sound(folder.result) if spec.kind == "probe" else Result.read_if_sound(folder.result)


def _doubtful(record: Result | Probe | None) -> str | None:
    """The message of a variant whose failure may not be its own, a passing fault first."""
    measurements = record.measurements if isinstance(record, Probe) else []
    messages = [each.message or "" for each in measurements if is_in_doubt(each)]
    return min(messages, key=lambda message: blame(message) != "passing", default=None)


def _as_run(trial: _Trial) -> Run:
    finished, spec, result = trial.finished, trial.task.spec, trial.record
    if finished.error or not isinstance(result, Result):
        assert isinstance(spec.recipe, dict)
        result = Result(status=finished.failure, message=finished.error, recipe=Recipe(**spec.recipe), seed=spec.seed)
    return Run(result, read_events(trial.folder), trial.load, finished.seconds)
