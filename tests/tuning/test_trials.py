"""What a search keeps, repeats and refuses when runs fail, files are damaged or the work changes."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from formats.make import TINY
from marks import slow

from rampup import InputError, Recipe, RunError
from rampup.errors import OutOfMemoryError
from rampup.faults.heartbeat import Beat
from rampup.faults.root_cause import DISK_FULL, first_failure
from rampup.faults.watchdog import Watchdog
from rampup.runs.files import cannot_write
from rampup.runs.folder import RunFolder
from rampup.runs.results import Measurement, Probe
from rampup.tuning.blame import blame, is_in_doubt

OUTAGES = [
    RunError("The run failed. model.py, line 3: OSError: [Errno 116] Stale file handle"),
    InputError("The workload cannot be loaded. model.py, line 3: OperationalError: no route to the database"),
    OutOfMemoryError("Rank 0 was killed after step 5, most likely for want of memory."),
]


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    """What is kept and repeated shows as well in a dozen trials."""
    monkeypatch.setattr("rampup.tuning.search._MOST_EXPLORING", 10)


def failing(error, stage, times=10**6, when=lambda spec: True):
    left = [times]

    def trouble(now, spec):
        if now == stage and left[0] and when(spec):
            left[0] -= 1
            raise error

    return trouble


def decisions(outcome):
    return outcome.verdict, outcome.winner, [(trial.recipe, trial.status) for trial in outcome.search]


@pytest.mark.parametrize("stage", ["probe", "search", "confirm", "timing"])
@pytest.mark.parametrize("error", [OUTAGES[0], *map(slow, OUTAGES[1:])])
def test_a_passing_fault_decides_nothing(scripted, error, stage):
    expected = decisions(scripted().scale())
    assert decisions(scripted(trouble=failing(error, stage, times=2)).scale()) == expected


@pytest.mark.parametrize("error", OUTAGES)
def test_a_lasting_outage_stops_the_search_and_a_resume_loses_nothing(scripted, error):
    expected = decisions(scripted().scale())
    machine = scripted(trouble=failing(error, "search"))
    with pytest.raises(RunError, match="--resume"):
        machine.scale()
    machine.trouble = lambda stage, spec: None
    assert decisions(machine.scale()) == expected
    assert not {"reference", "probe"} & set(machine.stages())


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (OutOfMemoryError("The run ran out of memory."), "out_of_memory"),
        (OUTAGES[2], "out_of_memory"),
        (InputError("Batch norm cannot be split so."), "failed"),
        (RunError("The run failed. InductorError: PermissionError: [Errno 13] g++"), "failed"),
    ],
)
def test_a_recipes_own_failure_is_a_result_and_is_remembered(scripted, error, status):
    machine = scripted(trouble=failing(error, "search", when=lambda spec: spec.recipe["batch_size"] > 512))
    outcome = machine.scale()
    assert outcome.verdict == "kept"
    assert {trial.status for trial in outcome.search if trial.recipe.batch_size > 512} == {status}
    machine.scale()
    assert machine.stages() == ["workload"]


def test_rampups_own_words_for_a_stall_and_a_full_disk_are_known_as_passing(tmp_path):
    folder, beat = RunFolder(tmp_path), Beat.model_construct(rank=0, host="node", step=1, part="", stack="")
    watchdog = Watchdog(folder, 1)
    full = first_failure(folder, 1, {0: DISK_FULL}).message
    messages = [watchdog._silent(beat, 9), watchdog._stalled([beat], 9), full, str(cannot_write(tmp_path, "busy"))]
    assert [blame(message) for message in messages] == ["passing"] * 4
    assert blame(first_failure(folder, 1, {0: -signal.SIGKILL}).message, out_of_memory=True) == "unknown"


def test_a_refused_setting_is_in_no_doubt_but_a_crash_is():
    messages = ["sparse needs an embedding table.", "model.py, line 9: RuntimeError: lost", "Cannot read rows: busy."]
    doubts = [is_in_doubt(Measurement(settings={}, status="failed", message=each)) for each in messages]
    assert doubts == [False, True, True]


def test_failures_that_an_earlier_release_remembered_are_repeated(scripted):
    machine = scripted()
    expected = decisions(machine.scale())
    trial, probe = (next(machine.path.glob(f"trials/{stage}-*")) for stage in ("search", "probe"))
    (trial / "finished.json").write_text(json.dumps({"format": 1, "seconds": 1, "error": str(OUTAGES[0])}))
    (probe / "finished.json").write_text(json.dumps({"format": 1, "seconds": 1}))
    Probe(measurements=[Measurement(settings={}, status="failed", message=str(OUTAGES[0]))]).write(
        probe / "result.json"
    )
    assert decisions(machine.scale()) == expected
    assert machine.stages() == ["workload", "probe", "search"]


@pytest.mark.parametrize("name", ["finished.json", "result.json", "spec.json"])
def test_a_damaged_trial_is_run_again_and_the_users_file_beside_it_stays(scripted, name):
    machine = scripted()
    machine.scale()
    trial = next(machine.path.glob("trials/search-*"))
    (trial / name).write_text('{"form')
    (trial / "notes.md").write_text("mine")
    machine.scale()
    assert machine.stages() == ["workload", "search"]
    assert (trial / "notes.md").exists()


@pytest.mark.parametrize("pattern", ["trials/search-*/finished.json", "trials/search-*/result.json", "workload.json"])
def test_a_newer_format_is_refused_and_left_as_it_is(scripted, pattern):
    machine = scripted()
    machine.scale()
    (path := next(machine.path.glob(pattern))).write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade rampup"):
        machine.scale()
    assert path.read_text() == '{"format": 99}'


@pytest.mark.parametrize("stage", ["probe", "search"])
def test_code_that_is_edited_in_mid_search_stops_it_and_leaves_no_trial(scripted, stage):
    def edit(now, spec):
        machine.code = "second" if now == stage else machine.code

    machine = scripted(trouble=edit)
    with pytest.raises(InputError, match="code in the workload's file has changed"):
        machine.scale()
    assert not list(machine.path.glob(f"trials/{stage}-*/finished.json"))


def test_changed_code_resumes_only_if_the_user_vouches_for_it(scripted):
    machine = scripted()
    machine.scale()
    machine.code = "second"
    with pytest.raises(InputError, match="--same-code"):
        machine.scale()
    machine.scale(same_code=True)
    assert machine.stages() == ["workload"]


def test_a_reference_may_have_moved_but_its_code_may_not_have_changed(scripted, tmp_path):
    earlier = scripted()
    earlier.scale()
    moved = shutil.move(earlier.path, tmp_path / "moved")
    runs = [path.parent for path in Path(moved).glob("trials/reference-*/metrics.jsonl")]
    machine = scripted()
    machine.scale(references=runs)
    assert not [spec for stage, spec in machine.ran if (stage, spec.kind) == ("reference", "train")]
    with pytest.raises(InputError, match="cannot serve as a reference"):
        scripted(code="second").scale(references=runs)


def test_no_trial_replaces_an_own_optimizer_or_splits_a_batch(scripted):
    machine = scripted(prototype=Recipe(optimizer="own", epochs=8))
    machine.scale(target=0.99)
    machine.scale(ladder=True)
    recipes = [json.loads(path.read_text())["recipe"] for path in machine.path.glob("trials/*-*/spec.json")]
    found = {(each["optimizer"], each["micro_batch_size"], each["batch_norm"]) for each in recipes}
    assert found == {("own", None, "synced")}


def test_a_search_that_the_last_release_left_unfinished_resumes_by_command(quick_command, tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "formats/1/unfinished-search", tmp_path / "search")
    stored = {path: path.read_bytes() for path in out.glob("trials/*/result.json")}
    options = [f"--set={name}={value}" for name, value in TINY.items()]
    done = quick_command("scale", "ncf", *options, "--target=0.3", "--out=search", "--resume", "--json")
    assert json.loads(done.stdout)["verdict"] == "reached_target"
    assert {path: path.read_bytes() for path in stored} == stored
