"""The settings of one training run."""

import math
from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from rampup.errors import InputError, unknown

Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
FusedPart = Literal["optimizer", "allocator", "lookups", "dropout", "lstm", "denormals", "autotuner"]

OPTIMIZER_PREFIX = "optimizer."  # of the name of an optimizer's entry point

# Workloads often have an option of such a name. Where the workload's function has that parameter, `--set` means it.
SHARED_NAMES = ("steps", "cooldown", "average", "resident", "channels_last", "group_by_length")


@cache
def registered_techniques() -> EntryPoints:
    return entry_points(group="rampup.techniques")


@cache
def registered_optimizers() -> dict[str, EntryPoint]:
    """Gives them by the name that a recipe holds, which is in lower case."""
    entries = (entry for entry in registered_techniques() if entry.name.startswith(OPTIMIZER_PREFIX))
    return {entry.name.removeprefix(OPTIMIZER_PREFIX).lower(): entry for entry in entries}


def optimizer_names() -> list[str]:
    return sorted(registered_optimizers())


class Recipe(BaseModel):
    """How to train a workload. The defaults are a plain, eager PyTorch loop.

    The text under each key is its description in `docs/recipes.md`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    optimizer: str = "adam"
    """The rule that updates the weights: `sgd`, `adam`, `adamw`, `lars`, `lamb`, `novograd`, `muon`, `soap`, or one
    that you install. `own` stands for a workload's optimizer of any other kind."""
    lr: Positive = 1e-3
    """The learning rate at its peak."""
    batch_size: Count = 64
    """The global batch: the rows of one step, over all devices together."""
    epochs: Positive = 1
    """The length of the run, in passes over the training rows. It may be a fraction."""
    steps: Count | None = None
    """The length of the run in optimizer steps, in place of `epochs`."""

    momentum: Fraction = 0
    """The momentum of SGD and LARS."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """The two decay rates of Adam, AdamW, LAMB, NovoGrad and SOAP. The first is also Muon's momentum."""
    eps: Positive = 1e-8
    """What those optimizers add to a denominator, so that it is never 0."""
    weight_decay: Annotated[float, Field(ge=0)] = 0
    """Shrinks the weights at each step. It is decoupled from the gradient in AdamW, LAMB, NovoGrad, Muon and SOAP."""
    trust: Positive = 0.001
    """The trust coefficient of LARS."""
    clip_norm: Positive | None = None
    """Clips the norm of the whole batch's gradient to this value."""
    table_lr_factor: Positive = 1
    """Multiplies the learning rate of embedding tables."""

    lr_scaling: Literal["none", "linear", "sqrt"] = "none"
    """Lets the rate follow the batch: `linear` multiplies `lr` by `batch_size / base_batch_size`, and `sqrt` by the
    square root of that."""
    base_batch_size: Count | None = None
    """The batch size that `lr` was tuned for. If it is unset and you change `batch_size`, it is the old batch size."""
    warmup: Fraction = 0
    """The first share of the run, over which the rate rises linearly to its peak."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """How the rate falls to 0 after the warm-up: `linear` or `cosine`. With `none` it stays at its peak."""
    cooldown: Share | None = None
    """The last share of the run, over which `decay` acts. Until then the rate stays at its peak. It replaces a
    workload's own `schedule`."""
    average: Share | None = None
    """Scores and saves a moving average of the weights over this share of the run. It costs a copy of the model."""
    grow_batch: Count = 1
    """Doubles the batch, and the rate with it, whenever `decay` has halved the rate. The batch grows to at most this
    many times `batch_size`."""

    precision: Literal["fp32", "tf32", "bf16", "fp16", "auto"] = "fp32"
    """The number format of the arithmetic: `fp32`, `tf32`, or mixed precision with `bf16` or `fp16`. `auto` picks the
    best that the hardware has."""
    fused: bool | tuple[FusedPart, ...] = False
    """Faster kernels with the same mathematics: `true` for all, or some parts, as in `optimizer,lookups`."""
    sparse: bool = False
    """Updates only the rows that a step touched, in `nn.Embedding` and `nn.EmbeddingBag` of 10,000 rows or more."""
    compile: bool = False
    """Runs the loss through `torch.compile`. The first step and an epoch's short last batch run eagerly."""
    cuda_graphs: bool = False
    """Replays a whole step as one CUDA graph, with or without `compile`."""
    compile_cache: bool = False
    """In JAX, keeps up to 1 GiB of compiled programs in your cache folder, unless you have set up a cache yourself."""
    channels_last: bool = False
    """Lays out 2-D convolutions with the channels innermost."""
    resident: bool = False
    """Keeps arrays on the GPU, and decodes each row of a `Dataset` only once."""
    group_by_length: bool = False
    """Makes batches from rows of similar lengths, and trims their padding."""
    micro_batch_size: Count | None = None
    """The most rows on one device at a time. Gradients are accumulated, so the step stays the same."""
    checkpoint_activations: bool = False
    """Saves memory by computing activations again in the backward pass."""
    batch_norm: Literal["synced", "local"] = "synced"
    """Takes batch norm's statistics from the global batch (`synced`), or from each rank's micro-batch (`local`)."""
    devices: Count = 1
    """The GPUs on each node, or the processes on a CPU."""
    nodes: Count = 1
    """The nodes of a Slurm job to train on."""
    strategy: Literal["ddp", "fsdp", "dp"] = "ddp"
    """How devices share the work. `ddp` gives each a copy of the model, `fsdp` shards it, and `dp` is DataParallel."""
    shard_tables: bool = False
    """Spreads the rows of large embedding tables over the ranks."""
    threads: Count | None = None
    """The CPU threads of each rank. By default the ranks share all cores, and a single rank keeps your
    `torch.set_num_threads`. If a core is left over, batches are read ahead on it."""
    workers: Annotated[int, Field(ge=0)] = 0
    """The processes that decode rows for each rank."""

    eval_every: Positive = 1
    """The epochs between two validations. There is always one at the end."""
    target: float | None = None
    """Stops the run when validation reaches this quality."""
    patience: Count | None = None
    """Stops the run after this many validations in a row without a new best."""
    max_steps: Count | None = None
    """Stops the run after this many steps, and leaves a checkpoint. It does not shorten the schedule."""
    checkpoint_seconds: Positive = 600
    """The time between two checkpoints."""
    stall_seconds: Annotated[float, Field(ge=1)] = 600
    """The time without progress after which a run counts as hung, and is ended."""

    command_choices: tuple[str, ...] = ()
    """Only in the records of a command's search: the value of each `{NAME=a|b}` mark, as `NAME=VALUE`."""

    def __init__(self, /, **settings: Any) -> None:
        for key in settings:
            if key not in Recipe.model_fields:
                raise unknown("recipe key", key, Recipe.model_fields)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError(_first_problem(error)) from None

    @field_validator("optimizer", "lr_scaling", "decay", "precision", "batch_norm", "strategy", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else "none" if value is None else value

    @field_validator("optimizer")
    @classmethod
    def _is_installed(cls, name: str) -> str:
        if name != "own" and name not in registered_optimizers():
            raise ValueError(f"Choose {', '.join(optimizer_names())} or own, or install the package that has it")
        return name

    @field_validator("fused", mode="wrap")
    @classmethod
    def _all_or_some_parts(cls, value: object, validate: Callable[[object], object]) -> object:
        """Puts the parts in one order, so that the same parts make the same recipe."""
        known = get_args(FusedPart)
        if isinstance(value, str) and (value in known or "," in value):
            value = [part.strip() for part in value.split(",")]
        try:
            fused = validate(value)
        except ValidationError:
            raise ValueError(f"Give true, false, or any of {', '.join(known)}") from None
        if isinstance(fused, tuple):
            return tuple(part for part in known if part in fused) or False
        return fused

    @model_validator(mode="after")
    def _has_the_decay_that_it_shapes(self) -> Self:
        if self.grow_batch > 1 and self.decay == "none":
            raise ValueError("grow_batch follows the decay curve, so it needs decay=linear or decay=cosine")
        if self.cooldown and self.decay == "none":
            raise ValueError("cooldown says when the decay acts, so it needs decay=linear or decay=cosine")
        if self.grow_batch > 1 and self.steps:
            raise ValueError("grow_batch changes the number of steps, so give the length in epochs")
        return self

    @model_validator(mode="after")
    def _one_process_can_do_it(self) -> Self:
        if self.strategy == "dp" and (self.nodes > 1 or self.compile or self.checkpoint_activations):
            raise ValueError(
                "strategy=dp is one eager process, so nodes, compile and checkpoint_activations need strategy=ddp"
            )
        return self

    def replace(self, **changes: Any) -> "Recipe":
        """A copy with `changes`. Under a scaling rule, `lr` goes on referring to the batch size it was given for.

        New `epochs` take the place of a length in `steps`.
        """
        if "epochs" in changes:
            changes = {"steps": None, **changes}
        rule = changes.get("lr_scaling", self.lr_scaling)
        if rule not in ("none", None) and self.base_batch_size is None and "batch_size" in changes:
            changes = {"base_batch_size": self.batch_size, **changes}
        return Recipe(**{**self.model_dump(), **changes})

    @property
    def peak_lr(self) -> float:
        """The rate after scaling, before warm-up and decay. Only the global batch counts, never the device count."""
        growth = self.batch_size / (self.base_batch_size or self.batch_size)
        return self.lr * {"none": 1, "linear": growth, "sqrt": math.sqrt(growth)}[self.lr_scaling]

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes // self.replicas

    @property
    def replicas(self) -> int:
        """The devices that one rank drives."""
        return self.devices if self.strategy == "dp" else 1

    def fuses(self, part: FusedPart) -> bool:
        return self.fused if isinstance(self.fused, bool) else part in self.fused

    def changes_from(self, other: "Recipe") -> dict[str, Any]:
        """The settings in which this recipe differs from `other`."""
        return {key: value for key, value in self if value != getattr(other, key)}


def checked_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Changes to a recipe that is not known yet, each checked alone and converted to plain values."""
    whole = Recipe(**{"decay": "linear", **settings}).model_dump(mode="json")  # That recipe may bring the decay.
    return {key: whole[key] for key in settings}


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return f"{message}."
    return f"{problem['loc'][0]}={problem['input']!r} is not valid. {message}."
