"""A MkDocs hook that fills in the reference from the code, so that each flag and recipe key is described once.

A page asks for a part with a comment: `<!-- commands -->`, or `<!-- recipe keys from lr to steps -->`.
"""

import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from typer.main import get_command

from rampup.cli.app import app
from rampup.recipe import Recipe

_COMMANDS = "<!-- commands -->"
_RECIPE_KEYS = re.compile(r"<!-- recipe keys from (\w+) to (\w+) -->")


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = _RECIPE_KEYS.sub(lambda found: _recipe_table(found[1], found[2]), markdown)
    if _COMMANDS in markdown:
        sections = [_section(name, command) for name, command in _commands("rampup", get_command(app))]
        markdown = markdown.replace(_COMMANDS, "\n\n".join(sections))
    return markdown


def _recipe_table(first: str, last: str) -> str:
    fields = Recipe.model_fields
    keys = list(fields)
    chosen = keys[keys.index(first) : keys.index(last) + 1]
    rows = [(f"`{key}`", _as_typed(fields[key].default), fields[key].description or "") for key in chosen]
    return _table(("Key", "Default", "Meaning"), rows)


def _as_typed(default: object) -> str:
    """Spells a default as `--set` takes it."""
    if default in (None, ()):
        return "unset"
    text = ",".join(map(str, default)) if isinstance(default, tuple) else str(default)
    return f"`{text.lower()}`"


def _commands(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from _commands(f"{name} {word}", inner)


def _section(name: str, command: Any) -> str:
    parts = [f"## {name}", inspect.cleandoc(command.help), command.epilog]
    types = get_type_hints(inspect.unwrap(command.callback)) if command.callback else {}
    panels: dict[str | None, list[tuple[str, str]]] = {None: []}
    for parameter in command.params:
        if not parameter.hidden:
            row = (_usage(parameter), _meaning(parameter, types.get(parameter.name)))
            panels.setdefault(parameter.rich_help_panel, []).append(row)
    parts += [_table((title or "Argument or flag", "Meaning"), rows) for title, rows in panels.items() if rows]
    return "\n\n".join(parts)


def _usage(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"`{parameter.metavar or parameter.name.upper()}`"
    value = f" {parameter.metavar}" if parameter.metavar else ""
    return ", ".join(f"`{flag}{value}`" for flag in parameter.opts)


def _meaning(parameter: Any, annotation: object) -> str:
    text = re.sub(r"--\w[\w=-]*", r"`\g<0>`", parameter.help or "")
    if choices := _choices(annotation):
        text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    if isinstance(parameter.default, str | int | float | Path) and not isinstance(parameter.default, bool):
        text += f" The default is `{parameter.default}`."
    return text


def _choices(annotation: object) -> tuple[str, ...]:
    literals = [each for each in (annotation, *get_args(annotation)) if get_origin(each) is Literal]
    return get_args(literals[0]) if literals else ()


def _table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [headings, ("---",) * len(headings), *rows]
    return "\n".join("| " + " | ".join(" ".join(cell.split()) for cell in line) + " |" for line in lines)
