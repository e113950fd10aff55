"""Starting runs on free devices: in this process, forked, or under `srun`."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from rampup.launch.command import run_command
from rampup.launch.command_description import describe_command
from rampup.launch.local import LocalLauncher
from rampup.launch.pool import WHOLE_MACHINE, DevicePool, Need
from rampup.launch.slots import Slot
from rampup.launch.slurm import steps
from rampup.runs.files import Stored
from rampup.runs.folder import RunFolder
from rampup.runs.spec import RunSpec

Outcome = TypeVar("Outcome")
Kind = TypeVar("Kind", bound=Stored)


@dataclass(frozen=True)
class Done:
    """A run that has ended without an error."""

    folder: RunFolder
    record: Stored | None = None  # if this process made it. On another node than rank 0's, the file may show late.

    def read(self, kind: type[Kind]) -> Kind:
        return self.record if isinstance(self.record, kind) else kind.read(self.folder.result)


class Executor:
    """All of a command's runs go through one, and so share its pool of devices and its fork servers.

    Args:
        in_process: Does a folder's run in this process, if this process is to be a rank.
    """

    def __init__(self, in_process: Callable[[RunFolder], Stored] | None = None) -> None:
        self.pool = DevicePool()
        self._in_process = in_process
        self._launchers: dict[int, LocalLauncher] = {}  # by slot, since each does one run at a time

    def submit(self, folder: RunFolder, slot: Slot | None = None) -> Future[Done]:
        """Starts the run that the folder's spec describes, in a slot or with the machine to itself.

        It hears of signals only while the main thread is within `stop_requests`.
        """
        if self._in_process is None:
            need = Need("slot", [slot.number], 1) if slot else WHOLE_MACHINE
            return self.start(need, lambda ids: self._launch(folder, slot or Slot(0)))
        future: Future[Done] = Future()
        future.set_result(Done(folder, record=self._in_process(folder)))  # Only the main thread can train and stop.
        return future

    def start(self, need: Need, work: Callable[[list[int]], Outcome]) -> Future[Outcome]:
        """Waits for free devices, and then starts `work` with their ids, such as a command or a Slurm job.

        Each has a thread of its own, since a thread keeps the cores that it was pinned to.
        """
        ids = self.pool.take(need)
        future: Future[Outcome] = Future()

        def run() -> None:
            try:
                try:
                    outcome = work(ids)
                finally:
                    self.pool.give_back(need, ids)
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(outcome)

        threading.Thread(target=run, daemon=True).start()  # A pool would take no work once the main thread has ended.
        return future

    def close(self) -> None:
        while self._launchers:
            self._launchers.popitem()[1].close()

    def _launch(self, folder: RunFolder, slot: Slot) -> Done:
        spec = RunSpec.read(folder.spec)
        if spec.command and spec.kind == "describe":
            describe_command(spec).write(folder.result)
            return Done(folder)
        if spec.command:
            run_command(folder, spec, slot.first_node)
            return Done(folder)
        if spec.nodes > 1 or slot.first_node is not None or steps.PYTHON_VARIABLE in os.environ:
            steps.run_step(folder, spec.nodes, spec.ranks_per_node, slot.first_node)
            return Done(folder)
        if slot.number not in self._launchers:
            self._launchers[slot.number] = LocalLauncher()
        self._launchers[slot.number].run(folder, spec.ranks_per_node, slot.cores, slot.gpus)
        return Done(folder)
