"""The process that a launcher of rampup's starts.

`python -m rampup.engine DESCRIPTOR` serves the local launcher. With a run folder in its place, it is one task of srun.
"""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path
from socket import socket

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Read when torch loads. Its warnings are about our use of DDP.
gc.disable()  # Collections take a fifth of the time of these imports, and find nothing.

from rampup.distributed.collectives import connect
from rampup.engine.execute import execute
from rampup.errors import InputError, RunError
from rampup.faults.exceptions import as_failure
from rampup.faults.peer_exit import ending_together
from rampup.faults.root_cause import DISK_FULL
from rampup.faults.signals import NOTICES, stop_requests
from rampup.launch.fork_server import serve
from rampup.recipe.recipe import registered_optimizers
from rampup.runs.folder import RunFolder
from rampup.world import World

registered_optimizers()  # Reading every package's metadata is then not left to each rank.
gc.freeze()
gc.enable()


def forked_rank(folder: RunFolder, world: World, listener: socket) -> int:
    try:
        execute(folder, world, store=connect(world, listener))
    except Exception as error:
        with suppress(RunError):
            as_failure(error, world, folder).write(folder.failure(world.rank))
            return 1
        return DISK_FULL
    return 0


def srun_task(folder: RunFolder) -> int:
    world = World.launched()
    with suppress(InputError, RunError), stop_requests(NOTICES), ending_together(folder, world):
        execute(folder, world, store=connect(world))
        return 0
    return 1


if __name__ == "__main__":
    argument, status = sys.argv.pop(), 0  # A workload file that parses its own flags should find none.
    if argument.isdecimal():
        serve(forked_rank, int(argument))
    else:
        status = srun_task(RunFolder(Path(argument)))
    os._exit(status)  # There is nothing to save, and unloading torch takes a second.
