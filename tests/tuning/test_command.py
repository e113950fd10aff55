"""`scale` on a command, in real processes."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import rampup

SCRIPT = Path(__file__).parents[1] / "wasteful.py"
HOSTILE = ["two words", 'it\'s "quoted"', "$(touch hit)", "`touch hit`", "a;b", "a//b", ""]
PATTERNS = {"valid": r"valid accuracy (\S+)", "test": r"test accuracy (\S+)"}
WORDS = [sys.executable, "-S", SCRIPT, "{lr=0.001}", "{batch_size=32}", "{epochs=10}", "{seed}"]
WORDS += ["{mode=plain|quick|broken}", *HOSTILE]


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    flags = [f"--{name}={pattern}" for name, pattern in PATTERNS.items()]
    command = [sys.executable, "-m", "rampup", "scale", *flags, "--json", "--out=search", "--", *WORDS]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder, json.loads(done.stdout)


def test_the_winners_line_runs_in_a_shell_and_keeps_the_quality(searched):
    folder, outcome = searched
    assert outcome["verdict"] == "kept"
    said = subprocess.run(outcome["winner_command"], shell=True, cwd=folder, capture_output=True, text=True).stdout
    assert float(said.split()[-1]) > 0.98 * outcome["reference"][0]["test"]


def test_every_word_stays_text(searched):
    folder, outcome = searched
    assert shlex.split(outcome["winner_command"])[-len(HOSTILE) :] == HOSTILE
    assert all(f"given {HOSTILE}" in log.read_text() for log in folder.glob("search/trials/reference-*/output.log"))
    assert not list(folder.rglob("hit"))


def test_the_search_sees_no_test_score(searched):
    assert {trial["test"] for trial in searched[1]["search"]} == {None}


def test_a_choice_that_fails_is_named_in_the_report_beside_the_line(searched):
    page = (searched[0] / "search/report.html").read_text()
    assert "no such kernel" in page
    assert "$(touch hit)" in page
    assert "adam" not in page


def test_a_resume_runs_nothing_again_and_refuses_another_command(searched):
    out = searched[0] / "search"
    logs = {log: log.stat().st_mtime_ns for log in out.glob("trials/*/output.log")}
    again = rampup.scale_command(WORDS, **PATTERNS, out=out, resume=True, quiet=True)
    assert again["winner_command"] == searched[1]["winner_command"]
    with pytest.raises(rampup.InputError, match="options have changed"):
        rampup.scale_command([*WORDS, "more"], **PATTERNS, out=out, resume=True, quiet=True)
    assert {log: log.stat().st_mtime_ns for log in out.glob("trials/*/output.log")} == logs


def scale_shell(tmp_path, text, **asked):
    words = ["sh", "-c", f"echo $$ >> {tmp_path}/runs; echo last words; {text}", "{lr=0.1}", "{seed}"]
    return rampup.scale_command(words, valid=r"score (\S+)", out=tmp_path / "out", quiet=True, **asked)


@pytest.mark.parametrize(
    ("text", "asked", "error", "message"),
    [
        ("true", {}, rampup.InputError, "matches no line"),
        ("echo score high", {}, rampup.InputError, "'high', which is no number"),
        ("echo FileNotFoundError; exit 3", {}, rampup.RunError, "exit status 3"),
        ("kill -SEGV $$", {}, rampup.RunError, "signal 11"),
        ("sleep 60", {"timeout": 0.3}, rampup.RunError, "time limit"),
        ("sleep 60", {"budget": 0.3}, rampup.RunError, "time limit"),
        ("sleep 60", {"stall_seconds": 1}, rampup.RunError, "neither printed nor computed"),
    ],
)
def test_a_fault_is_named_with_the_end_of_the_log_after_one_run(tmp_path, text, asked, error, message):
    with pytest.raises(error, match=f"(?s){message}.*last words"):
        scale_shell(tmp_path, text, **asked)
    (process,) = (tmp_path / "runs").read_text().split()
    assert not psutil.pid_exists(int(process))


def test_a_score_that_is_not_finite_ends_it_after_one_run(tmp_path):
    assert "last words" in scale_shell(tmp_path, "echo score nan")["summary"]
    assert len((tmp_path / "runs").read_text().split()) == 1


def test_a_secret_reaches_the_command_and_no_file(tmp_path):
    words = ["sh", "-c", 'echo "$2"; [ ${#2} = 12 ] && exit 5', "{lr=0.1}", "--password", "hunter2" + "abcde", "{seed}"]
    with pytest.raises(rampup.RunError, match="exit status 5") as raised:
        rampup.scale_command(words, valid="(.)", out=tmp_path, quiet=True)
    assert "hunter2" not in str(raised.value)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-- python train.py {lr=1} {seed}", "needs --valid"),
        ("--valid (.) --quick -- python train.py {lr=1} {seed}", "--quick is for a workload"),
        ("--valid (.) -- no-such-program {lr=1} {seed}", "not on the PATH"),
    ],
)
def test_flags_that_do_not_fit_a_command_are_refused(quick_command, words, message):
    done = quick_command("scale", *words.split())
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize("form", [r"\rscore \033[1m%s\033[0m", r"score %s\r"])
def test_a_score_in_a_progress_bar_has_the_time_at_which_it_was_printed(tmp_path, form):
    text = f"printf '{form}' 0.5; sleep 1; printf '{form}' nan"
    scale_shell(tmp_path, text)
    first, last = json.loads(next(tmp_path.glob("out/trials/reference-*/result.json")).read_text())["curve"]
    assert first["quality"] == 0.5
    assert last["seconds"] - first["seconds"] > 0.1
