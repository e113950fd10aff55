"""Row groups that are too large to hold, decoded once into files from which any piece can be read."""

import os
import tempfile
import weakref
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa

from rampup.digests import short_digest
from rampup.disk import holding, making, remove_unless_held
from rampup.errors import RunError
from rampup.loader.parquet.files import Group, ParquetFiles


class Scratch:
    """The ranks of one machine share the files. The last to finish removes them, or after a kill the next user does.

    Pieces are read and not memory-mapped, since mapped pages would count as the process's memory.
    """

    def __init__(self, files: ParquetFiles) -> None:
        self._files = files
        stamps = [(file.path, file.stamp) for file in files.files]
        name = short_digest((stamps, str(files.schema)), 8)
        self._folder = Path(tempfile.gettempdir(), f"rampup-scratch-{os.getuid()}", name)
        self._held: ExitStack | None = None

    def read(self, group: Group, piece: int, piece_rows: int) -> pa.Table:
        path = self._folder / f"{group.first}-{piece_rows}.arrow"
        try:
            self._hold()
            with making(path) as partial:
                if partial:
                    with pa.ipc.new_file(str(partial), self._files.schema) as writer:
                        for table in self._files.stream(group, piece_rows):
                            writer.write_table(table.combine_chunks())
            with pa.OSFile(str(path)) as file:
                return pa.Table.from_batches([pa.ipc.open_file(file).get_batch(piece)])
        except OSError as error:
            raise RunError(
                f"A row group of {group.file.path} is too large for the memory budget, and {self._folder.parent} "
                f"cannot take it ({error}). Set TMPDIR to a larger disk, or run `rampup data prepare --shuffle`."
            ) from None

    def _hold(self) -> None:
        if self._held:
            return
        root = self._folder.parent
        root.mkdir(mode=0o700, exist_ok=True)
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
