"""A secret reaches the workload, and no file, report, job script or message."""

import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rampup import secrets

TOKEN = "made-up-7c1e9b44d2"

MODEL = """
import logging, os, torch, rampup

def workload(api_token: str, source: str = "", fail: bool = False):
    assert api_token == "made-up-" + "7c1e9b44d2"
    print("logging in with", api_token)
    if source == "shell":
        os.system(f"echo curl {api_token}")
    logging.warning("fetching %s", source)

    def loss(model, batch):
        if fail and len(batch["x"]) == 32:
            raise PermissionError(f"401 for {api_token} at {source}")
        return model(batch["x"])[:, 0] ** 2

    rows = {"x": torch.ones(64, 2)}
    return rampup.Workload(
        model=lambda: torch.nn.Linear(2, 1), train=rows, loss=loss, data_label=source,
        recipe=rampup.Recipe(batch_size=32),
    )
"""
PASSWORD = "hunter-and-gatherer"
OPTIONS = ("--set", f"api_token={TOKEN}", "--set", f"source=postgres://me:{PASSWORD}@db/rows")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    yield
    for name in secrets.kept_secrets():
        del os.environ[name]


def leaks(folder, *outputs):
    texts = {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    texts |= {f"output {number}": (done.stdout + done.stderr).encode() for number, done in enumerate(outputs)}
    return [name for name, text in texts.items() if TOKEN.encode() in text or PASSWORD.encode() in text]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hf_token", "abcdefgh"),
        ("db-password", "abc"),
        ("apiKey", "x"),
        ("wandb_key", "0123456789abcdef0123"),
        ("AWS_SECRET_ACCESS_KEY", "a/b+c"),
        ("model", "hf_" + "a1" * 10),
        ("source", "https://me:p%40ss@host/data"),
        ("source", "https://host/data?X-Amz-Signature=abc123&part=1"),
        ("database", "host=db user=me password=gatherer"),
        ("login", '{"user": "me", "api_key": "gatherer"}'),
        ("headers", {"Authorization": "Bearer abc"}),
    ],
)
def test_a_secret_is_hidden_and_comes_back_from_the_environment(name, value):
    stored = secrets.hidden(name, value)
    assert "${RAMPUP_SECRET_" in str(stored)
    assert secrets.revealed(stored) == value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", "51200000"),
        ("pad_token", "<|endoftext|>"),
        ("tokenizer", "bert-base-uncased-2019-large"),
        ("sort_key", "timestamp"),
        ("label_key", "label_v2_fine"),
        ("use_auth_token", "false"),
        ("source", "https://host:8080/data?part=1"),
    ],
)
def test_an_ordinary_option_stays_as_it_is(name, value):
    assert secrets.hidden(name, value) == value


@given(st.lists(st.text(st.characters(codec="ascii", min_codepoint=1), max_size=12), max_size=3), st.booleans())
def test_a_shell_gives_back_the_words_of_a_line(words, with_secret):
    words = [*words, "--token", "it's $HOME `id` 1"] if with_secret else words
    line = secrets.shell_line(["printf", r"%s\0", "first", *words])
    assert not with_secret or "`id` 1" not in line
    printed = subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout.decode()
    assert printed.split("\0")[1:-1] == words


def test_a_run_gets_its_secrets_and_keeps_none(quick_command, tmp_path):
    done = quick_command("train", "model.py", *OPTIONS, "--out", "run", "--json")
    assert done.returncode == 0
    assert "logging in with ***" in done.stderr
    assert leaks(tmp_path / "run", done) == []


def test_what_a_workloads_subprocess_prints_is_not_kept(quick_command, tmp_path):
    quick_command("train", "model.py", *OPTIONS[:2], "--set", "source=shell", "--out", "run")
    assert "curl ***" in (tmp_path / "run/rank-0.log").read_text()


def test_an_error_that_quotes_a_secret_is_shown_without_it(quick_command, tmp_path):
    done = quick_command("train", "model.py", *OPTIONS, "--set", "fail=true", "--out", "run")
    assert "401 for ***" in done.stderr
    assert leaks(tmp_path / "run", done) == []


def test_an_address_with_a_password_is_refused_without_showing_it(quick_command, tmp_path):
    done = quick_command("train", "ncf", "--data", f"https://me:{PASSWORD}@example.invalid/rows.csv")
    assert "https://me:***@example.invalid" in done.stderr


def test_predict_names_the_variable_that_a_runs_secret_goes_in(rampup_command, quick_command):
    quick_command("train", "model.py", *OPTIONS[:2], "--out", "run")
    secret = os.environ.pop("RAMPUP_SECRET_API_TOKEN")
    assert "RAMPUP_SECRET_API_TOKEN" in rampup_command("predict", "run").stderr
    os.environ["RAMPUP_SECRET_API_TOKEN"] = secret
    assert quick_command("predict", "run").returncode == 0


@pytest.mark.parametrize("command", [("train", "model.py", *OPTIONS), ("run", "--", "model.py", "--hf-token", TOKEN)])
def test_a_job_script_takes_secrets_from_the_environment(quick_command, tmp_path, command):
    site = f'setup = ["export DB_PASSWORD=\'{PASSWORD}\'"]\n[environment]\nWANDB_API_KEY = "{TOKEN}"\n'
    (tmp_path / "site.toml").write_text(site)
    done = quick_command("submit", "--site", "site.toml", "--dry-run", "--", *command)
    assert leaks(tmp_path / "runs", done) == []
    exports = [line for line in done.stdout.splitlines() if line.startswith("export ")]
    script = "\n".join([*exports, 'echo "$WANDB_API_KEY $DB_PASSWORD"'])
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == [TOKEN, PASSWORD]


def test_a_sweep_passes_its_secrets_on_and_stores_none(quick_command, tmp_path):
    (tmp_path / "script.sh").write_text('echo "using $1"; test "${#1}" = 18')
    benchmarks = {
        "script": {"command": "sh script.sh {api-token}", "params": {"api-token": [TOKEN, TOKEN[::-1]]}},
        "model": {"workload": "model.py", "seconds": 0.1, "repeats": 1, "params": {"api-token": TOKEN}},
    }
    sweep = {"systems": {"box": {"devices-ids": [0], "cpu": True}}, "benchmarks": benchmarks}
    (tmp_path / "benchmarks.yml").write_text(json.dumps(sweep))
    planned, done = (quick_command("bench", "--out", "sweep", "--json", *more) for more in (["--dry-run"], []))
    assert [run["status"] for run in json.loads(done.stdout)["runs"]] == ["completed"] * 3
    assert leaks(tmp_path / "sweep", planned, done) == []
    assert not [path for path in (tmp_path / "sweep").rglob("*") if TOKEN in path.name]
