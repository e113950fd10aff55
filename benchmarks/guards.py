"""What checkpoints and the watchdog cost `train ncf`, by a clock on each of their parts within one run.

Runs with and without them differ by less than two runs without do. Work in other threads counts here as if it paused
training, and the run saves every 5 s, 120 times as often as the default. So the figure is an upper bound.
"""

import tempfile
import time
import timeit
from collections import Counter
from pathlib import Path

from measuring import data

import rampup
from rampup.engine.training import checkpoints
from rampup.faults import heartbeat
from rampup.faults.heartbeat import Beat, read_beats
from rampup.runs.folder import RunFolder
from rampup.workloads import ncf

STEPS = 8000

seconds, heartbeats = Counter(), []


def clock(owner, name, part):
    function = getattr(owner, name)

    def timed(*arguments, **options):
        started = time.perf_counter()
        result = function(*arguments, **options)
        seconds[part] += time.perf_counter() - started
        return result

    setattr(owner, name, timed)


if __name__ == "__main__":
    one_mark = timeit.timeit(lambda beat=heartbeat.Heartbeat(): beat.mark(""), number=10**5) / 10**5  # noqa: B008
    set_limit = heartbeat.Heartbeat.set_limit
    heartbeat.Heartbeat.set_limit = lambda self, limit: heartbeats.append(self) or set_limit(self, limit)
    clock(checkpoints.Checkpointer, "save", "copying checkpoints")
    clock(checkpoints, "_write", "writing checkpoints")
    clock(heartbeat.Heartbeat, "_beat", "heartbeats")
    clock(Beat, "write", "heartbeats")
    workload = rampup.Workload(**vars(ncf.workload(data("ml-1m-ncf"))) | {"valid": None, "test": None})
    with tempfile.TemporaryDirectory() as out:
        whole = rampup.train(workload, max_steps=STEPS, checkpoint_seconds=5, out=out, quiet=True)["seconds"]
        heartbeats[0]._beat(0, 1, still=False).write((folder := RunFolder(Path(out))).beat(0), durable=False)
        seconds["the watchdog's look each second"] = timeit.timeit(lambda: read_beats(folder, 1), number=round(whole))
    seconds["marks"] = heartbeats[0]._marks * one_mark
    print(", ".join(f"{part} {each / whole:.3%}" for part, each in seconds.items()))
    print(f"Together {seconds.total() / whole:.2%} of a run of {whole:.0f} s.")
