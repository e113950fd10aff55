import subprocess
import sys

BEATS_AMID_GARBAGE = """
import gc, threading
from rampup.faults.heartbeat import Heartbeat
for n in range(3000):
    gc.set_threshold(1 + n % 40)
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    Heartbeat()._beat(0, n, still=False)
"""


def test_a_beat_does_not_hang_on_garbage_whose_finalizer_needs_the_interpreters_list_of_threads():
    assert subprocess.run([sys.executable, "-c", BEATS_AMID_GARBAGE], timeout=120).returncode == 0
