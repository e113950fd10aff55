"""The two ways in which rampup fails. Every message names the cause and the way out."""

from collections.abc import Iterable
from difflib import get_close_matches

from rampup.secrets import redacted


class _WithoutSecretsError(Exception):
    def __init__(self, message: object = "") -> None:
        super().__init__(redacted(str(message)))


class InputError(_WithoutSecretsError, ValueError):
    """A setting, a file or a workload is wrong. The command exits with 2."""


class UnsupportedError(InputError):
    """The hardware lacks a precision. To a sweep, that is a result."""


class NewerFormatError(InputError):
    """A later rampup wrote the file, so it must be neither read nor replaced."""


class RunError(_WithoutSecretsError, RuntimeError):
    """A run started and could not finish. The command exits with 1."""


class OutOfMemoryError(RunError):
    """A run needed more memory than there is. To a search, that is a result."""


def unknown(what: str, name: str, choices: Iterable[str]) -> InputError:
    """An error for a name that is not among `choices`, with the nearest one and the full list."""
    valid = sorted(choices)
    nearest = get_close_matches(name, valid, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(valid) or '(none)'}.")


def silenced(error: Exception) -> Exception:
    """Marks an error that another rank shows, so that the command does not show it again."""
    error.silent = True  # type: ignore[attr-defined]
    return error


def require_format(where: object, found: object, newest: int) -> None:
    if str(found) not in map(str, range(1, newest + 1)):
        raise NewerFormatError(
            f"{where} has format {found} and this rampup reads up to format {newest}. Upgrade rampup."
        )
