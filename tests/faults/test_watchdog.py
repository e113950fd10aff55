import re
import socket

import psutil
import pytest

from rampup import RunError
from rampup.faults import watchdog
from rampup.faults.heartbeat import Beat
from rampup.runs.folder import RunFolder


def test_a_rank_that_sleeps_in_its_data_is_named_with_host_step_and_stack(train):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(RunError) as caught:
        train("sleepy", where="data", devices=4, stall_seconds=3)
    assert re.match(
        rf"Rank 2 on {socket.gethostname()} has stalled for \d+ s at step 5, reading data", str(caught.value)
    )
    assert re.search(r'toys\.py", line \d+, in transform\n +time\.sleep', str(caught.value))
    assert set(psutil.Process().children(recursive=True)) == before


def test_a_rank_that_holds_the_interpreters_lock_is_named_too(train):
    with pytest.raises(RunError, match=r'(?s)Rank 1 on .* no sign of life .*toys\.py", line \d+ in loss'):
        train("troubled", trouble="native", devices=2, stall_seconds=3)


@pytest.mark.slow
def test_a_slow_first_step_is_no_stall(train):
    assert train("sleepy", where="first step", seconds=6, devices=2, stall_seconds=2)["status"] == "completed"


@pytest.mark.slow
def test_a_slow_rank_is_pointed_out_once(train):
    (warning,) = train("sleepy", where="every step", seconds=0.13, devices=2)["warnings"]
    assert warning.startswith(f"Rank 1 on {socket.gethostname()} is slow")


def seconds_until_verdict(tmp_path, monkeypatch, excused, clock):
    """Rank 0 stands still, and rank 1 waits for it."""
    folder, now = RunFolder(tmp_path), [0]
    monkeypatch.setattr(watchdog.time, "monotonic", lambda: now[0])
    judge = watchdog.Watchdog(folder, 2)
    for now[0] in clock:
        for rank in range(2):
            state = {"marks": 9 + rank, "step": 3, "part": "saving", "excused": excused and rank == 0}
            Beat(rank=rank, host="a", number=now[0], stall_seconds=10, **state).write(folder.beat(rank), False)
        if judge.verdict():
            return now[0]
    return None


def test_a_slow_checkpoint_or_a_suspended_job_is_no_stall(tmp_path, monkeypatch):
    assert seconds_until_verdict(tmp_path, monkeypatch, False, range(100)) == 10
    assert seconds_until_verdict(tmp_path, monkeypatch, True, range(100)) is None
    assert seconds_until_verdict(tmp_path, monkeypatch, False, [0, 1, 5000, 5001]) is None
