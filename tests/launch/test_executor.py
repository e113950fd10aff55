import subprocess
import sys
import threading

import pytest

from rampup.launch.executor import Executor
from rampup.launch.pool import WHOLE_MACHINE, DevicePool, Need

ONE_GPU = Need("GPU", range(2), 1)


def test_work_runs_side_by_side_on_devices_of_its_own():
    executor, both_running = Executor(), threading.Barrier(2)

    def work(ids):
        both_running.wait(60)
        return ids

    futures = [executor.start(ONE_GPU, work) for _ in range(2)]
    assert [future.result() for future in futures] == [[0], [1]]


def test_work_that_fails_gives_its_devices_back():
    executor = Executor()
    with pytest.raises(ZeroDivisionError):
        executor.start(WHOLE_MACHINE, lambda ids: 1 / 0).result()
    assert executor.pool.has_free(WHOLE_MACHINE)


@pytest.mark.parametrize(("held", "asked"), [(ONE_GPU, WHOLE_MACHINE), (WHOLE_MACHINE, ONE_GPU)])
def test_a_run_that_has_the_whole_machine_shares_it_with_none(held, asked):
    pool = DevicePool()
    ids = pool.take(held)
    assert not pool.has_free(asked)
    pool.give_back(held, ids)
    assert pool.has_free(asked)


def test_work_still_starts_once_the_main_thread_has_ended():
    script = """
import threading
from rampup.launch.executor import WHOLE_MACHINE, Executor

def later():
    threading.main_thread().join()
    print(Executor().start(WHOLE_MACHINE, lambda ids: "done").result())

threading.Thread(target=later).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "done\n"
