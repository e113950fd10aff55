"""This process among those that torchrun, MPI or srun started with the same command. Usually it is alone."""

import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from rampup.distributed.allocation import require_consistent_tasks
from rampup.errors import InputError, RunError, silenced
from rampup.runs.folder import RunFolder, claim, default_path
from rampup.runs.spec import RunSpec
from rampup.world import World, number

_SHARED_DISK_SECONDS = 65  # NFS may remember for a minute that a file was not there.


class Group:
    """All ranks must make the same calls. An error on one is raised on all, and only rank 0 is meant to show it."""

    def __init__(self) -> None:
        self.world = World.launched()
        if self.world.launcher in (None, "srun"):
            require_consistent_tasks()
        self.store: Any = None
        self._rounds = 0
        if self.world.size > 1:
            os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Its warnings are about our use of DDP.
            from rampup.distributed.collectives import connect

            self.store = connect(self.world)

    @property
    def restarted(self) -> bool:
        """Whether torchrun or Slurm has started this same command before."""
        return bool(number("TORCHELASTIC_RESTART_COUNT") or number("SLURM_RESTART_COUNT"))

    def agreed(self, build: Callable[[], RunSpec]) -> RunSpec:
        """The spec, which must come out the same everywhere, with the launcher's counts of devices and nodes."""
        if self.store is None:
            return build()
        answers = self._from_each(lambda: build().model_dump(mode="json"))
        (_, spec), *others = [(host, RunSpec(**value)) for host, value in answers]
        for rank, (host, other) in enumerate(others, 1):
            if difference := spec.conflict(other):
                self._refuse(
                    f"Rank {rank} on {host} was started with {difference}, unlike rank 0. Give all one command."
                )
        nodes = len({host for host, _ in answers})
        counts = {"nodes": nodes, "devices": -(-self.world.size // nodes)}
        for name, count in counts.items():
            if spec.settings.get(name, count) != count:
                self._refuse(
                    f"{self.world.launcher} started {self.world.size} ranks on {nodes} node(s), but the command says "
                    f"{name}={spec.settings[name]}. Leave that out, and have the launcher start one task per device."
                )
        return spec.replace(settings=spec.settings | counts)

    def default_path(self, spec: RunSpec) -> Path:
        """Under a launcher that restarts the command, the name is the same each time."""
        if self.world.launcher == "torchrun":
            agent = psutil.Process().parent()
            assert agent is not None
            started = time.strftime("%Y%m%d-%H%M%S", time.localtime(agent.create_time()))
            return default_path(spec.workload, spec.kind, f"{started}-{agent.pid}")
        if self.world.launcher == "srun":
            return default_path(spec.workload, spec.kind, f"job{number('SLURM_JOB_ID')}.{number('SLURM_STEP_ID')}")
        return default_path(spec.workload, spec.kind)

    @contextmanager
    def claim(self, path: Callable[[], Path], spec: RunSpec, resume: bool) -> Iterator[RunFolder]:
        """Rank 0 chooses and holds the folder."""
        if self.store is None:
            with claim(path(), spec, resume) as folder:
                yield folder
            return
        with ExitStack() as stack:

            def hold() -> str | None:
                if self.world.rank:
                    return None
                held = stack.enter_context(claim(path(), spec, resume))
                held.clear_ranks()
                return str(held.path)

            folder = RunFolder(Path(self._from_each(hold)[0][1]))
            self._from_each(lambda: _require_visible(folder))
            yield folder

    def _from_each(self, function: Callable[[], Any]) -> list[tuple[str, Any]]:
        """Each rank's host and answer."""
        world, name = self.world, f"group/{self._rounds}"
        self._rounds += 1
        answer: dict[str, Any] = {"host": socket.gethostname()}
        try:
            answer["value"] = function()
        except (InputError, RunError) as error:
            answer["error"] = str(error)
        try:
            self.store.set(f"{name}/{world.rank}", json.dumps(answer))
            if world.rank == 0:
                self.store.set(name, b"[%b]" % b",".join(self.store.get(f"{name}/{n}") for n in range(world.size)))
            answers = json.loads(self.store.get(name))
        except RuntimeError as error:
            raise RunError(f"Rank {world.rank} lost the others before the run began: {error}") from None
        faults = {rank: each for rank, each in enumerate(answers) if "error" in each}
        for rank, fault in faults.items():
            alike = len(faults) == world.size or (rank == 0 and len(faults) == 1 and name != "group/0")
            self._refuse(fault["error"] if alike else f"Rank {rank} on {fault['host']}: {fault['error']}")
        return [(each["host"], each["value"]) for each in answers]

    def _refuse(self, message: str) -> None:
        """Rank 0 serves the store, so it waits until the others have heard. They then let it speak first."""
        with suppress(RuntimeError):
            self.store.set(f"group/heard/{self.world.rank}", "")
            if self.world.rank == 0:
                self.store.wait([f"group/heard/{rank}" for rank in range(self.world.size)])
        if self.world.rank:
            time.sleep(1)
        raise silenced(InputError(message)) if self.world.rank else InputError(message)


def _require_visible(folder: RunFolder) -> None:
    deadline = time.monotonic() + _SHARED_DISK_SECONDS
    while not folder.spec.exists():
        if time.monotonic() > deadline:
            raise InputError(f"The run folder {folder.path} cannot be seen from here. Put --out on a shared disk.")
        time.sleep(0.2)
