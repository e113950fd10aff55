"""Row groups that are too large to hold, decoded once into files from which any piece can be read."""

import os
import platform
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from numpy.typing import NDArray
from platformdirs import user_cache_path

from rampup.digests import short_digest
from rampup.disk import holding, making, remove_unless_held
from rampup.errors import RunError
from rampup.loader.parquet.files import Group, ParquetFiles
from rampup.loader.parquet.folding import Folded, Folding

_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs", "rootfs")
_LASTING_TMP = Path("/var/tmp")
_JOINED_PIECES = 16  # at a time, which is a quarter of what the lanes hold


def scratch_disk() -> Path:
    """`TMPDIR`, or the next usual place if that is in memory, where its files would count against the budget."""
    in_memory = {each.mountpoint: each.fstype in _MEMORY_FILE_SYSTEMS for each in psutil.disk_partitions(all=True)}
    temporary, cache = Path(tempfile.gettempdir()), user_cache_path("rampup") / platform.node()
    for folder in (temporary, _LASTING_TMP, cache):
        real = folder.resolve()
        mounts = (in_memory[str(each)] for each in (real, *real.parents) if str(each) in in_memory)
        if not next(mounts, False) and (folder != _LASTING_TMP or os.access(folder, os.W_OK)):
            return folder
    raise RunError(
        f"Row groups are too large for the memory budget, and {temporary} is in memory too. Set TMPDIR to a disk, or "
        "run `rampup data prepare --shuffle`."
    )


class Scratch:
    """The ranks of one machine share the files. The last to finish removes them, or after a kill the next user does.

    Pieces are read and not memory-mapped, since mapped pages would count as the process's memory.
    """

    def __init__(self, files: ParquetFiles, foldings: Sequence[Folding]) -> None:
        self._files, self._foldings = files, foldings
        self._held: ExitStack | None = None

    @cached_property
    def _folder(self) -> Path:
        stamps = [(file.path, file.stamp) for file in self._files.files]
        name = short_digest((stamps, str(self._files.schema)), 8)
        return scratch_disk() / f"rampup-scratch-{os.getuid()}" / name

    def read(self, group: Group, piece: int, piece_rows: int) -> Folded:
        folder = self._folder / f"{group.first}-{piece_rows}"
        try:
            self._hold()
            with making(folder) as partial:
                if partial:
                    self._write(group, piece_rows, partial)
            return self._piece(folder, piece, piece_rows, min(piece_rows, group.rows - piece * piece_rows))
        except OSError as error:
            raise RunError(
                f"A row group of {group.file.path} is too large for the memory budget, and {self._folder.parent} "
                f"cannot take it ({error}). Set TMPDIR to a larger disk, or run `rampup data prepare --shuffle`."
            ) from None

    def _piece(self, folder: Path, piece: int, piece_rows: int, rows: int) -> Folded:
        width = sum(folding.record.itemsize for folding in self._foldings)
        numbers = _read_rows(folder / "numbers", width, piece * piece_rows, rows)
        others = []
        for band, folding in enumerate(self._foldings):
            if folding.others:
                with pa.OSFile(f"{folder}/{band}.arrow") as file:
                    others.append(pa.Table.from_batches([pa.ipc.open_file(file).get_batch(piece)]))
        return Folded(numbers, others)

    def _write(self, group: Group, piece_rows: int, folder: Path) -> None:
        """Writes one band after another, and then joins their numbers, so that a piece takes one read for them all."""
        folder.mkdir()
        widths = {folder.parent / str(band): folding.record.itemsize for band, folding in enumerate(self._foldings)}
        for path, folding, tables in zip(widths, self._foldings, self._files.by_band(group, piece_rows), strict=True):
            with path.open("wb") as file, pa.ipc.new_file(f"{folder}/{path.name}.arrow", folding.others) as writer:
                for numbers, others in map(folding.fold, tables):
                    file.write(numbers.tobytes())
                    for table in others:
                        writer.write_table(table.combine_chunks(), piece_rows)
        step = piece_rows * _JOINED_PIECES
        with (folder / "numbers").open("wb") as file:
            for start in range(0, group.rows, step):
                rows = min(step, group.rows - start)
                bands = [_read_rows(path, width, start, rows) for path, width in widths.items()]
                file.write(np.concatenate(bands, axis=1).tobytes())

    def _hold(self) -> None:
        if self._held:
            return
        root = self._folder.parent
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if root.lstat().st_uid != os.getuid():
            raise PermissionError("it belongs to another user")
        for other in root.iterdir():
            if other != self._folder:
                remove_unless_held(other)
        held = ExitStack()
        held.callback(remove_unless_held, self._folder)
        while not self._held:  # Its last user may be removing it just now.
            self._folder.mkdir(exist_ok=True)
            try:
                held.enter_context(holding(self._folder))
            except FileNotFoundError:
                continue
            self._held = held if self._folder.exists() else None
        weakref.finalize(self, held.close)


def _read_rows(path: Path, width: int, start: int, rows: int) -> NDArray[np.uint8]:
    with path.open("rb", buffering=0) as file:
        return np.frombuffer(os.pread(file.fileno(), rows * width, start * width), np.uint8).reshape(rows, width)
