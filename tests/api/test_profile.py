"""`rampup profile`, with real steps."""

import json
import time
from pathlib import Path

import pytest
import torch
import toys
from marks import slow

import rampup


class SlowRows(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.005)
        return {"x": torch.ones(6, dtype=torch.float64), "y": 0}


def test_slow_reading_is_found_and_its_cure_named(tmp_path):
    found = rampup.profile(rampup.Workload(**vars(toys.mlp()) | {"train": SlowRows()}), out=tmp_path, quiet=True)
    parts = found["measurement"]["profile"]["seconds_by_part"]
    assert max(parts, key=parts.get) == "data"
    assert "resident=true" in found["advice"][0]
    assert found["recipe"]["epochs"] == 10


@pytest.mark.parametrize(("name", "devices", "operator"), [("toys.py", 2, "aten::"), slow("jax_toys.py", 1, "dot")])
def test_the_command_shows_the_parts_and_writes_a_trace(quick_command, toys_file, name, devices, operator):
    done = quick_command("profile", f"{toys_file.with_name(name)}:mlp", "--devices", devices, "--json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert all(words in done.stderr for words in ("data", "copies", "heaviest operators", "What would help"))
    assert any(operator in name for name in found["timeline"]["operators"])
    assert (found["timeline"]["collectives_seconds"] > 0) == (devices > 1)
    events = json.loads(Path(found["trace"]).read_text())["traceEvents"]
    assert any(event.get("ph") == "X" and operator in event["name"] for event in events)
