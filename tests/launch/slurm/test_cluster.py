"""Real jobs on the two-node Slurm."""

import json
import shlex
import sys

import pytest
from marks import slow
from namespaces import wait_for
from safetensors.torch import load_file
from torch.testing import assert_close


@pytest.fixture
def submit(cluster, toys_file):
    def run(options, command, *more, check=True):
        words = [word.replace("TOYS", str(toys_file)) for word in command.split()]
        return cluster("rampup", "submit", "--json", *shlex.split(options), "--", *words, *more, check=check)

    return run


@pytest.fixture(scope="module", autouse=True)
def near_its_limit(login_node, toys_file, tmp_path_factory):
    """A job that takes a minute to meet its time limit. The other tests run meanwhile, and the last checks it."""
    folder = tmp_path_factory.mktemp("limit")
    options = "--json --nodes 2 --partition gpus --time 2 --no-load"
    command = f"train {toys_file}:troubled --set trouble=wait --set mark=mark --set threads=1 --epochs 500 --out run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        done = login_node.run(
            sys.executable, "-m", "rampup", "submit", *options.split(), "--", *command.split(), cwd=folder
        )
    return done, folder / "run"


def job_of(cluster, done):
    number = json.loads(done.stdout)["job_id"]
    return lambda: dict(
        each.partition("=")[::2] for each in cluster("scontrol", "-o", "show", "job", number).stdout.split()
    )


def assert_weights_of(one, folder):
    assert_close(load_file(folder / "model.safetensors"), one.weights, rtol=0, atol=1e-9)


def test_a_two_node_job_gives_the_weights_of_one_process_and_hostile_names_stay_text(
    baseline, submit, cluster, tmp_path
):
    out, name = "it's a $(touch hit) `touch hit` %j run", "my $(touch hit) job's #1"
    done = submit(
        shlex.join(["--nodes=2", "--name", name, "--mail=a+b@example.org", "--wait"]),
        "train TOYS:mlp --devices 2 --out",
        out,
    )
    result = json.loads((tmp_path / out / "result.json").read_text())
    assert result["world_size"] == 4
    assert result["recipe"]["nodes"] == 2
    assert done.stderr.count("Running on 4 x cpu") == 1
    assert_weights_of(baseline("mlp"), tmp_path / out)
    assert not list(tmp_path.rglob("hit"))
    (listed,) = json.loads(cluster("rampup", "jobs", "--json").stdout)["jobs"]
    assert listed["name"] == name
    assert listed["state"] == "COMPLETED"
    assert listed["out"] == str(tmp_path / out)
    assert "Running on 4 x cpu" in cluster("rampup", "jobs", "logs").stdout
    assert "#SBATCH --gres=gpu:2" in (tmp_path / out / "slurm/job.sbatch").read_text()


@pytest.mark.slow
def test_a_cancel_saves_and_does_not_requeue(submit, cluster, tmp_path):
    command = "train TOYS:troubled --set trouble=wait --set mark=mark --epochs 500 --set workers=1 --out run"
    job = job_of(cluster, submit("--nodes 2 --no-load", command))
    wait_for((tmp_path / "mark").exists)
    assert "is RUNNING in" in submit("--no-load", command, "--resume", check=False).stderr
    cluster("rampup", "jobs", "cancel", job()["JobId"])
    wait_for(lambda: job()["JobState"] == "CANCELLED")
    assert job()["Restarts"] == "0"
    assert len(list(tmp_path.glob("run/checkpoints/*"))) == 1


@pytest.mark.slow
def test_a_crash_is_told_once_and_does_not_requeue(submit, cluster):
    done = submit("--nodes 2 --no-load --wait", "train TOYS:troubled --set trouble=raise", check=False)
    assert done.returncode == 1
    assert job_of(cluster, done)()["Restarts"] == "0"
    assert done.stderr.count("Rank 1 on node-b failed") == 1
    assert done.stderr.count("Error: Rank") == 1


