"""Tokens and passwords. They travel in the environment, and whatever is stored or shown names the variable instead."""

import itertools
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

_PREFIX = "RAMPUP_SECRET_"
REFERENCE = re.compile(rf"\$\{{({_PREFIX}[A-Z0-9_]+)\}}")

# A guess. A shorter value is hidden where it was given, but a search for it would also find ordinary words and numbers.
_LEAST_SEARCHED_LENGTH = 6

_PASSWORD_NAME = re.compile(
    r"(.*_)?(pass|\w*password|passwd|passphrase|secret|credentials?|authorization|(api|access|secret|private)_?key)"
)
# These also name a vocabulary's `pad_token` and a table's `sort_key`, so the value must look drawn at random too.
_TOKEN_NAME = re.compile(r".*token|(.*_)?(key|auth|pat|pwd|bearer|cookie|sas|sig|signature|jwt)")
_ORDINARY_NAME = re.compile(
    r"(.*_)?(pad|mask|unk|bos|eos|sep|cls|start|end|stop|special|blank|image)_token|"
    r"(.*_)?(sort|group|join|index|primary|partition|label|target|input|feature|image|text|metric)_key"
)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S{8,}|\S{20,}|Bearer \S+")
# In any text: a URL's password or signature, a secret in a line of shell, a header or JSON, and the tokens of
# Hugging Face, OpenAI, GitHub, GitLab, Slack and AWS.
_IN_TEXT = re.compile(
    r"://[^/\s:@]*:(?P<password>[^/\s]+)@"
    r"|https?://(?P<user>[\w-]{20,})@"
    r"|[?&;](?i:[\w-]*(?:token|password|pwd|secret|signature|sig|api_?key))=(?P<query>[^&;\s'\"]+)"
    r"|(?<![\w-])--(?i:[\w-]*(?:password|secret|api.?key|(?:hf|auth|api|access).token)|token)"
    r"[= ]['\"]?(?P<flag>[\w.+/~-]{6,})"
    r"|\b[A-Z_]*(?:PASSWORD|SECRET|API_KEY|ACCESS_KEY|_TOKEN)=['\"]?(?P<variable>[\w.+/~-]{6,})"
    r"|(?i:password|passwd|secret|api.?key|(?:hf|auth|api|access).token)"
    r"(?:=|:|['\"]: ?(?=['\"]))['\"]?(?P<entry>[\w.+/~!@#%*-]{6,})"
    r"|\bBearer (?P<bearer>[\w.+/~-]{16,})"
    r"|\b(?P<token>(?:hf_|gh[pousr]_|AKIA)[A-Za-z0-9]{16,}|(?:sk-|github_pat_|glpat-|xox[abp]-)[\w-]{20,})"
)


def is_secret(name: str, value: object) -> bool:
    """Whether all of an option's or a variable's value is a secret, going by its name."""
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        return False
    text = str(value)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower().strip("_")
    if name.startswith(_PREFIX.lower()):
        return True
    if REFERENCE.fullmatch(text) or text.lower() in ("true", "false", "none") or os.path.exists(text):  # noqa: PTH110
        return False
    if _PASSWORD_NAME.fullmatch(name):
        return True
    if name == "token" or name.endswith(("hf_token", "auth_token", "api_token", "access_token")):
        return len(text) >= _LEAST_SEARCHED_LENGTH
    return bool(_TOKEN_NAME.fullmatch(name) and not _ORDINARY_NAME.fullmatch(name) and _RANDOM.fullmatch(text))


