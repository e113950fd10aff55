"""A machine with a clock of its own, whose runs train nothing: their quality and their time follow formulas."""

import json
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

from rampup import Recipe, RunError
from rampup.launch.slots import Slot
from rampup.runs.folder import RunFolder
from rampup.runs.identity import Identity
from rampup.runs.results import Description, Evaluation, Machine, Measurement, Probe, Result
from rampup.runs.spec import RunSpec
from rampup.tuning.load import Usage
from rampup.tuning.scale import Request, plan, scale
from rampup.tuning.trainable import TrainableWorkload

ROWS = 100_000
PROTOTYPE = Recipe(lr=0.001, batch_size=64, epochs=8)
MACHINE = Machine(device="cpu", gpus=0, cpu="cpu", cores=2, memory_bytes=1, precisions=["fp32"], versions={})
START_UP_SECONDS = 0.2
SLOWDOWN = 20  # of two threads that wait for each other on busy cores


def true_quality(recipe, done=1):
    """Saturates with samples, which count for less in a large batch."""
    useful = done * recipe.epochs / (1 + recipe.batch_size / 8192)
    return 0.92 - 0.04 / useful


def quality(recipe, seed, split, done):
    return true_quality(recipe, done) + 0.0003 * math.sin(seed)


@dataclass
class Scripted:
    """A runner. `busy(now)` says whether other work fills the cores, and `trouble(stage, spec)` may raise."""

    path: object
    busy: object = lambda now: False
    drift: object = lambda now: 1  # a slowdown that the cores do not show
    trouble: object = lambda stage, spec: None
    quality: object = quality
    slots: int = 1
    prototype: Recipe = PROTOTYPE
    code: str = "first"
    seconds_a_sample: float = 2.5e-7
    test_shift: float = 0
    warnings: tuple = ()
    now: float = 0
    lost: float = 0
    waited: float = 0
    ran: list = field(default_factory=list)  # stages and specs
    said: list = field(default_factory=list)
    shown: list = field(default_factory=list)  # statuses
    is_a_rank = False

    def install(self, monkeypatch):
        clock = SimpleNamespace(perf_counter=lambda: self.now, sleep=self._sleep)
        for module in ("trials", "patience"):
            monkeypatch.setattr(f"rampup.tuning.{module}.time", clock)
        monkeypatch.setattr("rampup.tuning.trials.Meter", lambda: _Meter(self))
        monkeypatch.setattr("rampup.tuning.patience.has_room", self._has_room)
        slots = [Slot(number) for number in range(self.slots)] if self.slots > 1 else []
        monkeypatch.setattr("rampup.tuning.exploring.slots_for", lambda **room: slots)
        monkeypatch.setattr("os.fsync", lambda handle: None)
        return self

    def scale(self, **asked):
        self.ran.clear()
        return scale(self._request(**asked), RunFolder(self.path), self)

    def plan(self, **asked):
        return plan(self._request(**asked), RunFolder(self.path), self)

    def stages(self):
        return [stage for stage, _ in self.ran]

    def say(self, text):
        self.said.append(text)

    def show_status(self, text):
        self.shown.append(text)

    def run_side_by_side(self, labels, slots):
        began, ends, ended_well = self.now, [], []
        for folder, label in labels.items():
            self.now = began
            try:
                self.run(folder, label)
                ended_well.append(True)
            except RunError:
                ended_well.append(False)
            ends.append(self.now)
        self.now = max(ends)
        return ended_well

    def run(self, folder, label):
        spec, stage = RunSpec.read(folder.spec), folder.path.name.split("-")[0]
        self.ran.append((stage, spec))
        self.now += START_UP_SECONDS
        self.trouble(stage, spec)
        make = {"describe": self._describe, "probe": self._probe, "train": self._train}[spec.kind]
        recipe = Recipe(**spec.recipe) if isinstance(spec.recipe, dict) else self.prototype
        make(folder, spec, recipe, Identity(modules={"": self.code}, recipe=recipe)).write(folder.result)

    def _request(self, same_code=False, **asked):
        return Request(
            TrainableWorkload(RunSpec(kind="scale", workload="scripted", same_code=same_code)), "rampup scale", **asked
        )

    def _sleep(self, seconds):
        self.now += seconds

    def _has_room(self, cores, seconds):
        self.now += seconds
        self.waited += seconds
        return not self.busy(self.now)

    def _work(self, recipe, samples):
        """Advances the clock. One thread is slower than two on idle cores, and far faster on busy ones."""
        seconds = samples * self.seconds_a_sample * (1 + 4096 / recipe.batch_size) * (1.5 if recipe.threads else 1)
        seconds *= self.drift(self.now)
        if self.busy(self.now):
            seconds *= 2 if recipe.threads else SLOWDOWN
            self.lost += seconds / 2
        self.now += seconds
        return seconds

    def _describe(self, folder, spec, recipe, identity):
        return Description(
            identity=identity,
            recipe=recipe,
            rows=dict.fromkeys(("train", "valid", "test"), ROWS),
            steps=round(recipe.epochs * ROWS / recipe.batch_size),
            parameters=1,
            quality_measure="accuracy",
            direction=1,
            margin="2%",
            data_label=None,
            fingerprint="",
            own_schedule=False,
            tunable=["threads"],
            decodes_rows=False,
            untrained=[0.1, 0.1, 0.1],
            machine=MACHINE,
        )

    def _probe(self, folder, spec, recipe, identity):
        measurements = []
        for settings in spec.variants:
            varied = recipe.replace(**settings)
            samples = round(0.1 / self.seconds_a_sample / (1 + 4096 / varied.batch_size))
            measurements.append(
                Measurement(settings=settings, samples_per_second=samples / self._work(varied, samples))
            )
        return Probe(identity=identity, measurements=measurements)

    def _train(self, folder, spec, recipe, identity):
        total, meetings, seconds, curve, events = round(recipe.epochs * ROWS), 48, 0, [], []
        score = math.nan
        for meeting in range(1, meetings + 1):
            samples, took = total * meeting // meetings, self._work(recipe, total / meetings)
            seconds += took
            at = {"step": meeting * 10, "samples": samples, "seconds": seconds}
            events.append({"event": "train", **at, "samples_per_second": total / meetings / took})
            if meeting % 6 == 0:
                score = self.quality(recipe, spec.seed, "valid", meeting / meetings)
                curve.append(Evaluation(**at, quality=score, train_loss=0, metrics={"accuracy": score}))
            if meeting < meetings and seconds > (spec.max_seconds or math.inf):
                break
        folder.events.write_text("".join(json.dumps(event) + "\n" for event in events))
        metrics = {"valid": {"accuracy": score}}
        if spec.score == "test":
            metrics["test"] = {"accuracy": self.quality(recipe, spec.seed, "test", 1) + self.test_shift}
        completed = meeting == meetings
        return Result(
            identity=identity,
            status="completed" if completed else "out_of_time",
            metrics=metrics if completed else {},
            quality_measure="accuracy",
            seconds=seconds,
            train_seconds=seconds,
            samples=samples,
            steps=at["step"],
            seed=spec.seed,
            recipe=recipe,
            machine=MACHINE,
            curve=curve,
            warnings=self.warnings,
        )


class _Meter:
    def __init__(self, machine):
        self._machine = machine

    def __enter__(self):
        self._now, self._lost = self._machine.now, self._machine.lost
        return self

    def __exit__(self, *_):
        wall, lost = self._machine.now - self._now, 2 * (self._machine.lost - self._lost)
        self.usage = Usage(wall=wall, busy=2 * wall, idle=0, steal=0, own=2 * wall - lost, queued=lost)
