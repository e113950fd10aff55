"""The marks in a command's words, such as `{lr=0.001}`, which say what `scale` may change."""

import math
import re
from collections.abc import Mapping, Sequence

from rampup.errors import InputError, unknown

NUMBERS = ("lr", "batch_size", "epochs", "steps", "warmup_steps", "weight_decay")
BARE = ("seed", "out")  # rampup gives these their values.

_WHOLE = ("batch_size", "steps", "warmup_steps", "seed")
_MAY_BE_ZERO = ("warmup_steps", "weight_decay", "seed")
_BODY = r"([A-Za-z_][\w-]*)(?:=([^{}]*))?"
_MARK = re.compile(rf"\{{(?P<literal>\{{{_BODY}\}})\}}|(?<!\$)\{{{_BODY}\}}")


def marks_in(words: Sequence[str]) -> dict[str, str]:
    """Gives each mark's text by its name. A name may come again, bare or with the same text."""
    marks: dict[str, str] = {}
    for found in (found for word in words for found in _MARK.finditer(word) if not found["literal"]):
        name, text = _name(found), found[5] or ""
        if text and marks.get(name, "") not in ("", text):
            raise InputError(f"The mark {name} is {marks[name]} in one place and {text} in another. Give it one value.")
        marks[name] = marks.get(name) or text
    return marks


def require_sound(marks: Mapping[str, str]) -> None:
    for name, text in marks.items():
        if is_choice(text) and name not in BARE:
            continue
        if name not in (*NUMBERS, *BARE):
            raise InputError(
                f"{unknown('mark', name, (*NUMBERS, *BARE))} Any other name needs a choice, as in {{{name}=a|b}} "
                "within quotes. For braces that are only text, double them."
            )
        if name in NUMBERS or (name == "seed" and text):
            _require_number(name, text)
    if "seed" not in marks:
        raise InputError(
            "The command has no {seed}. A verdict compares runs on different seeds, so give the script's seed as in "
            "--seed {seed}."
        )
    if not marks.keys() - {*BARE, "warmup_steps", "weight_decay"}:
        raise InputError("The command marks nothing to change. Write today's values as in --lr {lr=0.001}.")
    if all(name in marks and not is_choice(marks[name]) for name in ("epochs", "steps")):
        raise InputError("The command marks both epochs and steps. Mark the one that sets the run's length.")


def is_choice(text: str) -> bool:
    return "|" in text


def filled(words: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """A word stays one word whatever fills it. One that an empty choice leaves empty is dropped."""

    def value(found: re.Match[str]) -> str:
        return found["literal"] or values[_name(found)]

    return [text for word in words if (text := _MARK.sub(value, word)) or not word]


def _name(found: re.Match[str]) -> str:
    return found[4].replace("-", "_")


def _require_number(name: str, text: str) -> None:
    try:
        value = int(text) if name in _WHOLE else float(text)
    except ValueError:
        value = -1
    if not 0 <= value < math.inf or (value == 0 and name not in _MAY_BE_ZERO):
        kind = "a whole number" if name in _WHOLE else "a number"
        least = "of 0 or more" if name in _MAY_BE_ZERO else "above 0"
        raise InputError(f"The mark {{{name}={text}}} needs today's value after the =, {kind} {least}.")