def hidden(name: str, value: Any) -> Any:
    """A value as it may be stored: each secret in it moves to the environment, and leaves a reference."""
    if isinstance(value, Mapping):
        return {key: hidden(str(key), each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [hidden(name, each) for each in value]
    if is_secret(name, value):
        return _kept(name, str(value))
    if not isinstance(value, str):
        return value
    return _with_secrets_replaced(value, partial(_kept, name))


def revealed(value: Any) -> Any:
    """The value that `hidden` was given. Raises `KeyError` with the name of a variable that is not set."""
    if isinstance(value, Mapping):
        return {key: revealed(each) for key, each in value.items()}
    if isinstance(value, list):
        return [revealed(each) for each in value]
    return REFERENCE.sub(lambda found: os.environ[found[1]], value) if isinstance(value, str) else value


def redacted(text: str) -> str:
    """Text as it may be shown: without the secrets of the environment, or anything else that looks like one."""
    return _with_secrets_replaced(text, lambda secret: "***")


@contextmanager
def printing_no_secrets() -> Iterator[None]:
    """Redacts what Python code prints or logs meanwhile. The streams stay the same objects, since loggers hold them."""
    streams: list[Any] = [stream for stream in (sys.stdout, sys.stderr) if hasattr(stream, "__dict__")]
    originals = [stream.write for stream in streams]
    for stream, write in zip(streams, originals, strict=True):
        stream.write = partial(_write_redacted, write)
    try:
        yield
    finally:
        for stream, write in zip(streams, originals, strict=True):
            stream.write = write


def _write_redacted(write: Callable[[str], int], text: str) -> int:
    write(redacted(text) if isinstance(text, str) else text)
    return len(text)


def hidden_words(words: Sequence[str]) -> list[str]:
    """A command's words, with secrets hidden in the forms `name=value` and `--name value`."""
    result = []
    for before, word in itertools.pairwise(["", *words]):
        if assignment := re.fullmatch(r"((?:--set=)?)([\w.-]+)=(.*)", word, re.DOTALL):
            flag, name, value = assignment.groups()
            result.append(f"{flag}{name}={hidden(name, value)}")
        else:
            follows_flag = re.fullmatch(r"--?[\w.-]+", before) and not word.startswith("-")
            result.append(hidden(before if follows_flag else "word", word))
    return result


def shell_line(words: Sequence[str]) -> str:
    """`shlex.join`, but the shell takes each secret from the environment."""
    return " ".join(map(shell_word, hidden_words(words)))


def shell_word(word: str) -> str:
    """`shlex.quote`, but the shell expands the references to secrets, and stops if one is not set."""
    texts_and_variables = REFERENCE.split(word)
    quoted = [shlex.quote(text) if text else "" for text in texts_and_variables[::2]]
    expanded = [f'"${{{variable}:?}}"' for variable in texts_and_variables[1::2]]
    return "".join(itertools.chain(*itertools.zip_longest(quoted, expanded, fillvalue=""))) or "''"


def hidden_in_shell(line: str) -> str:
    """A line of shell that takes each of its secrets from the environment."""

    def expanded(found: re.Match[str]) -> str:
        in_single_quotes = found.string.count("'", 0, found.start()) % 2
        return f"'\"{found[0]}\"'" if in_single_quotes else found[0]

    return REFERENCE.sub(expanded, hidden("shell", line))


def kept_secrets() -> dict[str, str]:
    """The variables that `hidden` has set, for a process that was started before."""
    return {name: value for name, value in os.environ.items() if name.startswith(_PREFIX)}


def _kept(name: str, secret: str) -> str:
    """Puts a secret into a variable that is named after it, and returns the reference."""
    stem = _PREFIX + re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_")
    variables = (stem if number == 1 else f"{stem}_{number}" for number in itertools.count(1))
    variable = next(each for each in variables if os.environ.setdefault(each, secret) == secret)
    return f"${{{variable}}}"


def _with_secrets_replaced(text: str, replacement: Callable[[str], str]) -> str:
    """Finds the values of the environment's secret variables, and what has the form of a secret."""

    def replaced(found: re.Match[str]) -> str:
        start, stop = found.span(found.lastgroup or 0)
        secret = found.string[start:stop]
        if "${" in secret:  # It is a reference to a variable already.
            return found[0]
        return found.string[found.start() : start] + replacement(secret) + found.string[stop : found.end()]

    known = [
        value
        for name, value in os.environ.items()
        if len(value) >= _LEAST_SEARCHED_LENGTH and value in text and is_secret(name, value)
    ]
    for secret in sorted(known, key=len, reverse=True):
        text = text.replace(secret, replacement(secret))
    return _IN_TEXT.sub(replaced, text)
