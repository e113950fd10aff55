import csv
import json
import shutil
import subprocess
import sys
from itertools import combinations

import psutil
import pytest
from namespaces import wait_for


def save(folder, benchmarks, systems=None, **more):
    systems = systems or {"one": {"devices-ids": [0], "cpu": True}}
    (folder / "benchmarks.yml").write_text(json.dumps({"systems": systems, "benchmarks": benchmarks, **more}))


def statuses(done):
    return {run["benchmark"]: run["status"] for run in json.loads(done.stdout)["runs"]}


def test_each_way_to_end_is_a_result_of_its_own_and_only_what_is_left_is_done_again(tmp_path, rampup_command):
    benchmarks = {
        "fine": {
            "command": 'echo x >> fine; echo "{\\"tf32\\": $NVIDIA_TF32_OVERRIDE}"',
            "preparation": "echo x >> once",
        },
        "fails": {"command": "echo '{\"samples_per_second\": 5}'; test -e mended | cat", "repeats": 2},
        "hungry": {"command": "echo CUDA out of memory; exit 1"},
        "slow": {"command": "test -e mended || sleep 100", "timeout": "0.5s"},
        "unprepared": {"command": "true", "preparation": ["test -e mended", "true"]},
        "mute": {"command": "cat mended; true", "metrics": {"speed": r"speed (\d+)"}},
    }
    save(tmp_path, benchmarks)
    first, second = (rampup_command("bench", "--json") for _ in range(2))
    bad = {"fails": "failed", "hungry": "out_of_memory", "slow": "timed_out", "unprepared": "failed", "mute": "failed"}
    assert first.returncode == 1
    assert statuses(first) == {"fine": "completed", **bad}
    assert second.stdout == first.stdout
    fine, fails, *_ = json.loads(first.stdout)["runs"]
    assert fine["metrics"]["tf32"]["median"] == 0
    assert fails["metrics"] == {}
    (tmp_path / "mended").write_text("speed 7")
    third = rampup_command("bench", "--retry-failed", "--json")
    assert third.returncode == 0
    assert statuses(third) == dict.fromkeys(benchmarks, "completed") | {"hungry": "out_of_memory"}
    assert (tmp_path / "fine").read_text() == (tmp_path / "once").read_text() == "x\n"


@pytest.mark.slow
def test_a_killed_sweep_loses_and_repeats_no_run_and_no_two_share_a_device(tmp_path, rampup_command):
    systems = {name: {"devices-ids": ids, "cpu": True} for name, ids in {"a": [0], "b": [1], "ab": [0, 1]}.items()}
    command = "if [ {SYSTEM_NAME} = ab -a ! -e killed ]; then echo $$ > pid; sleep 99; fi; "
    command += "sleep 0.3; echo {SYSTEM_NAME}{n} >> log"
    save(tmp_path, {"b": {"command": command, "params": {"n": [1, 2]}, "repeats": 2}}, systems)
    with subprocess.Popen([sys.executable, "-m", "rampup", "bench", "--out", "out"], cwd=tmp_path) as sweep:
        child = psutil.Process(int(wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())))
        sweep.kill()
    wait_for(lambda: not child.is_running() or child.status() == "zombie", seconds=20)
    (tmp_path / "killed").touch()
    assert rampup_command("bench", "--out", "out").returncode == 0
    log = (tmp_path / "log").read_text().split()
    assert sorted(log) == sorted(f"{system}{n}" for system in systems for n in (1, 2, 1, 2))
    assert len(set(log[:6])) == 6  # Every run has its first repeat before any has its second.
    attempts = [json.loads(path.read_text()) for path in tmp_path.glob("out/runs/*/*/attempt.json")]
    together = [(a, b) for a, b in combinations(attempts, 2) if a["started"] < b["ended"] and b["started"] < a["ended"]]
    assert {len({*a["device_ids"]} & {*b["device_ids"]}) for a, b in together} == {0}


