import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from http.client import HTTPConnection
from pathlib import Path

import pytest

from rampup.api.run import run as run_ranks
from rampup.distributed.rendezvous import LOOPBACK, free_ports, local_rendezvous
from rampup.launch.horovod import digest_of, rendezvous_server, uses_horovod
from rampup.launch.script import run_script
from rampup.world import World

# It builds its requests as horovod/common/gloo/http_store.h does, and waits for the other rank's value.
CLIENT = """
import json, os, time, urllib.request
if False:
    import horovod.torch
address, port = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"], os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"]
rank = os.environ["HOROVOD_RANK"]
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

def ask(method, name, body=None):
    for _ in range(600):
        try:
            url = f"http://{address}:{port}/global/{name}"
            return opener.open(urllib.request.Request(url, body, method=method)).read()
        except OSError:
            time.sleep(0.05)

ask("PUT", rank, f"from {rank}".encode())
json.dump(ask("GET", 1 - int(rank)).decode(), open(f"{rank}.json", "w"))
ask("PUT", "done", b"") if rank == "1" else ask("GET", "done")
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOROVOD_CONTROLLER", raising=False)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def heard():
    return [json.loads(Path(f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("python a.py", {"a.py": "def main():\n    import horovod.torch as hvd"}),
        ("python a.py", {"a.py": "import importlib\nimportlib.import_module('horovod.torch')"}),
        ("python code/a.py", {"code/a.py": "from tools import b", "code/tools/b.py": "from horovod import torch"}),
        ("python -m pack.a", {"pack/a.py": "from . import b", "pack/b.py": "import horovod"}),
        ("python -m pack", {"pack/__main__.py": "from .b import main", "pack/b.py": "import horovod"}),
        ("sh a.sh", {"a.sh": 'exec python a.py "$@"', "a.py": "import horovod"}),
    ],
    ids=["in a function", "by name", "local module", "module", "package", "shell script"],
)
def test_an_import_of_horovod_is_found(command, files):
    write(files)
    assert uses_horovod(command.split())


def test_a_script_that_only_speaks_of_horovod_gets_no_server(monkeypatch):
    monkeypatch.setattr("rampup.launch.script.rendezvous_server", lambda *_: pytest.fail("A server was opened."))
    write({"a.py": "import os  # not horovod\nassert 'HOROVOD_GLOO_RENDEZVOUS_ADDR' not in os.environ"})
    assert run_ranks(["a.py"], 2) == (0, "")


def test_horovods_ranks_meet():
    write({"a.py": CLIENT})
    assert run_ranks(["a.py"], 2) == (0, "")
    assert heard() == ["from 1", "from 0"]


def test_the_tasks_of_another_launcher_meet_with_keys_of_their_own(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("rampup.launch.script.stop_requests", lambda _: nullcontext([]))  # Threads get no signals.
    write({"a.py": CLIENT})
    meeting = local_rendezvous(2)

    def task(rank):
        return run_script([sys.executable, "a.py"], [World(rank, 2, rank, 2, launcher="srun")], meeting, True)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(task, range(2))) == [(0, "")] * 2
    assert heard() == ["from 1", "from 0"]


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE"])
@pytest.mark.parametrize("prefix", ["", "/wrong", f"/{digest_of('right')}"], ids=["none", "wrong", "digest"])
def test_the_server_refuses_a_request_without_the_key(method, prefix, capfd):
    (port,) = free_ports(1)
    with rendezvous_server(LOOPBACK, port, [digest_of("right")]), closing(HTTPConnection(LOOPBACK, port)) as client:
        client.request(method, f"{prefix}/global/0")
        assert client.getresponse().status == 403
    assert capfd.readouterr().err == ""
