"""The hook that saves checkpoints. Each is one file, whose name holds its step and the checksum of its bytes.

The ranks' slices of sharded tensors lie in a folder beside it. The file holds their checksums and is named last, so a
checkpoint is whole or absent.
"""

import re
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rampup.engine.backend import Backend, State
from rampup.engine.context import RunContext
from rampup.engine.identity import identity_of
from rampup.engine.identity.content import data_digests
from rampup.engine.storage import load_tree, save_tree
from rampup.engine.torch.sharded_files import put_back_shards, save_shards, sharded_shapes, take_out_shards
from rampup.engine.training.loop import Stretch, Training
from rampup.engine.training.progress import Progress
from rampup.errors import InputError
from rampup.faults.heartbeat import SAVING
from rampup.runs.files import writing
from rampup.runs.folder import RunFolder, shards_of
from rampup.runs.identity import Identity
from rampup.runs.results import Evaluation, PeriodScore

RECORDS = {"curve": Evaluation, "periods": PeriodScore}  # the lists in `Progress` that are stored as dicts

_KEPT = 3
_UNNAMED = ".unnamed"
_CHUNK_BYTES = 2**24


@dataclass
class Checkpointer:
    """Writes in a thread, so that training pauses only for a copy of the state."""

    thread: ThreadPoolExecutor
    _pending: Future[None] | None = None
    _group: Any = None  # in which the ranks' threads meet, apart from the steps' collectives

    def when_due(self, training: Training, stretch: Stretch) -> None:
        """Saves once `checkpoint_seconds` have passed, unless the last checkpoint is still being written."""
        run, progress = training.run, training.progress
        if self._pending and self._pending.done():
            self.wait()  # A failed write ends the run at once.
        is_writing = self._pending is not None
        if progress.seconds - progress.saved_at > run.recipe.checkpoint_seconds and not any(run.gather(is_writing)):
            self.save(training)
            training.sync()
            progress.saved_at = progress.seconds

    def save(self, training: Training) -> None:
        run, backend, progress = training.run, training.backend, training.progress
        progress.saved_at = progress.seconds
        run.heartbeat.mark(SAVING, excused=True)
        self.wait()  # Or two copies would be held at once.
        tree, shards = take_out_shards(backend.state.on_host(_checkpoint_of(run, backend, progress)))
        if shards:
            self._group = self._group or dist.new_group(backend="gloo")
            self._pending = self.thread.submit(_write_sharded, run.folder, progress.steps, tree, shards, self._group)
        elif run.world.rank == 0:
            self._pending = self.thread.submit(_write, run.folder, progress.steps, tree)

    def wait(self) -> None:
        """Raises the error, if the last write ended with one."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()


def _checkpoint_of(run: RunContext, backend: Backend, progress: Progress) -> dict[str, Any]:
    """All that a resume needs."""
    layout, state = run.feeds["train"].layout, backend.state
    records = {name: [each.model_dump() for each in getattr(progress, name)] for name in RECORDS}
    loss_scale = asdict(state.loss_scale) if state.loss_scale else None
    return {
        "identity": in_this_period(identity_of(run, backend), run).model_dump_json(),
        "layout": layout and layout._asdict(),
        "progress": vars(progress) | records,
        "backend": state.checkpoint() | {"loss_scale": loss_scale, "skipped_steps": state.skipped_steps},
    }


def in_this_period(identity: Identity, run: RunContext) -> Identity:
    """With the data of the period that the run is in, if it has periods. Only rank 0 reads it."""
    if not run.workload.periods or run.world.rank:
        return identity
    return identity.model_copy(update=data_digests(run))


def _write(folder: RunFolder, step: int, tree: Any) -> None:
    with writing(folder.checkpoints):
        _make_room(folder)
        _commit(folder, step, tree)


def _write_sharded(folder: RunFolder, step: int, tree: Any, shards: dict[str, Tensor], group: Any) -> None:
    is_first, unnamed = dist.get_rank() == 0, shards_of(folder.checkpoints / _UNNAMED)
    with writing(folder.checkpoints):
        if is_first:
            _make_room(folder)
        dist.barrier(group)
        own = save_shards(unnamed, shards, group)
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, (own.name, _checksum(own)), group)
        if is_first:
            _commit(folder, step, tree | {"shards": dict(by_rank)})


def _make_room(folder: RunFolder) -> None:
    folder.checkpoints.mkdir(exist_ok=True)
    folder.remove_stray_shards()
    for abandoned in folder.checkpoints.glob(f".*{_UNNAMED[1:]}*"):
        abandoned.unlink()


def _commit(folder: RunFolder, step: int, tree: Any) -> None:
    unnamed = folder.checkpoints / _UNNAMED
    save_tree(unnamed, tree)
    named = folder.checkpoints / f"step-{step:09}-{_checksum(unnamed)}.safetensors"
    if "shards" in tree and not shards_of(named).exists():
        shards_of(unnamed).rename(shards_of(named))
    unnamed.replace(named)
    for old in folder.saved_checkpoints()[:-_KEPT]:
        old.unlink()
    folder.remove_stray_shards()


def load_checkpoint(path: Path, state: State) -> Any:
    """Of tensors that `state` has sharded, only this rank's slices are read."""
    tree = load_tree(path)
    return put_back_shards(tree, shards_of(path), sharded_shapes(state.checkpoint())) if "shards" in tree else tree


def newest_sound(folder: RunFolder) -> tuple[Path | None, list[str]]:
    """The newest checkpoint that matches its checksums, and a note on each newer one, which is set aside."""
    saved = folder.saved_checkpoints()
    sound = next(filter(_is_sound, reversed(saved)), None)
    if saved and sound is None:
        raise InputError(
            f"Every checkpoint in {folder.checkpoints} is damaged. Restore one, or remove them to start from step 0."
        )
    damaged = saved[saved.index(sound) + 1 :] if sound else []
    for path in damaged:
        path.replace(path.with_suffix(".damaged"))
    return sound, [f"The checkpoint {path.name} is damaged, so an earlier one is used." for path in damaged]


def _is_sound(path: Path) -> bool:
    if not re.search(rf"-{_checksum(path)}\.", path.name):
        return False
    shards = load_tree(path).get("shards", {})
    return all(_checksum(shards_of(path) / name) == checksum for name, checksum in shards.items())


def _checksum(path: Path) -> str:
    value = 0
    try:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                value = zlib.crc32(chunk, value)
    except OSError:
        return "unreadable"
    return f"{value:08x}"
