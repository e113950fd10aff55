"""A real Slurm of two nodes with four pretended GPUs each, inside one private host."""

import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from namespaces import host, require, wait_for

NODES = ("node-a", "node-b")
JUELICH = ("dc-gpu", "dc-gpu-devel", "booster", "develbooster", "gpus", "develgpus")


def configuration(folder):
    settings = {
        "ClusterName": "rampup",
        "SlurmctldHost": "login(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge,cred_expire=10",  # A requeued job is held for that long.
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": f"{folder}/%n",
        "SlurmctldPidFile": f"{folder}/controller.pid",
        "SlurmdPidFile": f"{folder}/%n.pid",
        "SlurmctldLogFile": f"{folder}/controller.log",
        "SlurmdLogFile": f"{folder}/%n.log",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "GresTypes": "gpu",
        "KillWait": 20,
    }
    return [
        *(f"{key}={value}" for key, value in settings.items()),
        *(f"NodeName={node} NodeAddr=127.0.0.1 Port={7001 + n} CPUs=128 Gres=gpu:4" for n, node in enumerate(NODES)),
        "PartitionName=batch Nodes=ALL Default=YES MaxTime=2:00:00",
        *(f"PartitionName={name} Nodes=ALL MaxTime={2 if 'devel' in name else 24}:00:00" for name in JUELICH),
    ]


@pytest.fixture(scope="session")
def login_node():
    require("slurmctld", "slurmd", "sbatch", "munged")
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # A short path, for its sockets.
    folder.chmod(0o755)
    (folder / "slurm.conf").write_text("\n".join(configuration(folder)) + "\n")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    for number in range(4):
        (folder / f"gpu{number}").symlink_to("/dev/null")
    (folder / "key").write_bytes(secrets.token_bytes(64))
    (folder / "key").chmod(0o600)
    names = dict.fromkeys(("localhost", "login", *NODES), "127.0.0.1")
    with pytest.MonkeyPatch.context() as patch, host("login", folder, names) as login:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
        files = {
            "socket": "munge",
            "key-file": "key",
            "pid-file": "munge.pid",
            "log-file": "munge.log",
            "seed-file": "seed",
        }
        login.run("munged", "--force", *(f"--{option}={folder / name}" for option, name in files.items()))
        login.run("slurmctld")
        # Each node has a name of its own, and what is put in `local` on the first cannot be seen on the second.
        (folder / "local").mkdir()
        for node, mount in zip(NODES, ("", f"mount -t tmpfs none {folder}/local;"), strict=True):
            login.run("unshare", "--uts", "--mount", "sh", "-ec", f"hostname {node}; {mount} slurmd -N {node}")
        wait_for(
            lambda: login.run("sinfo", "-hp", "batch", "-t", "idle", "-o", "%D", check=False).stdout.strip() == "2"
        )
        login.local_folder = folder / "local"
        yield login
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def cluster(login_node, tmp_path):
    """Runs a command on the login node, in the test's folder. `rampup` stands for this checkout's."""

    def run(*words, **options):
        words = [part for word in words for part in ([sys.executable, "-m", "rampup"] if word == "rampup" else [word])]
        return login_node.run(*words, cwd=tmp_path, **options)

    yield run
    login_node.run("scancel", "--me", "--partition=batch")
