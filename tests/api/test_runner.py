import signal
import threading
import time

import pytest

from rampup.api.runner import Runner
from rampup.faults.signals import stop_requests
from rampup.launch.executor import Done, Executor
from rampup.report.live import Display
from rampup.runs.folder import RunFolder
from rampup.runs.spec import RunSpec


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path)
    RunSpec(workload="toy").write(folder.spec)
    return folder


def test_a_signal_that_lands_on_the_launching_thread_is_heard(folder, monkeypatch):
    """The kernel may pick any thread, as for `kill` on a suspended command. Python's handler needs the main one."""
    heard = []

    def launch(self, folder, slot):
        with stop_requests() as requests:
            time.sleep(0.2)  # until the main thread waits
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
            deadline = time.monotonic() + 10
            while not requests and time.monotonic() < deadline:
                time.sleep(0.01)
            heard.extend(requests)
            return Done(folder)

    monkeypatch.setattr(Executor, "_launch", launch)
    Runner("toy", Display(quiet=True), training=True).run(folder, "Training")
    assert heard == [signal.SIGTERM]


def test_ctrl_c_just_as_a_trial_ends_still_stops_the_command(folder, monkeypatch):
    def launch(self, folder, slot):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return Done(folder)

    monkeypatch.setattr(Executor, "_launch", launch)
    with pytest.raises(KeyboardInterrupt):
        Runner("toy", Display(quiet=True)).run(folder, "Trial")
