"""The same command under other people's launchers, on a host with no network."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from marks import slow
from namespaces import host, require, wait_for
from safetensors.torch import load_file
from torch.testing import assert_close

RAMPUP = [sys.executable, "-m", "rampup"]
LAUNCHERS = {
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--no-python"],
    "Open MPI": [
        "mpirun.openmpi",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "plm_rsh_agent",
        "false",
        "-np",
        "2",
    ],
    "MPICH": [str(Path(sys.executable).with_name("mpiexec")), "-launcher", "fork", "-n", "2"],
}
VARIABLES = "import json, os; json.dump(dict(os.environ), open(os.environ['RANK'] + '.json', 'w'))"
ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
print(f"total {total}")
dist.destroy_process_group()
"""


@pytest.fixture
def alone(tmp_path_factory):
    with host("alone", tmp_path_factory.mktemp("host"), {"localhost": "127.0.0.1", "alone": "127.0.0.1"}) as found:
        # Open MPI wants an interface besides loopback. Both ends of this one are in the host.
        steps = [
            "link add v0 type veth peer name v1",
            "addr add 10.0.0.1/24 dev v0",
            "link set v0 up",
            "link set v1 up",
        ]
        found.run("ip", "-batch", "-", input="\n".join(steps))
        yield found


@pytest.fixture
def under(alone, tmp_path):
    def run(launcher, *words, before=(), check=True):
        require(LAUNCHERS[launcher][0])
        return alone.run(*LAUNCHERS[launcher], *before, *RAMPUP, *words, cwd=tmp_path, check=check)

    return run


