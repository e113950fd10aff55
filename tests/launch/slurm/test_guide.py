"""The commands of the manual that need a cluster, at two ranks and two steps."""

import json
import os
import sys
from pathlib import Path

import pytest
from snippets import PAGES, blocks, commands, needs_a_cluster


@pytest.mark.slow  # Each launcher also has a quicker test of its own.
def test_the_documented_commands_run(cluster, login_node, tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(blocks("first-search", "python")[0])
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for words in filter(needs_a_cluster, (words for page in PAGES for words in commands(page))):
        login_node.run(*words, cwd=tmp_path)
    results = [json.loads(path.read_text()) for path in tmp_path.glob("run*/**/result.json")]
    assert sorted(each["world_size"] for each in results if "steps" in each) == [2, 2, 2, 2, 4]
