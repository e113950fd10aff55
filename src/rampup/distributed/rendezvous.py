"""Where the ranks of another launcher find each other."""

import json
import os
import secrets
import shutil
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rampup.digests import digest, short_digest
from rampup.distributed.allocation import step_hosts
from rampup.errors import InputError, RunError
from rampup.runs.files import write_text
from rampup.world import World, number

WAIT_SECONDS = 600  # for the slowest rank to start, which on a cold shared disk takes minutes
LOOPBACK = "127.0.0.1"

_JOB_VARIABLES = (
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    *("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
)


@dataclass(frozen=True)
class Rendezvous:
    """Rank 0 serves the first three ports. Each rank has an address and a port of its own, for TensorFlow."""

    hosts: list[str]  # by rank
    torch_port: int
    jax_port: int
    horovod_port: int
    rank_ports: list[int]

    @property
    def torch_address(self) -> tuple[str, int]:
        """What the user or torchrun has set wins."""
        return os.environ.get("MASTER_ADDR") or self.hosts[0], number("MASTER_PORT") or self.torch_port


def loopback_interface() -> str:
    return "lo0" if sys.platform == "darwin" else "lo"


def local_rendezvous(size: int) -> Rendezvous:
    torch_port, jax_port, horovod_port, *rank_ports = free_ports(3 + size)
    return Rendezvous([LOOPBACK] * size, torch_port, jax_port, horovod_port, rank_ports)


def find_rendezvous(world: World) -> Rendezvous:
    """Slurm's environment says enough. Under other launchers the ranks leave notes for each other in a folder."""
    return _slurm_rendezvous(world) if world.launcher == "srun" else _exchange_notes(world)


def torch_address(world: World) -> tuple[str, int]:
    if os.environ.get("MASTER_ADDR") and number("MASTER_PORT"):
        return os.environ["MASTER_ADDR"], number("MASTER_PORT")
    if world.launcher == "torchrun":
        raise InputError("RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT. Set all four, or none.")
    return find_rendezvous(world).torch_address


def reachable(host: str) -> str:
    """Some sites reach a node over their fast network by a suffix to its name."""
    name, dot, domain = host.partition(".")
    return name + os.environ.get("RAMPUP_HOST_SUFFIX", "") + dot + domain


def _slurm_rendezvous(world: World) -> Rendezvous:
    """The ports follow from the job and the step, so that jobs that share a node differ. All are below Linux's own."""
    hosts = step_hosts(world.size)
    job = number("SLURM_JOB_ID") + 1009 * number("SLURM_STEP_ID") + 131 * number("SLURM_RESTART_COUNT")
    rank_ports = [26_000 + (16 * job + rank - hosts.index(host)) % 6000 for rank, host in enumerate(hosts)]
    return Rendezvous(
        list(map(reachable, hosts)), 10_000 + job % 10_000, 20_000 + job % 4000, 24_000 + job % 2000, rank_ports
    )


def _exchange_notes(world: World) -> Rendezvous:
    host = LOOPBACK if world.local_size == world.size else reachable(socket.gethostname())
    notes = gathered(world, "ports", {"host": host, "ports": free_ports(4)})
    torch_port, jax_port, horovod_port, _ = notes[0]["ports"]
    hosts = [note["host"] for note in notes]
    rank_ports = [note["ports"][3] for note in notes]
    return Rendezvous(hosts, torch_port, jax_port, horovod_port, rank_ports)


def gathered(world: World, subject: str, value: Any) -> list[Any]:
    """Each rank's `value`, passed through a folder that only this user can write to."""
    one_node = world.local_size == world.size
    job = [os.environ.get(name) for name in _JOB_VARIABLES]
    # MPICH names no job. On one node its ranks at least have one parent.
    parent = os.getppid() if one_node and world.launcher == "MPICH" else None
    launch = subject, job, parent, sys.argv[1:3], os.getuid(), world.size
    name = short_digest(launch, 6)
    folder = Path(tempfile.gettempdir() if one_node else ".", f".rampup-meeting-{name}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        write_text(own := folder / f"{world.rank}.json", json.dumps({"value": value, "token": secrets.token_hex(8)}))
        if folder.lstat().st_uid != own.stat().st_uid:
            raise InputError(f"The ranks cannot meet in {folder.absolute()}, which is another user's. Remove it.")
        return [note["value"] for note in _agreed_notes(folder, world)]
    except OSError as error:
        raise InputError(
            f"The ranks cannot meet in {folder.absolute()}: {error.strerror}. Start in a shared folder."
        ) from None


def _agreed_notes(folder: Path, world: World) -> list[dict[str, Any]]:
    """A launch that was ended may have left notes. So all ranks confirm a digest, which covers each one's new token."""

    def texts(ending: str) -> list[str]:
        paths, present = [folder / f"{rank}.{ending}" for rank in range(world.size)], set(folder.iterdir())
        return [path.read_text() if path in present else "" for path in paths]

    deadline, confirmed = time.monotonic() + WAIT_SECONDS, None
    while time.monotonic() < deadline:
        notes = texts("json")
        if all(notes) and confirmed != (seen := digest(notes)):
            write_text(folder / f"{world.rank}.read", confirmed := seen)
        if confirmed and set(texts("read")) == {confirmed}:
            write_text(folder / f"{world.rank}.done", confirmed)
            while world.rank == 0 and set(texts("done")) != {confirmed} and time.monotonic() < deadline:
                time.sleep(0.05)
            if world.rank == 0:
                shutil.rmtree(folder, ignore_errors=True)
            return list(map(json.loads, notes))
        time.sleep(0.05)
    raise RunError(
        f"Not all ranks have appeared in {folder.absolute()} within {WAIT_SECONDS} s. Start in a folder that all nodes "
        "share, or set MASTER_ADDR and MASTER_PORT."
    )


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]
