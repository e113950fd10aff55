import signal
import subprocess

import psutil
from namespaces import wait_for

from rampup.launch.supervisor import relay, supervise


def started(script):
    """It returns once the script has printed a line."""
    child = subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True)
    with child.stdout:
        return child, child.stdout.readline()


def test_a_failure_ends_the_others_and_what_they_started():
    (waiting, pid), (failing, _) = started("sleep 1000 & echo $!; wait"), started("echo; exit 7")
    worker = psutil.Process(int(pid))
    assert supervise([waiting, failing], with_groups=True) == [None, 7]
    assert waiting.returncode == -signal.SIGKILL
    assert wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_within_the_grace_a_child_ends_in_its_own_way():
    child, _ = started("trap 'exit 3' TERM; echo; while :; do sleep 0.01; done")
    assert supervise([child], give_up=lambda: True, grace_seconds=60) == [None]
    assert child.returncode == 3


def test_a_request_is_passed_on():
    child, _ = started("trap 'exit 0' USR1; echo; while :; do sleep 0.01; done")
    assert supervise([child], signals=relay([signal.SIGTERM], usual=signal.SIGUSR1)) == [0]


def test_each_request_is_relayed_once_and_a_second_ctrl_c_more_harshly():
    signals = relay(requests := [signal.SIGINT], impatient=signal.SIGKILL)
    assert signals() == [signal.SIGINT]
    assert signals() == []
    requests.append(signal.SIGINT)
    assert signals() == [signal.SIGKILL]
