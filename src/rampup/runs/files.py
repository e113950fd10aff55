"""Stored files: versioned, and either whole or absent."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from rampup.errors import InputError, NewerFormatError, RunError, require_format

# JSON has no NaN, so a score that is not finite is stored as null.
Score = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Puts a failure to write into words."""
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error.strerror or str(error)) from None


def cannot_write(path: Path, reason: str) -> RunError:
    is_full = "space" in reason or "quota" in reason
    fix = "Free some space, and repeat the command with --resume." if is_full else "Check the folder and its disk."
    return RunError(f"Cannot write {path}: {reason}. {fix}")


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only once it is complete and, if `durable`, on disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        try:
            yield partial
            if durable:
                with partial.open("rb") as written:
                    os.fsync(written.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with replacing(path, durable) as partial:
        partial.write_text(text, encoding="utf-8")


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Stored(Record):
    """A record with a JSON file of its own. A class whose format changes gives `format` a higher default."""

    format: int = 1

    def write(self, path: Path, durable: bool = True) -> None:
        write_text(path, self.model_dump_json(indent=2) + "\n", durable)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            version = content["format"]
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Is this the folder of a finished run?") from None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged or was not written by rampup. Use another folder.") from None
        require_format(path, version, cls.model_fields["format"].default)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            problem = error.errors()[0]
            if isinstance(cause := problem.get("ctx", {}).get("error"), InputError):  # such as a missing optimizer
                raise InputError(f"{path}: {cause}") from None
            field = ".".join(map(str, problem["loc"]))
            raise InputError(f"{path} has no valid {field!r}: it is damaged, or from another command.") from None

    @classmethod
    def read_if_sound(cls, path: Path) -> Self | None:
        """Gives None for a file that is missing or damaged. One of a newer format is still an error."""
        try:
            return cls.read(path)
        except NewerFormatError:
            raise
        except InputError:
            return None
