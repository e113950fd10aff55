import json
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from namespaces import wait_for

from rampup.errors import OutOfMemoryError, RunError


def test_the_first_error_is_shown_once_with_its_rank_and_line(train):
    with pytest.raises(RunError, match=r"Rank 2 on .* failed\. .*toys\.py, line \d+: KeyError: 'no such label'"):
        train("troubled", trouble="raise", devices=3)


def test_a_rank_that_dies_is_named_and_the_others_do_not_hang(train):
    with pytest.raises(OutOfMemoryError, match=rf"Rank 1 on {socket.gethostname()} was killed after step \d+"):
        train("troubled", trouble="SIGKILL", devices=2)
    with pytest.raises(RunError, match=r'(?s)Rank 1 on .* ended with signal 11 .*toys\.py", line \d+ in loss'):
        train("troubled", trouble="SIGSEGV", devices=2)


@pytest.fixture
def running(toys_file, tmp_path):
    mark = tmp_path / "pid"
    words = f"-m rampup train {toys_file}:troubled --devices 2 --epochs 10000 --set trouble=wait --out run"
    command = [sys.executable, *words.split(), "--set", f"mark={mark}"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            wait_for(lambda: mark.exists() or process.poll() is not None)
            yield process
        finally:
            process.kill()


def test_ctrl_c_saves_and_says_how_to_go_on(running, tmp_path):
    running.send_signal(signal.SIGINT)
    assert "--resume" in running.communicate(timeout=120)[1]
    assert running.returncode == 1
    assert json.loads((tmp_path / "run/result.json").read_text())["status"] == "interrupted"
    assert len(list(tmp_path.glob("run/checkpoints/*"))) == 1


def test_a_run_has_its_folder_to_itself_and_no_rank_outlives_its_launcher(running, rampup_command, toys_file):
    second = rampup_command("train", f"{toys_file}:troubled", "--out", "run", "--resume")
    assert second.returncode == 2
    assert "Another rampup is writing" in second.stderr
    family = psutil.Process(running.pid).children(recursive=True)
    assert len(family) == 3
    running.kill()
    wait_for(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in family))
