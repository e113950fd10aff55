"""A foreign command's text. Whatever fills a placeholder stays text to the shell."""

import re
import shlex
from collections.abc import Mapping

BASH = ("bash", "-o", "pipefail", "-c")  # Or a failure before `| tee` would pass for success.
PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w-]*)\}")

_PIECE = re.compile(rf"{PLACEHOLDER.pattern}|\$\(|.", re.DOTALL)
# By what is open, such as a quote, what can open inside it.
_IN_A_SUBSHELL = ("$(", "(", '"', "'", "#")
_OPENERS = {"": ("$(", '"', "'", "#"), "$(": _IN_A_SUBSHELL, "(": _IN_A_SUBSHELL, '"': ("$(",), "'": ()}
_CLOSERS = {"$(": ")", "(": ")", '"': '"', "'": "'"}
_NUMBERS = re.compile(r"[-+.0-9eE]+( [-+.0-9eE]+)*")


def filled(command: str, values: Mapping[str, str]) -> str:
    """Fills the placeholders, each quoted as its place calls for. Only a list of numbers becomes several words."""
    pieces, within, escaped = [], [""], False
    for match in _PIECE.finditer(command):
        piece, quote = match[0], within[-1]
        starts_word = not command[match.start() - 1 : match.start()].strip()
        if quote == "#":  # a comment, in which a quote means nothing and no value is needed
            if piece == "\n":
                within.pop()
        elif match[1]:
            piece = ("\\" if escaped else "") + _quoted(values[match[1].replace("_", "-")], quote)
        elif escaped:
            pass
        elif piece == _CLOSERS.get(quote):
            within.pop()
        elif piece in _OPENERS[quote] and (piece != "#" or starts_word):
            within.append(piece)
        pieces.append(piece)
        escaped = match[0] == "\\" and not escaped and quote != "'"
    return "".join(pieces)


def _quoted(text: str, quote: str) -> str:
    if _NUMBERS.fullmatch(text) or shlex.quote(text) == text:
        return text
    return f"{quote}{shlex.quote(text)}{quote}" if quote in ("'", '"') else shlex.quote(text)