def test_data_that_the_second_node_lacks_fails_before_step_0(cluster, login_node, toys_file, tmp_path):
    (data := login_node.local_folder / "data.txt").touch()
    done = cluster("srun", "--nodes=2", "rampup", "train", f"{toys_file}:with_data", "--data", data, check=False)
    assert done.returncode == 2
    assert done.stderr.count(f"Rank 1 on node-b: The data '{data}' does not exist") == 1
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("site", ["juwels-booster", *map(slow, ("jureca", "juwels", "jusuf"))])
@pytest.mark.parametrize("dev", ["", "--dev"])
def test_slurm_accepts_each_juelich_script(submit, cluster, site, dev):
    script = json.loads(submit(f"--site {site} {dev} --nodes 2 --account p1 --dry-run --no-load", "train ncf").stdout)[
        "script"
    ]
    assert "to start at" in cluster("sbatch", "--test-only", input=script).stderr


@pytest.mark.parametrize(
    ("options", "command", "message"),
    [
        ("--time 3h --no-load", "train ncf", "is over the limit of 2.0 h"),
        ("--nodes 3 --no-load", "train ncf", "Slurm refuses"),
        ("", "train missing_extra.py", "No module named 'no_such_extra'"),
    ],
)
def test_what_could_never_run_is_not_queued(submit, cluster, tmp_path, options, command, message):
    (tmp_path / "missing_extra.py").write_text("import no_such_extra")
    done = submit(options, command, check=False)
    assert done.returncode == 2, done.stderr
    assert message in done.stderr
    assert not ((tmp_path / "runs").exists())


def test_a_script_submitted_from_inside_a_job_gets_its_own_ranks_and_no_binding(cluster, tmp_path):
    script = "import json, os; json.dump(dict(os.environ), open(os.environ['RANK'] + '.json', 'w'))"
    inner = ["--nodes=2", "--devices=2", "--cpus-per-task=3", "--wait", "--", "run", "--", sys.executable, "-c", script]
    cluster("srun", "--ntasks=1", "env", "SLURM_CPU_BIND=verbose,mask_cpu:0x1", "rampup", "submit", *inner)
    found = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    assert {(each["MASTER_ADDR"], each["WORLD_SIZE"], each["SLURM_CPUS_PER_TASK"]) for each in found} == {
        ("node-a", "4", "3")
    }
    assert [each["LOCAL_RANK"] + each["NODE_RANK"] for each in found] == ["00", "10", "01", "11"]
    workers = json.loads(found[3]["TF_CONFIG"])["cluster"]["worker"]
    assert [worker[:6] for worker in workers] == ["node-a"] * 2 + ["node-b"] * 2
    assert len(set(workers)) == 4
    assert not any("mask_cpu" in each.get("SLURM_CPU_BIND", "") for each in found)


@pytest.mark.slow
def test_on_the_default_site_each_gpu_gets_its_share_of_the_nodes_cores(submit):
    assert "#SBATCH --cpus-per-task=32" in submit("--devices 2 --dry-run --no-load", "train ncf").stdout


@pytest.mark.slow
def test_doctor_reduces_across_the_allocation(cluster):
    found = json.loads(cluster("salloc", "--nodes=2", "rampup", "doctor", "--json").stdout)
    assert [rank["host"] for rank in found["ranks"]] == ["node-a", "node-b"]
    assert found["all_reduce"]["correct"]


@pytest.mark.slow
def test_scale_searches_over_node_counts_and_survives_its_time_notice(submit, cluster, tmp_path):
    job = job_of(cluster, submit("--nodes 2 --no-load", "scale TOYS:improvable --target 0.8 --out search"))
    wait_for(lambda: list(tmp_path.glob("search/trials/*/finished.json")))
    cluster("scancel", "--batch", "--signal=USR1", job()["JobId"])
    wait_for(lambda: job()["JobState"] in ("COMPLETED", "FAILED"), seconds=400)
    assert job()["JobState"] == "COMPLETED", (tmp_path / "search/slurm/output.log").read_text()
    assert job()["Restarts"] == "1"
    probes = json.loads((tmp_path / "search/scale.json").read_text())["probes"]
    assert {probe["settings"].get("nodes", 1) for probe in probes if probe["status"] == "completed"} == {1, 2}