@pytest.mark.slow  # Each launcher also starts ranks in a quicker test below.
@pytest.mark.parametrize("name", LAUNCHERS)
def test_the_same_training_runs_under_each_launcher(baseline, under, name, toys_file):
    result = json.loads(under(name, "train", f"{toys_file}:mlp", "--json").stdout)
    assert result["world_size"] == 2
    assert result["status"] == "completed"
    assert_close(load_file(Path(result["out"], "model.safetensors")), baseline("mlp").weights, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_torchrun_restarts_a_killed_worker_and_nothing_is_lost(baseline, under, toys_file, tmp_path):
    settings = ["--set=trouble=SIGKILL", "--set=mark=mark", "--set=checkpoint_seconds=0.01", "--json"]
    done = under("torchrun", "train", f"{toys_file}:troubled", *settings, before=["--max-restarts=1"])
    (folder,) = (tmp_path / "runs").iterdir()
    assert json.loads(done.stdout)["resumed_from_step"] > 0
    assert "Error: Rank 1 on alone died after step" in done.stderr
    assert_close(load_file(folder / "model.safetensors"), baseline("mlp").weights, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_ranks_with_different_seeds_are_refused_at_the_start(alone, toys_file, tmp_path):
    require("mpirun.openmpi")
    command = ["sh", "-c", 'exec "$@" --seed $OMPI_COMM_WORLD_RANK', "sh", *RAMPUP, "train", f"{toys_file}:mlp"]
    done = alone.run(*LAUNCHERS["Open MPI"], *command, cwd=tmp_path, check=False)
    assert done.returncode == 2
    assert done.stderr.count("Rank 1 on alone was started with seed=1") == 1
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["MPICH", *(slow(each) for each in ("Open MPI", "torchrun"))])
def test_torch_finds_its_peers_by_the_variables_that_run_sets(under, name, tmp_path):
    (tmp_path / "script.py").write_text(ALL_REDUCE)
    assert under(name, "run", "--", "script.py").stdout.count("total 3") == 2


@pytest.mark.parametrize("launcher", [None, *LAUNCHERS])
def test_run_gives_a_script_the_variables_of_each_framework(under, rampup_command, launcher, tmp_path):
    (tmp_path / "script.py").write_text(VARIABLES)
    done = (
        under(launcher, "run", "--", "script.py")
        if launcher
        else rampup_command("run", "--devices=2", "--", "script.py")
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert done.returncode == 0
    assert second["JAX_PROCESS_ID"] == second["HOROVOD_LOCAL_RANK"] == "1"
    for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "JAX_COORDINATOR_ADDRESS"):
        assert first[name] == second[name]
    configs = [json.loads(each["TF_CONFIG"]) for each in (first, second)]
    assert configs[0]["cluster"] == configs[1]["cluster"]
    assert configs[1]["task"]["index"] == 1


def test_run_ends_all_ranks_when_one_fails(rampup_command):
    done = rampup_command("run", "--devices=3", "--", "sh", "-c", 'test "$RANK" = 1 && exit 7; sleep 1000')
    assert done.returncode == 1
    assert "ended with exit status 7" in done.stderr
    assert rampup_command("run", "--", "no-such-command").returncode == 2


def test_two_processes_in_the_same_second_choose_different_folders(tmp_path):
    choosing = (
        "import time; from rampup.runs.folder import default_path;"
        "time.strftime = lambda _: 'noon'; print(default_path('ncf', 'train'))"
    )
    first, second = (subprocess.check_output([sys.executable, "-c", choosing], cwd=tmp_path) for _ in range(2))
    assert first != second
    assert first.startswith(b"runs/ncf-train-noon")


@pytest.mark.slow
def test_two_jobs_at_once_on_one_read_only_data_folder_both_finish(alone, tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()
    lines = [f"{user},{(7 * user + n * n) % 150},{n + 1}" for user in range(60) for n in range(6)]
    (data / "log.csv").write_text("\n".join(["user,item,time", *lines]))
    alone.run("mount", "--bind", "-o", "ro", data, data)
    command = alone.command(
        *RAMPUP, "train", "ncf", "--data", data, "--devices=2", "--epochs=1", "--json", cwd=tmp_path
    )
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (json.loads(job.communicate()[0]) for job in jobs)
    assert first["metrics"] == second["metrics"]
    assert first["out"] != second["out"]


@pytest.mark.slow
def test_a_full_disk_ends_the_job_with_a_usable_checkpoint(alone, train, toys_file, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    alone.run("mount", "-t", "tmpfs", "-o", "size=30m", "none", disk)  # room for two checkpoints
    words = [
        "train",
        f"{toys_file}:wide",
        "--set=rows=4800",
        "--epochs=1",
        "--devices=2",
        "--set=checkpoint_seconds=0.01",
    ]
    done = alone.run(*RAMPUP, *words, "--out", disk / "run", check=False)
    assert done.returncode == 1, done.stderr
    assert "Free some space" in done.stderr
    assert "Traceback" not in done.stderr
    shutil.copytree(f"/proc/{alone.pid}/root{disk}/run", tmp_path / "moved")
    resumed = train("wide", out=tmp_path / "moved", rows="4800", epochs=1)
    assert resumed["resumed_from_step"] > 0
    assert_close(resumed.weights, train("wide", rows=4800, epochs=1).weights, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_a_cut_link_ends_both_hosts_with_one_message_and_a_usable_checkpoint(train, toys_file, tmp_path):
    names = {"localhost": "127.0.0.1", "east": "10.0.0.1", "west": "10.0.0.2"}
    with host("east", tmp_path, names) as east, host("west", tmp_path, names) as west:
        ends = ["wire", "netns", str(east.pid), "type", "veth", "peer", "wire", "netns", str(west.pid)]
        subprocess.run(["nsenter", f"--target={east.pid}", "--net", "ip", "link", "add", *ends], check=True)
        jobs, settings = [], {"trouble": "wait", "mark": str(tmp_path / "mark"), "epochs": 100}
        for rank, (each, name) in enumerate(((east, "east"), (west, "west"))):
            each.run("sh", "-ec", f"ip addr add {names[name]}/24 dev wire; ip link set wire up")
            words = [
                f"--set={key}={value}"
                for key, value in (settings | {"stall_seconds": 4, "checkpoint_seconds": 0.1}).items()
            ]
            launch = [f"RANK={rank}", "WORLD_SIZE=2", "MASTER_ADDR=east", "MASTER_PORT=29500", *RAMPUP]
            command = each.command(*launch, "train", f"{toys_file}:troubled", *words, "--out=run", cwd=tmp_path)
            jobs.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        wait_for((tmp_path / "mark").exists)
        west.run("ip", "link", "set", "wire", "down")
        said = "".join(job.communicate(timeout=120)[1] for job in jobs)
    assert [job.returncode for job in jobs] == [1, 1]
    assert said.count("Error:") == 1
    assert "the network between east, west is down" in said
    resumed = train("troubled", out=tmp_path / "run", **settings)
    assert resumed["resumed_from_step"] > 0
    assert_close(resumed.weights, train("mlp", epochs=100).weights, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_doctor_times_a_real_all_reduce(quick_command, tmp_path):
    found = json.loads(quick_command("doctor", "--json").stdout)
    measured = found["all_reduce"]
    assert len(found["ranks"]) == 2
    assert measured["correct"]
    assert found["problems"] == []
    assert list(tmp_path.iterdir()) == []
    assert min(measured["latency_seconds"], measured["bus_bytes_per_second"]) > 0
