"""A sound file as one channel at the rate that a model wants."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.extras import require
from rampup.loader.paths import find_files

ENDINGS = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".sph")
MOST_SECONDS = 600  # of one clip

_DECLARED_AND_PRESENT = re.compile(
    r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE
)  # in libsndfile's log
_UNKNOWN_LENGTH = 0x7F000000  # Programs that write to a pipe declare about this many bytes, or more.


class Clip(NamedTuple):
    """A stretch of a sound file, in its own frames."""

    path: Path
    start: int
    frames: int
    rate: int

    @property
    def seconds(self) -> float:
        return self.frames / self.rate

    def samples_at(self, rate: int) -> int:
        return math.ceil(self.frames * rate / self.rate)

    def read(self, rate: int) -> NDArray[np.float32]:
        """Gives the mean of its channels, resampled."""
        with _opened(self.path) as file:
            file.seek(self.start)
            samples: NDArray[np.float32] = file.read(self.frames, "float32", always_2d=True).mean(1)
        if len(samples) < self.frames and self.path.suffix.lower() != ".mp3":  # Its header only estimates the length.
            raise _broken(self.path, "it is cut short")
        if not np.isfinite(samples).all():
            raise _broken(self.path, "it holds NaN or infinity")
        samples = np.pad(samples, (0, self.frames - len(samples)))
        if rate == self.rate:
            return samples
        return np.asarray(require("scipy.signal").resample_poly(samples, rate, self.rate), np.float32)


def clip_of(path: Path, offset: float = 0, duration: float | None = None) -> Clip:
    """Reads only the header. The offset and the duration are in seconds."""
    with _opened(path) as file:
        frames, rate, lengths = file.frames, file.samplerate, _DECLARED_AND_PRESENT.search(file.extra_info)
    if lengths and int(lengths[2]) + 1 < int(lengths[1]) < _UNKNOWN_LENGTH:
        raise _broken(path, "it is cut short")
    start = round(offset * rate)
    frames = frames - start if duration is None else min(frames - start, round(duration * rate))
    if frames <= 0 or start < 0:
        raise _broken(path, f"it has no sound from {offset:g} s on" if offset else "it has no sound")
    if frames > MOST_SECONDS * rate:
        raise InputError(f"{path} is over {MOST_SECONDS} s long, the limit for a clip. Cut it into utterances.")
    return Clip(path, start, frames, rate)


def find_sounds(path: Path) -> list[Path]:
    return [each.path for each in find_files([path], is_sound, "sound files")]


def is_sound(path: Path) -> bool:
    return path.suffix.lower() in ENDINGS


def as_wav(samples: NDArray[np.floating[Any]], rate: int) -> bytes:
    require("soundfile").write(file := io.BytesIO(), np.nan_to_num(samples).clip(-1, 1), rate, "PCM_16", format="WAV")
    return file.getvalue()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    soundfile = require("soundfile")
    try:
        with soundfile.SoundFile(path) as file:
            yield file
    except soundfile.LibsndfileError as error:
        raise _broken(path, error.error_string.rstrip(".")) from None


def _broken(path: Path, why: str) -> InputError:
    return InputError(f"{path} cannot be read as sound: {why}. Replace or remove it.")
