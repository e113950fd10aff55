"""A training's copy in a bucket, from which another machine can resume it."""

import math
import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rampup.buckets import (
    MissingError,
    Object,
    address_of,
    download,
    in_parallel,
    listing,
    remove,
    root_of,
    upload,
)
from rampup.errors import InputError, RunError
from rampup.runs.files import replacing
from rampup.runs.folder import RunFolder, locked, shards_of

_ID, _SPEC, _MODEL, _RESULT = ".tracking-id", "spec.json", "model.safetensors", "result.json"
_BESIDE = ("batch.json", "metrics.jsonl", _MODEL)
_CHECKPOINT = re.compile(r"checkpoints/step-(\d+)-[0-9a-f]{8}\.safetensors")
_SHARD = re.compile(r"checkpoints/step-\d+-[0-9a-f]{8}\.shards/rank-\d+\.safetensors")
_KEPT = 2
_POLL_SECONDS, _RETRY_SECONDS = 0.2, 30


class Mirror:
    """Files go either way in an order that leaves a run to resume from, whenever the copying is cut off."""

    def __init__(self, place: str, data: str | None) -> None:
        if (address := address_of(place)) is None:
            raise InputError(f"--mirror-to {place} is not in a bucket. Give s3://BUCKET/FOLDER or gs://BUCKET/FOLDER.")
        if (source := address_of(data)) and address.is_relative_to(root_of(source)):
            raise InputError(f"--mirror-to {address} lies within --data, which it would change. Put it beside that.")
        self.address = address

    def bring(self, path: Path, resume: bool) -> Path:
        """Fetches the run into `path`, if the mirror is further on. Refuses to mix two runs."""
        names, folder = self._names(), RunFolder(path.absolute())
        if names and _ID not in names:
            raise InputError(f"{self.address} is not empty and holds no run. Choose a new folder for --mirror-to.")
        if _progress(names) < 0 and (not names or resume or self._has_same(_ID, folder)):
            return path
        if not resume:
            raise InputError(f"{self.address} already holds a run. Choose another --mirror-to, or pass --resume.")
        with locked(folder.path):
            if not self._has_same(_ID, folder) and any(each.name != "slurm" for each in path.glob("[!.]*")):
                raise InputError(f"{self.address} holds another run than {path}. Choose a new --out or --mirror-to.")
            if _progress(names) > _progress(_names_in(folder)):
                for some in _in_order(names):
                    list(in_parallel(lambda name: self._fetch(name, folder), some))
                if _progress(names) == math.inf:
                    folder.remove_checkpoints()
            elif _MODEL in names and self._has_ending_of(folder, names):
                size = folder.model.stat().st_size if folder.model.exists() else None
                if size != Object(self.address / _MODEL).size:
                    self._fetch(_MODEL, folder)
        return path

    @contextmanager
    def following(self, folder: RunFolder, say: Callable[[str], None]) -> Iterator[None]:
        """Sends each new checkpoint from a thread, and at the end the result. A bucket that is down stops no step."""
        folder.lasting_id()
        if not self._has_ending_of(folder, self._names()):
            upload(folder.tracking_id, self.address / _ID)  # A bucket that cannot be written shows before any step.
        ended = threading.Event()
        thread = threading.Thread(target=self._follow, args=(folder, ended, say), name="rampup-mirror", daemon=True)
        thread.start()
        try:
            yield
        except InputError:
            with suppress(InputError, RunError):  # The corrected command finds the place free.
                if self._names() == {_ID} and self._has_same(_ID, folder):
                    remove(self.address / _ID)
            raise
        finally:
            ended.set()
            thread.join()
        try:
            self._send(folder, has_ended=True)
        except (InputError, RunError) as error:
            advice = " --resume sends the rest." * isinstance(error, RunError)
            raise RunError(f"The run is safe in {folder.path}, but its mirror is behind. {error}{advice}") from None

    def _follow(self, folder: RunFolder, ended: threading.Event, say: Callable[[str], None]) -> None:
        sent = folder.saved_checkpoints()[-1:]
        while not ended.wait(_POLL_SECONDS):
            if (newest := folder.saved_checkpoints()[-1:]) and newest != sent:
                try:
                    with suppress(FileNotFoundError):  # A newer one has taken its place.
                        self._send(folder, has_ended=False)
                    sent = newest
                except (InputError, RunError) as error:
                    say(f"Warning: the mirror is behind, and the training goes on. {error}")
                    ended.wait(_RETRY_SECONDS)

    def _send(self, folder: RunFolder, has_ended: bool) -> None:
        if not self._has_same(_ID, folder):
            raise InputError(f"Another run has taken {self.address}. Choose another --mirror-to.")
        there, here = self._names(), _names_in(folder)
        if self._has_ending_of(folder, there) and _progress(here) == math.inf:
            return
        new = {name for name in here if name not in there or not name.startswith("checkpoints/")} - {_ID}
        for some in _in_order(new if has_ended else new - {_RESULT}):
            list(in_parallel(lambda name: upload(folder.path / name, self.address / name), some))
        checkpoints = sorted(filter(_CHECKPOINT.fullmatch, there | here))
        is_over = has_ended and _progress(here) == math.inf
        kept = () if is_over else tuple(name.removesuffix("safetensors") for name in checkpoints[-_KEPT:])
        for pattern in (_CHECKPOINT, _SHARD):
            old = [self.address / name for name in there if pattern.fullmatch(name) and not name.startswith(kept)]
            list(in_parallel(remove, old))

    def _fetch(self, name: str, folder: RunFolder) -> None:
        (path := folder.path / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            download(self.address / name, partial)

    def _names(self) -> set[str]:
        return {"/".join(each.address.parts[len(self.address.parts) :]) for each in listing(self.address)}

    def _has_ending_of(self, folder: RunFolder, names: Collection[str]) -> bool:
        return _progress(names) == math.inf and self._has_same(_RESULT, folder)

    def _has_same(self, name: str, folder: RunFolder) -> bool:
        with suppress(FileNotFoundError, MissingError):
            return (folder.path / name).read_bytes() == (self.address / name).read_bytes()
        return False


def _names_in(folder: RunFolder) -> set[str]:
    """Lists what a resume or a prediction needs, with only the newest checkpoint."""
    paths = [folder.path / name for name in (_ID, _SPEC, *_BESIDE, _RESULT)]
    for checkpoint in folder.saved_checkpoints()[-1:]:
        paths += [checkpoint, *shards_of(checkpoint).glob("rank-*.safetensors")]
    return {str(path.relative_to(folder.path)) for path in paths if path.exists()}


def _progress(names: Collection[str]) -> float:
    """Gives the newest checkpoint's step. A run that is over has a result and no checkpoint."""
    steps = [int(found[1]) for found in map(_CHECKPOINT.fullmatch, names) if found]
    return max(steps, default=math.inf if _RESULT in names else -1)


def _in_order(names: Collection[str]) -> list[list[str]]:
    """A checkpoint comes after its shards, and the result last. Whatever else the bucket holds is left alone."""
    stages = [
        [_ID],
        [_SPEC],
        [*_BESIDE, *filter(_SHARD.fullmatch, names)],
        filter(_CHECKPOINT.fullmatch, names),
        [_RESULT],
    ]
    return [[name for name in stage if name in names] for stage in stages]
