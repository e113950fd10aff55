"""Row groups that are too large to hold, decoded once into files from which any piece can be read."""

import math
import os
import platform
import tempfile
import weakref
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from platformdirs import user_cache_path

from rampup.digests import short_digest
from rampup.disk import holding, making, remove_unless_held
from rampup.errors import RunError
from rampup.loader.parquet.files import Group, ParquetFiles

_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs", "rootfs")
_LASTING_TMP = Path("/var/tmp")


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

    def __init__(self, files: ParquetFiles) -> None:
        self._files = files
        self._held: ExitStack | None = None

    @cached_property
    def _folder(self) -> Path:
        stamps = [(file.path, file.stamp) for file in self._files.files]
        name = short_digest((stamps, str(self._files.schema)), 8)
        return scratch_disk() / f"rampup-scratch-{os.getuid()}" / name

    def read(self, group: Group, piece: int, piece_rows: int) -> list[pa.Table]:
        """One piece of each band."""
        folder = self._folder / f"{group.first}-{piece_rows}"
        try:
            self._hold()
            with making(folder) as partial:
                if partial:
                    self._write(group, piece_rows, partial)
            bands = len(self._files.bands)
            places = np.fromfile(folder / "index", np.int64, 2 * bands, offset=16 * bands * piece).reshape(bands, 2)
            with pa.OSFile(str(folder / "pieces.arrow")) as file:
                return [pa.ipc.open_stream(file.read_at(size, start)).read_all() for start, size in places.tolist()]
        except OSError as error:
            raise RunError(
                f"A row group of {group.file.path} is too large for the memory budget, and {self._folder.parent} "
                f"cannot take it ({error}). Set TMPDIR to a larger disk, or run `rampup data prepare --shuffle`."
            ) from None

    def _write(self, group: Group, piece_rows: int, folder: Path) -> None:
        """An Arrow stream for each piece of each band, and an index of their starts and sizes."""
        folder.mkdir()
        index = np.empty((math.ceil(group.rows / piece_rows), len(self._files.bands), 2), np.int64)
        with pa.OSFile(str(folder / "pieces.arrow"), "wb") as file:
            for band, parts in enumerate(self._files.by_band(group, piece_rows)):
                pieces = (part.slice(row, piece_rows) for part in parts for row in range(0, len(part), piece_rows))
                for number, piece in enumerate(pieces):
                    stream = pa.BufferOutputStream()
                    with pa.ipc.new_stream(stream, piece.schema) as writer:
                        writer.write_table(piece)
                    index[number, band] = file.tell(), stream.tell()
                    file.write(stream.getvalue())
        index.tofile(folder / "index")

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
