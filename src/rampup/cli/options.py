"""The flags that the commands share."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rampup.errors import InputError

_NOT_PASSED_ON = ("assignments", "as_json")


def _recipe_flag(text: str) -> Any:
    return Option(help=text, rich_help_panel="Changes to the recipe", show_default=False)


Workload = Annotated[
    str, Argument(help="A built-in name such as ncf or sessions, or file.py[:name].", show_default=False)
]
Data = Annotated[str | None, Option(help="A path, a quoted pattern or a published name such as ml-1m.")]
RecipeName = Annotated[str, Option("--recipe", help="prototype, fast, or a YAML file.")]
Nodes = Annotated[int | None, Option(help="Nodes of the Slurm job that this runs in. --devices is for each.")]
Seed = Annotated[int, Option(help="Fixes the initial weights, the order of rows and random transforms.")]
Out = Annotated[Path | None, Option(help="The run folder. The default is a new one under runs/.", readable=False)]
Resume = Annotated[bool, Option("--resume", help="Continue what is in --out.")]
SameCode = Annotated[
    bool, Option("--same-code", help="Reuse earlier work although the code has changed, since the change is harmless.")
]
InitFrom = Annotated[Path | None, Option(metavar="RUN", help="Start from the weights of a finished run.")]
DryRun = Annotated[bool, Option("--dry-run", help="Load everything and show the plan, but do not train.")]
Track = Annotated[
    list[str] | None, Option(help="Also send the run to mlflow, tensorboard or wandb.", show_default=False)
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout, and all else on stderr.")]

BatchSize = Annotated[str | None, _recipe_flag("The global batch, over all devices. For train, also auto.")]
Lr = Annotated[float | None, _recipe_flag("The learning rate.")]
Optimizer = Annotated[str | None, _recipe_flag("An installed one, such as sgd or adamw; or own for the workload's.")]
Epochs = Annotated[float | None, _recipe_flag("Passes over the training rows; a fraction is allowed.")]
Precision = Annotated[str | None, _recipe_flag("fp32, tf32, bf16, fp16 or auto.")]
Set = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Any other recipe key or workload option. Repeat it for more.",
        rich_help_panel="Changes to the recipe",
    ),
]


def arguments(function: Callable[..., Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Turns a command's flags into all the arguments of its function."""
    return _given(flags) | changes_for(function, flags)


def changes_for(function: Callable[..., Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Gives a function's `changes`: the flags for which it has no argument, and the `--set` values."""
    named = set(inspect.signature(function).parameters) - {"changes"}
    others = {name: value for name, value in _given(flags).items() if name not in named}
    return changes(flags["assignments"], named, **others)


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None and name not in _NOT_PASSED_ON}


def changes(assignments: list[str] | None, reserved: set[str], **given: Any) -> dict[str, Any]:
    """The flags that were `given`, and the `--set` values as text, which is converted where its type is known."""
    for assignment in assignments or ():
        name, equals, text = (part.strip() for part in assignment.partition("="))
        key = name.replace("-", "_")
        if not key or not equals:
            raise InputError(f"--set {assignment!r} is not of the form KEY=VALUE, as in --set warmup=0.1.")
        if key in reserved:
            raise InputError(f"{name} is not set with --set. See --help for its flag.")
        if key in given:
            raise InputError(f"{name} is given twice. Keep one.")
        given[key] = _value(key, text)
    return given


def _value(key: str, text: str) -> Any:
    from rampup.recipe import Recipe

    if key == "betas" or (key == "fused" and "," in text):
        return [part.strip() for part in text.strip("[]()").split(",")]
    return None if key in Recipe.model_fields and text.lower() in ("none", "null") else text
