import ctypes
import functools
import gc
import itertools
import json
import os
import subprocess
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from nvidia_driver import build_nvml
from safetensors.torch import load_file

from rampup.api.request import build_spec
from rampup.cli.app import main
from rampup.launch.local import LocalLauncher
from rampup.runs.folder import claim

TOYS = Path(__file__).with_name("toys.py")
# Each group needs large libraries of its own, which only one worker and its fork server then have to import.
GROUPS = {
    "models": (
        "adapters/",
        "workloads/",
        "test_docs.py",
        "test_examples.py",
        "engine/torch/test_no_waits.py",
        "engine/torch/test_recomputation.py",
        "engine/torch/test_scalar_tracing.py",
        "loader/test_to_tensorflow.py",
    ),
    "jax": ("engine/jax/", "api/", "techniques/", "loader/test_to_jax.py"),
    "launchers": ("launch/slurm/test_cluster.py", "launch/test_launchers.py"),
}

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
gc.set_threshold(100_000)  # as in preload/sitecustomize.py


@pytest.fixture(scope="session", autouse=True)
def quick_processes(tmp_path_factory):
    """The tests' programs are tiny, so their time goes to importing and compiling."""
    with suppress(OSError):  # There are more processes than cores, and this policy switches between them less often.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(TOYS.with_name("preload")), prepend=os.pathsep)
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        patch.setenv("KERAS_BACKEND", "torch")  # Importing TensorFlow would choose itself, for all later tests.
        patch.setenv("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")  # Too few kernels would repay them.
        patch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # A thread that spins takes a core from another test.
        yield


def group_of(path):
    name = str(path.relative_to(TOYS.parent))
    return next((group for group, places in GROUPS.items() if name.startswith(places)), name)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A worker takes a whole group or file. The longest start first, so that none is left alone with one at the end."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item.path)))
    first = [*GROUPS, "tuning/test_scale.py"]
    items.sort(key=lambda item: group_of(item.path) not in first)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def keep_to(folder, monkeypatch):
    """No test writes to the user's cache, or downloads from anywhere but a folder or a server of its own."""
    monkeypatch.setenv("RAMPUP_DATA", str(folder / "data"))
    monkeypatch.setenv("RAMPUP_MIRROR", (folder / "no-mirror").as_uri())
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    keep_to(folder := tmp_path_factory.mktemp("cache"), monkeypatch)
    return folder / "data"


class Run(dict):
    """A `result.json`, with its folder at hand."""

    def __init__(self, path):
        super().__init__(json.loads((path / "result.json").read_text()))
        self.path = path

    @property
    def weights(self):
        return load_file(self.path / "model.safetensors")

    def events(self, kind):
        lines = map(json.loads, (self.path / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if line["event"] == kind]


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    """All tests share one, to import torch and the other large libraries once."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        keep_to(tmp_path_factory.mktemp("cache"), monkeypatch)
        monkeypatch.setenv("RAMPUP_TEST_PRELOAD", str(tmp_path_factory.mktemp("needs")))
        shared = LocalLauncher()
    with closing(shared):
        yield shared


@pytest.fixture
def shared_launcher(launcher, monkeypatch):
    """Has rampup's functions use it too. It does one run at a time, so trials side by side take turns."""
    turn = threading.Lock()

    def run(*words):
        with turn:
            launcher.run(*words)

    monkeypatch.setattr("rampup.launch.executor.LocalLauncher", lambda: SimpleNamespace(run=run, close=lambda: None))


def reference(name):
    """A workload of `toys.py`; or `jax:name` of `jax_toys.py`, `=name` that is built in, or a file."""
    if name.startswith("jax:"):
        return f"{TOYS.with_name('jax_toys.py')}{name.removeprefix('jax')}"
    return name.removeprefix("=") if name.startswith("=") or name.endswith(".py") else f"{TOYS}:{name}"


def trained(launcher, name, out, resume=False, seed=0, init_from=None, data=None, **changes):
    spec = build_spec(reference(name), data, "prototype", seed, init_from, changes)
    with claim(out, spec, resume=resume) as folder:
        launcher.run(folder, spec.ranks_per_node)
    return Run(folder.path)


@pytest.fixture
def train(launcher, tmp_path):
    """Trains a workload in real processes. A run in `out` is resumed."""
    numbers = itertools.count()

    def run(name, out=None, **changes):
        return trained(launcher, name, out or tmp_path / f"run-{next(numbers)}", out is not None, **changes)

    return run


@pytest.fixture(scope="session")
def baseline(launcher, tmp_path_factory):
    """As `train`, for a run that is only compared with. Each is trained once, for all tests."""

    @functools.cache
    def run(name, **changes):
        return trained(launcher, name, tmp_path_factory.mktemp("baseline"), **changes)

    return run


@pytest.fixture
def rampup_command(tmp_path):
    def run(*words):
        command = [sys.executable, "-m", "rampup", *map(str, words)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)

    return run


@pytest.fixture
def quick_command(tmp_path, shared_launcher, capfd):
    """As `rampup_command`, but only the ranks are processes of their own."""

    def run(*words):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            patch.setattr(sys, "argv", ["rampup", *map(str, words)])
            patch.setattr(os, "_exit", sys.exit)
            with pytest.raises(SystemExit) as ended:
                main()
        return subprocess.CompletedProcess(words, ended.value.code, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    return build_nvml(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def driver(nvml_folder, monkeypatch):
    """`driver(gpus=2, cuda=12040, capability=70, refused=1)` pretends one, to this process and to those it starts."""
    import pynvml

    def pretend(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"FAKE_{name.upper()}", str(value))

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_folder), prepend=os.pathsep)
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(nvml_folder / "libnvidia-ml.so.1"))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr("rampup.launch.gpus._nvml", lambda: pynvml)
    return pretend


@pytest.fixture(scope="session")
def toys_file():
    return TOYS


@pytest.fixture(scope="session")
def real_data():
    if "RAMPUP_TEST_DATA" not in os.environ:
        pytest.skip("RAMPUP_TEST_DATA does not name a folder of real data")
    return Path(os.environ["RAMPUP_TEST_DATA"])
