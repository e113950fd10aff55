"""Scripts and the environment, with no Slurm running."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rampup import InputError
from rampup.api.submit import prepare
from rampup.distributed.allocation import host_names, require_consistent_tasks
from rampup.distributed.rendezvous import find_rendezvous
from rampup.launch.container import Container
from rampup.launch.sites import load_site
from rampup.launch.slurm import queue
from rampup.launch.slurm.sbatch import JobRequest, batch_script
from rampup.launch.slurm.steps import run_step
from rampup.launch.slurm.submit import Submission
from rampup.report.live import Display
from rampup.runs.folder import RunFolder
from rampup.world import World

HOSTILE = st.lists(st.sampled_from([*"a \"'\\\n\r;#%*", "$(touch hit)", "`touch hit`", "#SBATCH -x"]), min_size=1).map(
    "".join
)


def job(**changes):
    usual = {"name": "job", "words": ["train", "ncf"], "folder": RunFolder(Path("/run")), "working_folder": "/"}
    return JobRequest(**usual | {"python": "python3", "nodes": 2, "tasks_per_node": 4, "seconds": 3600} | changes)


def srun_arguments(script):
    """What bash passes to srun."""
    with tempfile.TemporaryDirectory() as folder:
        recorder = "srun() { printf '%s\\0' \"$@\"; }; cd() { :; }\n"
        done = subprocess.run(["bash", "-c", recorder + script], cwd=folder, capture_output=True)
        assert not list(Path(folder).iterdir())
    return done.stdout.decode().split("\0")[:-1]


@given(HOSTILE)
def test_users_text_reaches_the_command_as_text(text):
    script = batch_script(job(words=["train", text], working_folder=text, python=text, environment={"A": text}))
    assert srun_arguments(script)[1:] == [text, "-P", "-m", "rampup", "train", text]


@given(HOSTILE, st.sampled_from(["name", "mail", "account", "partition", "folder", "modules", "options"]))
@example("a b", "name")
def test_users_text_adds_no_line_to_the_script_or_is_refused(text, key):
    def script(text):
        value = {"folder": RunFolder(Path("/no", text)), "modules": [text], "options": [f"--comment={text}"]}
        return batch_script(job(**{key: value.get(key, text)}))

    try:
        found = script(text)
    except InputError:
        return
    assert len(found.splitlines()) == len(script("a").splitlines())
    assert srun_arguments(found)[-2:] == ["train", "ncf"]


@pytest.mark.parametrize(
    ("runtime", "expected"),
    [
        ("pyxis", ["--container-image=my image", "--container-mounts=/a b:/a b,/c:/c", "--container-workdir=/"]),
        (
            "apptainer",
            [
                *("env", "-u", "PYTHONPATH", "-u", "PYTHONHOME", "PYTHONNOUSERSITE=1"),
                *("apptainer", "exec", "--nv", "--bind", "/a b,/c", "--pwd", "/", "my image"),
            ],
        ),
    ],
)
def test_a_container_wraps_each_task_and_the_cores_are_repeated_on_srun(runtime, expected):
    container = Container(engine=runtime, image="my image", mounts={"/a b": "/a b", "/c": "/c"})
    script = batch_script(job(container=container, gpus_per_node=4, cores_per_task=12))
    assert srun_arguments(script)[1:-5] == ["--cpus-per-task=12", *expected, "python"]


@pytest.mark.parametrize(
    ("nodes", "hosts"),
    [
        ("alpha,beta", "alpha beta"),
        ("gpu-a-[08-10]", "gpu-a-08 gpu-a-09 gpu-a-10"),
        ("a,b[001,003],c", "a b001 b003 c"),
        ("r[1-2]n[9-10].x", "r1n9.x r1n10.x r2n9.x r2n10.x"),
    ],
)
def test_the_first_node_of_the_list_hosts_the_meeting(monkeypatch, nodes, hosts):
    assert host_names(nodes) == hosts.split()
    monkeypatch.setattr("os.environ", {"SLURM_STEP_NODELIST": nodes, "SLURM_JOB_ID": "7"})
    meeting = find_rendezvous(World(1, 4, launcher="srun"))
    assert meeting.torch_address[0] == hosts.split()[0]
    os.environ.update(SLURM_JOB_ID="8", RAMPUP_HOST_SUFFIX="i")
    other = find_rendezvous(World(1, 4, launcher="srun"))
    assert other.torch_port != meeting.torch_port
    assert other.hosts[0].split(".")[0][-1] == "i"


def test_one_task_in_all_but_two_per_node_names_both_settings(monkeypatch):
    monkeypatch.setattr("os.environ", {"SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "2"})
    with pytest.raises(InputError, match=r"--ntasks=1 .* --ntasks-per-node=2"):
        require_consistent_tasks()


def planned(**asked):
    return prepare(Submission(**{"words": ["doctor"], "site": "jureca", "account": "p"} | asked), Display(True))[1]


@pytest.mark.parametrize(
    ("given", "line"),
    [("90m", "01:30:00"), ("45", "00:45:00"), ("10:30", "00:11:00"), ("2:00:00", "02:00:00"), ("0-12", "12:00:00")],
)
def test_times_are_read_as_slurm_reads_them(given, line):
    assert f"#SBATCH --time={line}\n" in planned(time=given)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"site": "jureka"}, "Did you mean 'jureca'"),
        ({"account": None}, "need an account"),
        ({"dev": True, "time": "3h"}, "over the limit"),
        ({"time": "0"}, "not a length of time"),
        ({"site": "jusuf", "devices": 4}, "has 1 GPU"),
        ({"cores": 64}, "do not fit"),
        ({"resume": True}, "needs --out"),
        ({"options": ["--array=0-1"]}, "cannot be passed on"),
        ({"container": "missing.sif"}, "does not exist"),
    ],
)
def test_a_sites_limits_are_checked(asked, message):
    with pytest.raises(InputError, match=message):
        planned(**asked)


@pytest.mark.parametrize("forbidden", [[], ["sinfo", "sbatch", "srun"]])
def test_a_slurm_that_is_missing_or_may_not_be_run_is_named(monkeypatch, tmp_path, forbidden):
    for name in forbidden:
        (tmp_path / name).touch(0o644)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "#SBATCH --time=00:45:00\n" in planned(time="45")
    with pytest.raises(InputError, match="sbatch is not on the PATH"):
        queue.slurm("sbatch")
    (folder := RunFolder(tmp_path / "run")).log(0).parent.mkdir(parents=True)
    with pytest.raises(InputError, match="srun is not on the PATH"):
        run_step(folder, nodes=2, devices=1)


def test_a_site_file_extends_a_built_in_one(tmp_path):
    (path := tmp_path / "site.toml").write_text(
        'extends = "jureca"\r\naccount = "mine"\r\n[environment]\r\nA = 1', "utf-8-sig"
    )
    site = load_site(str(path))
    assert site.partition == "dc-gpu"
    assert site.account == "mine"
    assert site.environment["A"] == 1
    assert site.environment["NCCL_SOCKET_IFNAME"] == "ib0"
    path.write_text("partiton = 'a'")
    with pytest.raises(InputError, match="Did you mean 'partition'"):
        load_site(str(path))


def test_a_job_that_the_queue_has_forgotten_is_known_without_sacct(login_node, cluster, tmp_path):
    for number, status in ((9001, "0"), (9002, "1"), (9003, None)):
        (folder := tmp_path / str(number) / "slurm").mkdir(parents=True)
        queue.remember(queue.Job(id=number, name="old", out=str(folder.parent), nodes=1, submitted=number))
        if status:
            (folder / "exit-status").write_text(status)
    assert cluster("sacct", check=False).returncode
    jobs = json.loads(cluster("rampup", "jobs", "--json").stdout)["jobs"]
    assert [each["state"] for each in jobs] == ["COMPLETED", "FAILED", "ENDED"]
