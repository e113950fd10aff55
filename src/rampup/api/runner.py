"""A command's executor, with the display that shows how each run goes."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from rampup.distributed.group import Group
from rampup.errors import InputError, RunError
from rampup.faults.exceptions import as_failure
from rampup.faults.peer_exit import ending_together
from rampup.faults.signals import stop_requests
from rampup.launch.executor import Done, Executor
from rampup.launch.slots import Slot
from rampup.launch.slurm.steps import require_nodes
from rampup.report.live import Display
from rampup.runs.files import Stored
from rampup.runs.folder import RunFolder
from rampup.runs.results import Description
from rampup.runs.spec import RunSpec
from rampup.secrets import redacted
from rampup.workload import Workload
from rampup.world import World

_WAKE_SECONDS = 0.1  # Soon enough for a person who has pressed Ctrl-C.


class Runner:
    """A `Workload` object runs in this process, and so does a rank of a group. A name or a file runs in fresh ones.

    Args:
        training: It is one run that the user watches in detail, and that reports its own interruption.
    """

    def __init__(self, workload: object, display: Display, training: bool = False, group: Group | None = None) -> None:
        self._given = workload if isinstance(workload, Workload) else None
        self._group = group if group and group.store else None
        self._training = training
        self.is_a_rank = bool(self._given or self._group)
        self.display, self.say, self.show_status = display, display.say, display.show_status
        self.executor = Executor(self._run_here if self.is_a_rank else None)

    def run(self, folder: RunFolder, label: str, slot: Slot | None = None) -> Done:
        """Does the run that the folder's spec describes, and waits for it."""
        if self._group is None:
            spec = RunSpec.read(folder.spec)
            self.require(spec.ranks_per_node, spec.nodes)
        (future,) = self._finished({folder: label}, [slot])
        return future.result()

    def run_side_by_side(self, labels: Mapping[RunFolder, str], slots: Sequence[Slot]) -> list[bool]:
        """Does each folder's run in a slot of its own, waits for all, and says of each whether it ended well."""
        errors = [future.exception() for future in self._finished(labels, slots)]
        for error in errors:
            if not isinstance(error, InputError | RunError | None):
                raise error
        return [error is None for error in errors]

    def _finished(self, labels: Mapping[RunFolder, str], slots: Sequence[Slot | None]) -> list[Future[Done]]:
        redacting = nullcontext() if self._group else _redacting_logs(labels)
        listening: AbstractContextManager[list[int]] = nullcontext([]) if self.is_a_rank else stop_requests()
        with redacting, self.display.watching(labels, detailed=self._training), listening as requests:
            futures = [self.executor.submit(folder, slot) for folder, slot in zip(labels, slots, strict=False)]
            while wait(futures, _WAKE_SECONDS).not_done:  # A signal that lands on another thread is noted only now.
                pass
            if requests and not self._training:
                raise KeyboardInterrupt
        return futures

    def describe(self, spec: RunSpec, slot: Slot | None = None) -> Description:
        """Loads a workload on one node, and stores nothing."""
        with tempfile.TemporaryDirectory(prefix="rampup-") as path:
            folder = RunFolder(Path(path))
            spec.replace(kind="describe", settings=spec.settings | {"nodes": 1}).write(folder.spec)
            return self.run(folder, "Loading the workload", slot).read(Description)

    def require(self, devices: int, nodes: int) -> None:
        if devices * nodes > 1 and self._given:
            raise InputError("A Workload object runs on one device. For more, pass where it is, as 'file.py:name'.")
        require_nodes(nodes)

    def close(self) -> None:
        self.executor.close()

    def _run_here(self, folder: RunFolder) -> Stored:
        from rampup.engine.execute import execute

        if group := self._group:
            with ending_together(folder, group.world):
                return execute(folder, group.world, self._given, group.store)
        try:
            return execute(folder, World(), self._given)
        except (InputError, RunError):
            raise
        except Exception as error:
            raise as_failure(error, World(), folder).error() from error


@contextmanager
def _redacting_logs(folders: Iterable[RunFolder]) -> Iterator[None]:
    """What a workload's own subprocesses print reaches the logs past Python's streams, so it is redacted afterwards."""
    try:
        yield
    finally:
        for log in (log for folder in folders for log in folder.path.glob("rank-*.log")):
            with suppress(OSError):
                text = log.read_bytes().decode(errors="surrogateescape")
                if (shown := redacted(text)) != text:
                    log.write_bytes(shown.encode(errors="surrogateescape"))