@pytest.fixture(scope="module")
def measured(tmp_path_factory, toys_file):
    folder, quick = tmp_path_factory.mktemp("sweep"), {"workload": f"{toys_file}:mlp", "seconds": 0.2, "repeats": 1}
    benchmarks = {
        "training": {**quick, "params": {"devices": [1, 2, 3], "batch-size": 24}, "scaling": "weak"},
        "inference": {**quick, "mode": "inference", "params": {"devices": 1}},
        "loader": {**quick, "mode": "loader", "params": {"devices": 1}},
        "target": {**quick, "params": {"devices": 1, "valid_rows": 50, "target": 0.7}},
        "<b>=1</b>": {
            "command": 'echo "{\\"throughput\\": {n}}"',
            "params": {"n": [9, 100, 20], "x": ["=cmd()", "<i>$x$"]},
        },
    }
    save(
        folder,
        benchmarks,
        {"cores": {"devices-ids": [0, 1], "cpu": True, "compute-capabilities": {"FP32": True, "TF32": True}}},
    )
    done = subprocess.run(
        [sys.executable, "-m", "rampup", "bench", "--json", "--out=out"], cwd=folder, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return folder / "out", json.loads(done.stdout)


@pytest.mark.slow
def test_a_workload_is_timed_in_each_mode_and_a_lacking_precision_is_a_result(measured):
    runs = [run for run in measured[1]["runs"] if "<" not in run["benchmark"]]
    assert [run["status"] for run in runs] == ["completed", "unsupported"] * 5
    one, two, inference, loader, target = (
        {name: each["median"] for name, each in run["metrics"].items()} for run in runs[::2]
    )
    assert one["batch_size"] == 24
    assert two["batch_size"] == 48
    assert one["communication_share"] == 0
    assert two["communication_share"] > 0
    assert sum(two[f"{part}_share"] for part in ("data", "compute", "communication")) == pytest.approx(1)
    assert inference.keys() == loader.keys() >= {"samples_per_second", "step_seconds_p99", "peak_memory_bytes"}
    assert target["seconds_to_target"] > 0
    assert [point["devices"] for point in measured[1]["curves"][0]["points"]] == [1, 2, 4, 8, 16]


def test_the_page_sorts_needs_no_network_and_keeps_text_as_text(measured):
    from playwright.sync_api import sync_playwright

    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    address, requests, errors = (measured[0] / "report.html").as_uri(), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=["--disable-gpu", "--disable-quic"]).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", errors.append)
        page.on("pageerror", errors.append)
        page.goto(address)
        (table := page.locator("table").last).get_by_text("Samples/s").click()
        assert table.locator("td:nth-child(3)").all_inner_texts() == ["100"] * 4 + ["20"] * 4 + ["9"] * 4
        assert page.get_by_role("heading", name="<b>=1</b>").count() == 1
        assert page.locator("i").count() == 0
        assert page.locator("svg").count() == 4
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert requests == [address]
    assert errors == []
    assert {row["param.x"] for row in csv.DictReader((measured[0] / "sweep.csv").open())} == {"", "'=cmd()", "<i>$x$"}


@pytest.mark.slow
def test_a_regression_fails_the_comparison(tmp_path, rampup_command):
    save(tmp_path, {"b": {"command": 'echo "{\\"throughput\\": $(cat speed).$RANDOM}"', "repeats": 3}})
    for speed in ("100", "70"):
        (tmp_path / "speed").write_text(speed)
        rampup_command("bench", "--out", speed)
    worse = rampup_command("report", "100", "70", "--fail-on-regression", "--html", "page.html")
    assert worse.returncode == 1
    assert "slower" in worse.stdout
    assert ">slower<" in (tmp_path / "page.html").read_text()
    assert rampup_command("report", "70", "100", "--fail-on-regression").returncode == 0


def test_init_writes_a_file_that_plans_and_overwrites_nothing(rampup_command):
    assert [rampup_command("bench", flag).returncode for flag in ("--init", "--dry-run", "--init")] == [0, 0, 2]
