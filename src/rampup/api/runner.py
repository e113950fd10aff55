"""Does a run, here or through a launcher, and shows how it goes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from rampup.distributed.group import Group
from rampup.errors import InputError, RunError
from rampup.launch.local import LocalLauncher
from rampup.launch.slurm import steps
from rampup.report.live import Display
from rampup.runs.files import Stored
from rampup.runs.folder import RunFolder
from rampup.runs.spec import RunSpec
from rampup.secrets import redacted
from rampup.workload import Workload
from rampup.world import World


@dataclass
class Runner:
    """A `Workload` object runs in this process, and so does a rank of a group. A name or a file runs in fresh ones."""

    workload: object
    display: Display
    training: bool = False  # one run that the user watches in detail, and that reports its own interruption
    group: Group | None = None
    _launcher: LocalLauncher | None = None

    def say(self, text: str) -> None:
        self.display.say(text)

    def run(self, folder: RunFolder, label: str) -> Stored | None:
        """Returns the result if this process made it. It is in the folder either way."""
        spec, given = RunSpec.read(folder.spec), self.workload if isinstance(self.workload, Workload) else None
        with _redacting_logs(folder, self.group), self.display.watching(folder, label, detailed=self.training):
            if self.group and self.group.store:
                return _run_as_rank(folder, given, self.group)
            self.require(spec.ranks_per_node, spec.nodes)
            if given:
                return _run_here(folder, given)
            if spec.nodes > 1 or steps.PYTHON_VARIABLE in os.environ:
                stopped = steps.run_step(folder, spec.nodes, spec.ranks_per_node)
            else:
                self._launcher = self._launcher or LocalLauncher()
                stopped = self._launcher.run(folder, spec.ranks_per_node)
        if stopped and not self.training:
            raise KeyboardInterrupt
        return None

    def close(self) -> None:
        if self._launcher:
            self._launcher.close()

    def require(self, devices: int, nodes: int) -> None:
        if devices * nodes > 1 and isinstance(self.workload, Workload):
            raise InputError("A Workload object runs on one device. For more, pass where it is, as 'file.py:name'.")
        steps.require_nodes(nodes)


@contextmanager
def _redacting_logs(folder: RunFolder, group: Group | None) -> Iterator[None]:
    """What a workload's own subprocesses print reaches the logs past Python's streams, so it is redacted afterwards."""
    try:
        yield
    finally:
        for log in () if group and group.store else folder.path.glob("rank-*.log"):
            with suppress(OSError):
                text = log.read_bytes().decode(errors="surrogateescape")
                if (shown := redacted(text)) != text:
                    log.write_bytes(shown.encode(errors="surrogateescape"))


def _run_here(folder: RunFolder, workload: Workload) -> Stored:
    from rampup.engine.execute import execute
    from rampup.faults.exceptions import as_failure

    try:
        return execute(folder, World(), workload)
    except (InputError, RunError):
        raise
    except Exception as error:
        raise as_failure(error, World(), folder).error() from error


def _run_as_rank(folder: RunFolder, workload: Workload | None, group: Group) -> Stored:
    from rampup.engine.execute import execute
    from rampup.faults.peer_exit import ending_together

    with ending_together(folder, group.world):
        return execute(folder, group.world, workload, group.store)
