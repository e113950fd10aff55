"""The flags of `scale` for a script that stays as it is."""

import inspect
from collections.abc import Mapping
from typing import Annotated, Any

from rich.console import Console
from typer import Option

import rampup
from rampup.cli import options
from rampup.errors import InputError


def _flag(text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="For a command after --", show_default=False, **settings)


Valid = Annotated[
    str | None,
    _flag("A regular expression with one group, which finds the validation score in the output.", metavar="PATTERN"),
]
Test = Annotated[str | None, _flag("The same for the test score, which the search never sees.", metavar="PATTERN")]
LowerIsBetter = Annotated[bool, _flag("The scores are errors or losses.", "--lower-is-better")]
Timeout = Annotated[str | None, _flag("The time limit of each run, such as 30m.")]

_OWN = ("valid", "test", "lower_is_better", "timeout")
_NO_ARGUMENTS = ("workload", "more_words", "assignments", "as_json")


def arguments(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Turns the flags of `scale` into the arguments of `scale_command`."""
    given = {name: value for name, value in flags.items() if name not in _NO_ARGUMENTS and _is_given(name, value)}
    given = options.changes(flags["assignments"], reserved=set(flags), **given)
    for name in given.keys() - inspect.signature(rampup.scale_command).parameters.keys():
        flag = f"--{name.replace('_', '-')}" if name in flags else f"--set {name}"
        raise InputError(
            f"{flag} is for a workload, and not for a command. Leave it out. A script's own flags go after the --."
        )
    return {"words": [flags["workload"], *(flags["more_words"] or ())], **given}


def for_a_workload(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the flags without those of a command. The words after the workload are further references."""
    more_words, references = flags["more_words"] or (), flags["reference"] or ()
    if any(flags[name] for name in _OWN) or any("{" in word for word in more_words):
        raise InputError(r"A command needs --valid before its --, a pattern for its score such as 'accuracy: (\S+)'.")
    if more_words and not references:
        raise InputError(
            f"Unexpected argument {more_words[0]!r}. To name the data, use --data. To tune a command, give --valid."
        )
    kept = {name: value for name, value in flags.items() if name not in (*_OWN, "more_words")}
    return kept | {"reference": [*references, *more_words]}


def show_plan(console: Console, plan: dict[str, Any]) -> None:
    console.print(f"Prototype: {plan['prototype_command']}")
    console.print(f"Marks: {', '.join(plan['marks'])}. This was a dry run, so nothing was run or stored.")


def _is_given(name: str, value: Any) -> bool:
    return (
        value is not None and value is not False and value not in ((), []) and (name, value) != ("recipe", "prototype")
    )
