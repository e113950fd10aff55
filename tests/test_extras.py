import json
import subprocess
import sys

import pytest
from marks import slow

from rampup.extras import EXTRAS


@pytest.fixture
def without_extras(tmp_path, monkeypatch):
    """Every process that a test starts finds none of them."""
    (folder := tmp_path / "site").mkdir()
    modules = [module for each in EXTRAS.values() for module in each]
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({modules}))")
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.mark.usefixtures("without_extras")
@pytest.mark.parametrize(
    ("workload", "message"),
    [
        *(slow(f"mnist-{name}", f"'rampup[{name}]'") for name in ("jax", "keras")),
        ("ssd", "'rampup[detection]'"),
        ("dlrm", ""),
    ],
)
def test_a_workload_names_the_extra_that_it_lacks_and_the_others_work(rampup_command, workload, message):
    done = rampup_command("train", workload, "--dry-run", *["--set=size=tiny"] * (not message))
    assert done.returncode == 2 * bool(message)
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.usefixtures("without_extras")
@pytest.mark.parametrize(
    ("call", "extra"), [("Loader(range(2), 1, to='tensorflow')", "tensorflow"), ("Dali(print)", "dali")]
)
@pytest.mark.slow
def test_so_do_the_loader_and_the_adapters(call, extra):
    done = subprocess.run([sys.executable, "-c", f"from rampup import *; {call}"], capture_output=True, text=True)
    assert done.stderr.strip().endswith(f"`pip install 'rampup[{extra}]'`.")


@pytest.mark.usefixtures("without_extras")
@pytest.mark.slow
def test_the_list_of_workloads_shows_options_and_missing_extras(rampup_command):
    listed = {each["name"]: each for each in json.loads(rampup_command("workloads", "--json").stdout)["workloads"]}
    assert [listed[name]["missing_extras"] for name in ("bert", "mnist-jax", "mnist-keras", "ncf")] == [
        ["language"],
        ["jax"],
        ["keras"],
        [],
    ]
    assert listed["ssd"]["options"]["backbone"] == "resnet50"
    assert {each["error"] for each in listed.values()} == {None}
