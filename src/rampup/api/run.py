"""`rampup run`."""

import os
import sys
from collections.abc import Sequence

from rampup.distributed.allocation import require_consistent_tasks
from rampup.distributed.rendezvous import find_rendezvous, local_rendezvous
from rampup.errors import InputError
from rampup.launch.horovod import lacks_gloo, mpiexec_for, uses_horovod
from rampup.launch.local import require_devices
from rampup.launch.script import run_script, runnable
from rampup.world import World


def run(command: Sequence[str], devices: int | None) -> tuple[int, str]:
    """The exit status of the first rank that failed, or 0, and a sentence about it."""
    world, command = World.launched(), runnable(command)
    if world.launcher in (None, "srun"):
        require_consistent_tasks()
    horovod = uses_horovod(command)
    if through_mpi := horovod and "HOROVOD_CONTROLLER" not in os.environ and lacks_gloo(command[0]):
        os.environ.update(HOROVOD_CONTROLLER="mpi", HOROVOD_CPU_OPERATIONS="mpi")
    for_horovod = horovod and os.environ.get("HOROVOD_CONTROLLER", "").lower() != "mpi"
    if world.size == 1:
        require_devices(size := 1 if devices is None else devices)
        if through_mpi and size > 1:
            mpiexec = mpiexec_for(command[0])
            os.execv(mpiexec, [mpiexec, "-n", str(size), sys.executable, "-m", "rampup", "run", "--", *command])
        return run_script(
            command, [World(rank, size, rank) for rank in range(size)], local_rendezvous(size), for_horovod
        )
    rendezvous = find_rendezvous(world)
    if devices not in (None, here := rendezvous.hosts.count(rendezvous.hosts[world.rank])):
        raise InputError(
            f"{world.launcher} started {here} task(s) on this node, but --devices is {devices}. Leave it out."
        )
    return run_script(command, [world], rendezvous, for_horovod)
