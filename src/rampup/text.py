"""Turning bytes into text."""

import codecs
import io
import json
from pathlib import Path

from rampup.errors import InputError

UNDECODED = "\ufdd0"  # Stands for bytes that do not fit the encoding. Unicode keeps it out of real text.

codecs.register_error("rampup", lambda error: (UNDECODED, error.end))


def as_text(file: io.BufferedReader, encoding: str | None = None, newline: str | None = None) -> io.TextIOWrapper:
    """Reads UTF-8, 16 or 32, or else `encoding`. No code page is guessed: a guess can turn `ñ` into `ń` unseen."""
    try:
        return io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)), "rampup", newline)
    except LookupError:
        raise InputError(f"encoding={encoding} is not known. Use a name such as cp1252, cp1251 or gbk.") from None


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        return as_text(file).read()


def encoding_problem(encoding: str | None) -> str:
    return (
        f"is not {encoding or 'UTF-8'}. Save the file as UTF-8, or name its encoding, as in --set encoding=cp1252 "
        "(Western Windows), cp1250 (Central European), cp1251 (Cyrillic), gbk or shift_jis."
    )
