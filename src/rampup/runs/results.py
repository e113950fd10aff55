"""What each kind of run leaves in its folder."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import model_validator

from rampup.errors import InputError, OutOfMemoryError, RunError, UnsupportedError
from rampup.recipe import Recipe
from rampup.runs.command import Command
from rampup.runs.files import Record, Score, Stored
from rampup.runs.identity import Identity

Status = Literal["completed", "interrupted", "diverged", "out_of_time", "out_of_memory", "failed"]


class Machine(Record):
    device: str
    gpus: int
    cpu: str
    cores: int
    memory_bytes: int
    precisions: list[str]  # those that the hardware runs natively
    versions: dict[str, str]


class Evaluation(Record):
    """A point on the validation curve."""

    step: int
    samples: int
    seconds: float
    quality: Score
    train_loss: Score
    metrics: dict[str, Score]


def best_of(curve: Sequence[Evaluation], direction: int) -> Evaluation | None:
    """The first evaluation with the best quality."""
    scored = [point for point in curve if math.isfinite(point.quality)]
    return max(scored, key=lambda point: direction * point.quality, default=None)


class PeriodScore(Record):
    """The test scores after training on one of a workload's periods."""

    name: str
    step: int
    metrics: dict[str, Score]
    weights: dict[str, float]  # how many rows or tokens each is a mean of


class Identified(Stored):
    """A record of work that may be reused."""

    format: int = 2
    identity: Identity = Identity()

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or "identity" in stored:
            return stored
        known = {"data_sample": "fingerprint", "file_bytes": "code", "declared_recipe": "recipe", "seed": "seed"}
        return stored | {"identity": {part: stored.get(key) for part, key in known.items()}}


class Result(Identified):
    """`result.json`. The metrics are those of the best validation checkpoint."""

    status: Status
    message: str | None = None
    stopped_by: Literal["epochs", "max_steps", "target", "patience", "after_validation"] | None = None
    metrics: dict[str, dict[str, Score]] = {}  # by split, then by name
    quality_measure: str | None = None
    direction: int = 1  # +1 if higher quality is better, else -1
    rows: dict[str, int] = {}  # by split
    seconds: float = 0  # from before the model is built to the end of the last validation
    train_seconds: float = 0  # the part of that spent on training steps
    samples: int = 0
    samples_per_second: float = 0
    steps: int = 0
    skipped_steps: int = 0
    resumed_from_step: int | None = None
    world_size: int = 1
    peak_memory_bytes: int = 0  # of the hungriest rank: GPU memory, or the process's on a CPU
    warnings: list[str] = []
    seed: int = 0
    recipe: Recipe | None = None
    data_label: str | None = None
    fingerprint: str | None = None
    machine: Machine | None = None
    curve: list[Evaluation] = []
    periods: list[PeriodScore] = []

    @property
    def best(self) -> Evaluation | None:
        return best_of(self.curve, self.direction)

    def is_complete(self, max_steps: int | None) -> bool:
        """Whether a resume with this limit has no step to add."""
        return self.stopped_by is not None and (self.stopped_by != "max_steps" or self.steps == max_steps)

    def score(self, split: str) -> float:
        return self.metrics[split][self.quality_measure or ""]


class Description(Identified):
    """What the planning side needs to know about a workload that it never imports."""

    recipe: Recipe
    rows: dict[str, int]
    steps: int
    periods: int = 0
    notes: list[str] = []
    parameters: int
    quality_measure: str | None
    direction: int
    direction_is_stated: bool = True  # by the workload, or by the name of its quality measure
    margin: str | float
    data_label: str | None
    fingerprint: str
    own_optimizer: bool = False
    own_schedule: bool
    tunable: list[str]  # recipe keys that could make its step faster
    table_scale: float = 1  # how many times as large its tables' initial weights are as its other matrices'
    decodes_rows: bool
    untrained: list[Score]  # the test quality of fresh models
    machine: Machine
    extras: list[str] = []  # what its training has beyond shuffled rows and a loss, such as a sampler
    command: Command | None = None  # if it describes one. Its rows and steps are then guesses.


class Profile(Record):
    seconds_by_part: dict[str, float]  # of one step
    flops_per_sample: float  # matrix multiplications and convolutions only
    matmul_flops_per_second: float  # of one large matrix product, on the same devices at the same precision


class LaterEpochs(Record):
    """The pace once the first epoch has left its rows in memory."""

    after_samples: int
    samples_per_second: float


class Measurement(Record):
    """A few seconds of steps with some settings."""

    settings: dict[str, Any]
    status: Literal["completed", "out_of_memory", "failed"] = "completed"
    message: str | None = None
    samples_per_second: float = 0
    startup_seconds: float = 0  # building, compiling, and what the first steps take more than later ones
    later_epochs: LaterEpochs | None = None
    peak_memory_bytes: int = 0
    profile: Profile | None = None


class Timeline(Record):
    """What the framework's profiler saw of a step, in seconds. Its own overhead is in them."""

    operators: dict[str, float]  # each without those that it calls
    copies_seconds: float = 0  # between the host and the device
    collectives_seconds: float = 0  # which may overlap with the backward pass


class StepProfile(Stored):
    """What `profile` finds."""

    recipe: Recipe
    measurement: Measurement
    timeline: Timeline
    world_size: int
    tunable: list[str]
    decodes_rows: bool
    data_label: str | None
    machine: Machine


class Probe(Identified):
    measurements: list[Measurement]


class Timing(Identified):
    """What `bench` measures of a workload."""

    metrics: dict[str, float]
    window: tuple[float, float]  # the times of day between which the throughput was measured
    machine: Machine
    data_label: str | None


class BatchChoice(Stored):
    """What `--batch-size auto` picked."""

    settings: dict[str, Any]  # changes to the recipe
    explanation: list[str]
    measurements: list[Measurement]


class Trace(Stored):
    """A few steps in detail, to compare world sizes by."""

    row_checksums: list[int]  # of each step's row numbers
    losses: list[Score]
    gradient_norms: list[Score]
    metrics: dict[str, Score]


class Predictions(Stored):
    rows: int
    columns: list[str]
    origin: str  # of the rows


class Port(Record):
    """An input or an output of an exported model."""

    name: str
    type: str
    shape: list[int | None]  # None for an axis of any size


class Exported(Stored):
    inputs: list[Port]
    outputs: list[Port]
    differences: dict[str, float]  # by format, from the trained model, as a share of an output's largest value


class RankSeen(Record):
    host: str
    device: str
    name: str
    memory_bytes: int
    cores: int
    torch: str


class AllReduce(Record):
    backend: str
    correct: bool
    latency_seconds: float
    bytes: int
    bus_bytes_per_second: float


class Examination(Stored):
    """What `doctor` finds."""

    machine: Machine
    ranks: list[RankSeen]
    all_reduce: AllReduce | None
    torch_cuda: str | None = None  # the version that torch was built for


class Failure(Stored):
    """Why a rank stopped."""

    kind: Literal["input", "unsupported", "out_of_memory", "failed", "lost_peer"]
    message: str
    time: float

    def error(self) -> Exception:
        kinds = {"input": InputError, "unsupported": UnsupportedError, "out_of_memory": OutOfMemoryError}
        return kinds.get(self.kind, RunError)(self.message)
