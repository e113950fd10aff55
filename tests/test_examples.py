import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rampup

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"

ONE_LAUNCHER = """
import types, rampup.launch.executor as executor  # Torch is then imported once for all runs.
shared = types.SimpleNamespace(run=executor.LocalLauncher().run, close=lambda: None)
executor.LocalLauncher = lambda: shared
"""

pytestmark = pytest.mark.usefixtures("shared_launcher")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data", "settings", "metric", "least"),
    [
        ("neumf.py", "ml-1m-ncf", {"batch_size": 8192, "lr": 0.02, "fused": True}, "hr@10", 0.55),
        ("digits.py", "mnist", {"batch_size": 128, "lr": 0.004}, "accuracy", 0.95),
    ],
)
def test_an_example_learns_from_real_data_in_one_epoch(real_data, tmp_path, name, data, settings, metric, least):
    result = rampup.train(ROOT / "examples" / name, data=real_data / data, epochs=1, out=tmp_path, **settings)
    assert result["metrics"]["test"][metric] > least


@pytest.mark.slow
def test_a_hugging_face_fine_tune_from_16_bit_weights_is_exact_on_two_ranks(quick_command, tmp_path):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(tmp_path / "tiny")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).half().save_pretrained(
        tmp_path / "tiny"
    )
    reviews = ({"text": f"{'film ' * (n % 7)}{words[5 + n % 2]}", "label": words[5 + n % 2]} for n in range(100))
    (tmp_path / "synthetic.jsonl").write_text("\n".join(map(json.dumps, reviews)))
    given = ["--data", "synthetic.jsonl", "--set", f"checkpoint={tmp_path / 'tiny'}", "--lr", "0.003"]
    done = quick_command("check", EXAMPLES / "hf_classifier.py", *given, "--devices", "2", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["status"] == "passed"


@pytest.mark.slow
def test_own_loops_in_jax_and_tensorflow_end_with_the_same_weights_on_any_devices(rampup_command, monkeypatch):
    outputs = [
        rampup_command("run", "--devices=2", "--", EXAMPLES / f"own_loop_{name}.py") for name in ("jax", "tensorflow")
    ]
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "3")
    outputs.append(subprocess.run([sys.executable, EXAMPLES / "own_loop_jax.py"], capture_output=True, text=True))
    found = [re.search(r"Epoch 1: 1001 rows on (\d) device\(s\), weights \[(.*)\]", done.stdout) for done in outputs]
    assert [each and each[1] for each in found] == ["2", "2", "3"], [done.stderr for done in outputs]
    first, *others = ([float(number) for number in each[2].split()] for each in found)
    assert others == [pytest.approx(first, abs=2e-4)] * 2


@pytest.mark.slow
def test_the_own_loop_runs_under_plain_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    printed = subprocess.check_output([*command, "--nproc-per-node=2", EXAMPLES / "own_loop.py"], text=True)
    assert printed.count("4,200 rows") == 2


@pytest.mark.skipif("RAMPUP_TEST_HOROVOD" not in os.environ, reason="RAMPUP_TEST_HOROVOD names no Python with Horovod")
def test_a_horovod_script_runs_unchanged(rampup_command):
    done = rampup_command("run", "--devices=2", "--", os.environ["RAMPUP_TEST_HOROVOD"], EXAMPLES / "horovod_script.py")
    assert [f"Rank {rank} of 2: weights [1.0, 2.0, 3.0]" in done.stdout for rank in range(2)] == [True] * 2, done.stderr


@pytest.mark.slow
def test_the_workshop_runs_from_top_to_bottom_at_a_small_size(tmp_path, monkeypatch):
    import nbformat
    from nbclient import execute

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(EXAMPLES / "workshop.ipynb", 4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += '\nDATA = {"users": 300, "items": 300, "interactions": 3000}'
    parameters.source += '\nEPOCHS, SMALL, LARGE, SEARCH = 2, 128, 1024, {"target": 0.05}'
    parameters.source += ONE_LAUNCHER
    outputs = [each for cell in execute(notebook, cwd=tmp_path).cells for each in cell.get("outputs", ())]
    printed = "".join(each.get("text", "") for each in outputs)
    assert printed.count(": HR@10 ") == 9, printed
    assert "reached_target: " in printed
    assert sum("image/png" in each.get("data", ()) for each in outputs) == 5


@pytest.mark.slow
def test_a_sweep_times_a_standard_model_beside_an_outside_program(quick_command):
    runs = json.loads(quick_command("bench", EXAMPLES / "outside_programs.yml", "--json").stdout)["runs"]
    assert [(run["benchmark"], run["status"]) for run in runs] == [("quartznet", "completed"), ("script", "completed")]
    assert runs[1]["metrics"]["microseconds"]["median"] > 0