@pytest.mark.slow
def test_a_rounds_trials_run_side_by_side_as_steps(submit, tmp_path):
    submit("--nodes 2 --no-load --wait", "scale TOYS:improvable --target 0.8 --out search")
    spans = sorted(
        (path.stat().st_mtime, (path.parent / "result.json").stat().st_mtime)
        for path in tmp_path.glob("search/trials/search-*/spec.json")
    )
    assert spans[1][0] < spans[0][1]
    assert "2 trials side by side" in (tmp_path / "search/slurm/output.log").read_text()
    assert "tried again" not in (tmp_path / "search/slurm/output.log").read_text()


@pytest.mark.slow
def test_a_commands_runs_are_steps_and_its_words_stay_text(submit, toys_file, tmp_path):
    script = [sys.executable, "-S", toys_file.with_name("wasteful.py"), "{lr=0.001}", "32", "{epochs=20}", "{seed}"]
    words = ["sh", "-c", 'echo "step $SLURM_STEP_ID on $SLURMD_NODENAME"; exec "$@"', "{out}", *script, "$(touch hit)"]
    submit("--nodes 2 --wait", r"scale --valid valid.accuracy.(\S+) --out search --", *words)
    assert json.loads((tmp_path / "search/scale.json").read_text())["verdict"] == "kept"
    firsts = [log.read_text().split() for log in tmp_path.glob("search/trials/search-*/output.log")]
    assert len({words[1] for words in firsts}) == len(firsts)
    assert len({words[3] for words in firsts}) == 2
    assert not list(tmp_path.rglob("hit"))


@pytest.mark.slow
def test_jax_on_two_nodes_gives_the_weights_of_one_device_after_a_kill(cluster, train, toys_file, tmp_path):
    command = [
        "srun",
        "--nodes=2",
        "rampup",
        "train",
        f"{toys_file.with_name('jax_toys.py')}:mlp",
        "--out=run",
        "--resume",
    ]
    command += ["--epochs=15", "--set=checkpoint_seconds=0.01", "--set=kill=killed"]
    assert "Rank 1 on node-b died" in cluster(*command, check=False).stderr
    assert "Resuming after step" in cluster(*command).stderr
    assert_weights_of(train("jax:mlp", epochs=15), tmp_path / "run")


@pytest.mark.slow
def test_a_sweeps_system_may_be_a_site(cluster, toys_file, tmp_path):
    workload = {"workload": f"{toys_file}:mlp", "seconds": 0.2, "repeats": 1, "params": {"nodes": 2}}
    benchmarks = {
        "own": workload,
        "foreign": {"command": "echo speed $SLURM_JOB_ID", "metrics": {"job": r"speed (\d+)"}},
    }
    systems = {"cluster": {"site": "slurm", "devices-ids": [0], "cpu": True}}
    (tmp_path / "benchmarks.yml").write_text(json.dumps({"systems": systems, "benchmarks": benchmarks}))
    own, foreign = json.loads(cluster("rampup", "bench", "--json").stdout)["runs"]
    assert own["metrics"]["all_reduce_seconds"]["median"] > 0
    assert foreign["metrics"]["job"]["median"] > 0


def test_a_job_near_its_time_limit_requeues_once_and_ends_with_the_unbroken_weights(near_its_limit, cluster, train):
    submitted, out = near_its_limit
    job = job_of(cluster, submitted)
    wait_for(lambda: job()["JobState"] in ("COMPLETED", "FAILED", "TIMEOUT"), seconds=400)
    assert job()["JobState"] == "COMPLETED"
    assert job()["Restarts"] == "1"
    assert json.loads((out / "result.json").read_text())["resumed_from_step"] > 20
    assert_weights_of(train("mlp", epochs=500), out)
