"""A YAML file as plain values that remember their lines.

ruamel only parses it. Its loaders give `off`, `10_000` and dates other types, which would rename stored runs.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from rampup.errors import InputError
from rampup.text import UNDECODED, read_text

MAX_BYTES, MAX_VALUES = 2**18, 100_000

Place = Sequence[str | int]

_WORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "false": False,
    "no": False,
    "off": False,
    "null": None,
    "~": None,
    "": None,
}


class Document:
    """No message quotes the file's text around a fault, since a key may be in it."""

    def __init__(self, path: Path) -> None:
        self.path, self._values = path, 0
        self.written: dict[tuple[str | int, ...], str] = {}  # each scalar's own text
        self._lines: dict[tuple[str | int, ...], int] = {}
        try:
            if path.stat().st_size > MAX_BYTES:
                raise InputError(f"{path} is over {MAX_BYTES // 1024} KiB, the limit for a sweep. Split it.")
            root = YAML(typ="safe", pure=True).compose(read_text(path))
            self.content = root and self._plain(root, ())
        except OSError as error:
            raise InputError(
                f"Cannot read {path}: {error.strerror}. `rampup bench --init` writes such a file."
            ) from None
        except MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise InputError(f"{path}{line}: {error.problem}. Correct the YAML.") from None
        except YAMLError:
            raise InputError(f"{path} is not YAML text. Is it the right file?") from None
        except RecursionError:
            raise InputError(f"{path} is nested too deeply, or an alias contains itself. Flatten it.") from None

    def error(self, place: Place, problem: object) -> InputError:
        """At the line of `place`, or of the nearest thing that holds it."""
        line = next(filter(None, (self._lines.get(tuple(place[:n])) for n in range(len(place), 0, -1))), 1)
        return InputError(f"{self.path}, line {line}: {problem}")

    def _plain(self, node: Node, place: tuple[str | int, ...]) -> Any:
        self._lines.setdefault(place, node.start_mark.line + 1)
        self._values += 1
        if self._values > MAX_VALUES:
            raise InputError(f"With its aliases spelt out, {self.path} has over {MAX_VALUES:,} values. Use fewer.")
        if isinstance(node, ScalarNode):
            if UNDECODED in node.value:
                raise InputError(f"{self.path}, line {node.start_mark.line + 1} is not UTF-8. Save the file as that.")
            self.written[place] = node.value
            return node.value if node.style else _typed(node.value)
        if not isinstance(node, MappingNode):
            return [self._plain(each, (*place, number)) for number, each in enumerate(node.value)]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                raise InputError(
                    f"{self.path}, line {line}: a key must be a word. Put text that starts with {{ in quotes."
                )
            if key.value == "<<":
                for each in [value] if isinstance(value, MappingNode | ScalarNode) else value.value:
                    if not isinstance(each, MappingNode):
                        raise InputError(f"{self.path}, line {line}: << merges mappings only. Correct it.")
                    merged = self._plain(each, place) | merged
                continue
            first, self._lines[*place, key.value] = self._lines.get((*place, key.value)), line
            found = self._plain(value, (*place, key.value))
            if own.setdefault(key.value, found) != found:
                raise InputError(f"{self.path}, line {line}: {key.value} has another value on line {first}. Keep one.")
        return merged | own


def _typed(text: str) -> Any:
    """`01` is 1, `1e-4` is a number, and `0.4 0.9` is text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        return int(text)
    return float(text) if re.fullmatch(r"[-+]?([0-9]{1,18}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", text) else text
