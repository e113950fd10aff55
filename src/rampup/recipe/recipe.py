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
    """How to train a workload. The defaults are a plain, eager PyTorch loop; `docs/recipes.md` explains each key."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    optimizer: str = "adam"
    lr: Positive = 1e-3
    batch_size: Count = 64
    epochs: Positive = 1
    steps: Count | None = None

    momentum: Fraction = 0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: Annotated[float, Field(ge=0)] = 0
    trust: Positive = 0.001
    clip_norm: Positive | None = None
    table_lr_factor: Positive = 1

    lr_scaling: Literal["none", "linear", "sqrt"] = "none"
    base_batch_size: Count | None = None
    warmup: Fraction = 0
    decay: Literal["none", "linear", "cosine"] = "none"
    cooldown: Share | None = None
    average: Share | None = None
    grow_batch: Count = 1

    precision: Literal["fp32", "tf32", "bf16", "fp16", "auto"] = "fp32"
    fused: bool | tuple[FusedPart, ...] = False
    sparse: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    compile_cache: bool = False
    channels_last: bool = False
    resident: bool = False
    group_by_length: bool = False
    micro_batch_size: Count | None = None
    checkpoint_activations: bool = False
    batch_norm: Literal["synced", "local"] = "synced"
    devices: Count = 1
    nodes: Count = 1
    strategy: Literal["ddp", "fsdp", "dp"] = "ddp"
    shard_tables: bool = False
    threads: Count | None = None
    workers: Annotated[int, Field(ge=0)] = 0

    eval_every: Positive = 1
    target: float | None = None
    patience: Count | None = None
    max_steps: Count | None = None
    checkpoint_seconds: Positive = 600
    stall_seconds: Annotated[float, Field(ge=1)] = 600

    command_choices: tuple[str, ...] = ()  # as NAME=VALUE, for the marks of a command that `scale` tunes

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
