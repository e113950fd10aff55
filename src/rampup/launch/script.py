"""A user's own script as ranks, with the variables that each framework expects."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

from rampup.distributed.rendezvous import LOOPBACK, Rendezvous, gathered, loopback_interface
from rampup.errors import InputError
from rampup.faults.signals import ALL, stop_requests
from rampup.launch.horovod import digest_of, rendezvous_server, rendezvous_variables
from rampup.launch.supervisor import end, relay, supervise
from rampup.world import World

_GRACE_SECONDS = 10  # for a script to save after TERM. A guess.


def variables(world: World, rendezvous: Rendezvous) -> dict[str, str]:
    host, nodes = rendezvous.hosts[world.rank], list(dict.fromkeys(rendezvous.hosts))
    neighbours = [rank for rank, each in enumerate(rendezvous.hosts) if each == host]
    if neighbours.index(world.rank) != world.local_rank:
        raise InputError("The ranks do not fill one node after the other. Start them with --distribution=block.")
    address, port = rendezvous.torch_address if world.launcher else (LOOPBACK, rendezvous.torch_port)
    workers = [f"{each}:{port}" for each, port in zip(rendezvous.hosts, rendezvous.rank_ports, strict=True)]
    across = [node for node in nodes if rendezvous.hosts.count(node) > world.local_rank]
    found: dict[str, object] = {
        "RANK": world.rank,
        "WORLD_SIZE": world.size,
        "LOCAL_RANK": world.local_rank,
        "LOCAL_WORLD_SIZE": len(neighbours),
        "GROUP_RANK": nodes.index(host),
        "NODE_RANK": nodes.index(host),
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "JAX_COORDINATOR_ADDRESS": f"{rendezvous.hosts[0]}:{rendezvous.jax_port}",
        "JAX_NUM_PROCESSES": world.size,
        "JAX_PROCESS_ID": world.rank,
        "TF_CONFIG": json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": world.rank}}),
        "HOROVOD_RANK": world.rank,
        "HOROVOD_SIZE": world.size,
        "HOROVOD_LOCAL_RANK": world.local_rank,
        "HOROVOD_LOCAL_SIZE": len(neighbours),
        "HOROVOD_CROSS_RANK": across.index(host),
        "HOROVOD_CROSS_SIZE": len(across),
    }
    defaults: dict[str, object] = {"OMP_NUM_THREADS": world.cores, "PYTHONUNBUFFERED": 1}
    if world.launcher not in ("Open MPI", "MPICH"):
        defaults |= {"HOROVOD_CONTROLLER": "gloo", "HOROVOD_CPU_OPERATIONS": "gloo"}
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", loopback_interface() if host == LOOPBACK else ""):
        defaults |= {"GLOO_SOCKET_IFNAME": interface, "HOROVOD_GLOO_IFACE": interface}
    return {name: str(value) for name, value in (defaults | dict(os.environ) | found).items()}


def runnable(command: Sequence[str]) -> list[str]:
    """A script is run by this interpreter."""
    if command[0].endswith(".py"):
        if not os.path.isfile(command[0]):  # noqa: PTH113
            raise InputError(f"The script {command[0]!r} does not exist. Check the path.")
        return [sys.executable, *command]
    if not shutil.which(command[0]):
        raise InputError(f"The command {command[0]!r} is not on the PATH, or cannot be run.")
    return list(command)


def run_script(
    command: Sequence[str], worlds: Sequence[World], rendezvous: Rendezvous, for_horovod: bool
) -> tuple[int, str]:
    """Starts one process for each of `worlds`, and passes signals on. If one fails, the others are ended.

    With `for_horovod`, they get Horovod's rendezvous server.
    Returns the exit status of the first that failed, or 0, and a sentence.
    """
    environments = [variables(world, rendezvous) for world in worlds]
    with ExitStack() as stack:
        if for_horovod:
            access = stack.enter_context(_horovod_access(worlds[0], rendezvous))
            environments = [environment | access for environment in environments]
        requests = stack.enter_context(stop_requests((*ALL, signal.SIGHUP)))
        ranks: list[subprocess.Popen[bytes]] = []
        # Another launcher signals and ends its tasks' process groups, so there the script stays in this one.
        own = worlds[0].launcher is None
        stack.callback(end, ranks, _GRACE_SECONDS, own)  # in case a later one cannot be started
        for environment in environments:
            stdin = subprocess.DEVNULL if ranks else None
            # MPICH and srun's PMI reach a task through a descriptor that it inherits.
            ranks.append(subprocess.Popen(command, env=environment, stdin=stdin, start_new_session=own, close_fds=own))
        codes = supervise(ranks, signals=relay(requests), grace_seconds=_GRACE_SECONDS, with_groups=own)
    for world, code in zip(worlds, codes, strict=True):
        if code:
            how = f"exit status {code}" if code > 0 else f"signal {-code} ({signal.strsignal(-code)})"
            return code if code > 0 else 128 - code, f"Rank {world.rank} on {socket.gethostname()} ended with {how}."
    return 0, ""


@contextmanager
def _horovod_access(world: World, rendezvous: Rendezvous) -> Iterator[dict[str, str]]:
    """Yields the variables that admit this process's ranks. Each task draws a key, and only its digest travels."""
    key, address = secrets.token_hex(16), (rendezvous.hosts[0], rendezvous.horovod_port)
    digests = gathered(world, "keys", digest_of(key)) if world.launcher and world.size > 1 else [digest_of(key)]
    with rendezvous_server(*address, digests) if world.rank == 0 else nullcontext():
        yield rendezvous_variables(*address, key)
