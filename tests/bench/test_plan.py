import json
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rampup import InputError
from rampup.api.bench import bench
from rampup.bench.commands import filled
from rampup.bench.standard import TEMPLATES
from rampup.engine.listing import registered_workloads
from rampup.report.live import Display

HARNESS = """
data:
  imagenet: /data/image,net
wandb:
  active: false
  key: SECRET-KEY
systems:
  1xA100:
    active: True
    devices-ids: [0]
    compute-capabilities: {AMP: True, FP32: False, TF32: True}
  2xV100:
    devices-ids: [2, 3]
    compute-capabilities: {AMP: True, FP32: True, TF32: False}
  off-line:
    active: False
    devices-ids: [4]
benchmarks-template:
  net:
    params:
      batch-size: [32]
      max_steps: [01]
      lr: [1e-4]
      noise: [0.4 0.9]
      lr: [1e-4]
    preparation:
      - mkdir -p /results/{BENCHMARK_NAME}/{batch-size}
    docker:
      image: nets:1
      mounts: {imagenet: /imagenet}
      executable:
        path: /workspace
        commands:
          AMP: train -n {NB_CUDA_DEVICES} -b {batch-size} -s {max_steps} --lr {lr} --noise {noise} --amp
          FP32: train {SYSTEM_NAME} {BENCHMARK_NAME} {CAPABILITY} {NVIDIA_VISIBLE_DEVICES} -b {batch-size}
benchmarks:
  first:
    benchmark-template: net
    params:
      batch-size: [64, 128]
    docker: {engine: podman}
  second:
    benchmark-template: net
    active: True
  third:
    benchmark-template: net
    active: False
"""


@pytest.fixture
def plan(tmp_path):
    def planned(content):
        (path := tmp_path / "benchmarks.yml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return bench(path, tmp_path / "out", True, False, (), Display(quiet=True))["runs"]

    return planned


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_harness_file_gives_the_runs_worked_out_by_hand_and_no_override_leaks(plan, encoding):
    runs = plan(HARNESS.replace("\n", "\r\n").encode(encoding))
    assert [(run["system"], run["benchmark"], run["params"]["batch-size"], run["capability"]) for run in runs] == [
        *(("1xA100", name, size, "AMP") for name, size in (("first", 64), ("first", 128), ("second", 32))),
        *(("2xV100", "first", size, capability) for size in (64, 128) for capability in ("AMP", "FP32")),
        *(("2xV100", "second", 32, capability) for capability in ("AMP", "FP32")),
    ]
    assert runs[0]["params"] == {"batch-size": 64, "max_steps": 1, "lr": 0.0001, "noise": "0.4 0.9"}
    assert [run["command"].split()[0] for run in runs[:3]] == ["podman", "podman", "docker"]
    assert runs[0]["preparation"] == "mkdir -p /results/first/64"
    assert "SECRET" not in json.dumps(runs)


def test_a_container_gets_exactly_these_arguments(plan):
    podman, *_, docker = (shlex.split(run["command"]) for run in plan(HARNESS))
    mount = ["--mount", 'type=bind,"source=/data/image,net",target=/imagenet']
    rest = ["--env", "WANDB_MODE", "--workdir", "/workspace", "--", "nets:1", "bash", "-o", "pipefail", "-c"]
    assert docker[:4] + docker[5:] == [
        *("docker", "run", "--rm", "--name", "--ipc=host", "--gpus", '"device=2,3"', *mount),
        *("--env", "NVIDIA_TF32_OVERRIDE", *rest, "train 2xV100 second FP32 2,3 -b 32"),
    ]
    assert podman[6:] == [
        "--device=nvidia.com/gpu=0",
        *mount,
        *rest,
        "train -n 1 -b 64 -s 1 --lr 1e-4 --noise 0.4 0.9 --amp",
    ]


@pytest.mark.slow
def test_ten_thousand_runs_have_different_names_even_where_their_labels_agree(plan):
    params = {"a": ["x/y", "x_y", "x y", "x|y", *range(6)], **{name: list(range(10)) for name in "bcd"}}
    sweep = {"systems": {"s": {"devices-ids": [0]}}, "benchmarks": {"b": {"command": "echo {a}", "params": params}}}
    assert len({run["name"] for run in plan(json.dumps(sweep))}) == 10_000


@given(st.text(st.sampled_from("a '\"$`\\(){};\n*#é"), min_size=1))
def test_any_value_stays_text_wherever_its_placeholder_is(value):
    command = filled(
        """# don't {x}\nprintf '%s\\0' {x} "<{x}>" '<{x}>' "$(printf %s {x}.)" ${HOME:+set}""", {"x": value}
    )
    printed = subprocess.run(["bash", "-c", command], capture_output=True, text=True, env={"HOME": "/"}).stdout
    assert printed.split("\0") == [value, f"<{value}>", f"<{value}>", f"{value}.", "set", ""]


@pytest.mark.parametrize("inner", ["$(echo a)", "$((1 + 1))", "$( (echo a) )"])
def test_a_value_stays_text_after_a_nested_substitution(inner):
    command = filled(f'printf %s "$(: {inner}; printf %s {{x}})"', {"x": "$(echo run) it"})
    assert subprocess.check_output(["bash", "-c", command], text=True) == "$(echo run) it"


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    devices-ids: [2", "    device-ids: [2", "line 13: Unknown key 'device-ids'. Did you mean 'devices-ids'"),
        ("mounts:", "monts:", "line 30: Unknown key 'monts'. Did you mean 'mounts'"),
        ("[2, 3]", "[2, three]", "line 13: systems.2xV100.devices-ids.1: Input should be a valid integer"),
        ("FP32: True", "FP23: True", "line 14: Unknown capability 'FP23'. Did you mean 'FP32'"),
        ("{max_steps}", "{max_step}", "line 34: Unknown placeholder 'max_step'. Did you mean 'max_steps'"),
        ("0.9]\n      lr: [1e-4]", "0.9]\n      lr: [1e-3]", "line 25: lr has another value on line 23"),
        ("net\n    active: True", "nett\n    active: True", "line 43: Unknown template 'nett'. Did you mean 'net'"),
        ("SECRET-KEY", "[SECRET-KEY]", "line 6: wandb.key"),
        ("SECRET-KEY", "SECRET-KEY: :", "line 6"),
        ("[64, 128]", str(list(range(10_000))), "30,003 runs, and the limit is 20,000"),
        ("data:", BOMB + "data:", "over 100,000 values"),
        ("data:", "loop: &loop [*loop]\ndata:", "an alias contains itself"),
        ("data:", "#" * 2**18, "over 256 KiB"),
    ],
    ids=range(13),
)
def test_a_mistake_names_its_line_and_never_the_key(plan, old, new, message):
    with pytest.raises(InputError, match=message) as caught:
        plan(HARNESS.replace(old, new))
    assert "SECRET" not in str(caught.value)


STANDARD = """
data: {coco: nowhere}
systems: {pair: {devices-ids: [0, 1]}}
benchmarks-template:
  ssd:
    params: {batch-size: [2], learning-rate: [1e-3], backbone: [resnet18], warmup: [300, 600], optimizer: [fused]}
    preparation: [fetch weights]
    docker: {image: ssd, mounts: {coco: /coco}, executable: {commands: {FP32: "main.py --warmup {warmup}"}}}
benchmarks:
  boxes: {benchmark-template: ssd, params: {size: [tiny], epochs: [1], rows: [8], label-smoothing: [0.1]}}
  pictures: {benchmark-template: resnet50v1.5, active: false, params: {label-smoothing: [0.2]}}
"""


def test_a_standard_template_needs_no_definition_and_a_defined_one_keeps_its_container(plan):
    runs = plan(STANDARD.replace("active: false", "active: true"))
    assert [run["command"].split()[0] for run in runs] == ["docker", "docker", "rampup"]
    assert runs[2]["command"].startswith("rampup train resnet50 --recipe prototype --set label_smoothing=0.2")


@pytest.mark.slow
def test_with_built_in_a_harness_file_runs_without_containers_and_says_what_it_cannot_honour(quick_command, tmp_path):
    (tmp_path / "benchmarks.yml").write_text(STANDARD)
    done = quick_command("bench", "--built-in", "--json", "--out", "out")
    (run,) = json.loads(done.stdout)["runs"]
    assert [note.split()[0] for note in run["notes"]] == ["warmup", "optimizer", "label-smoothing", "Its", "0"]
    assert all(note in done.stderr for note in run["notes"])
    assert "warmup = 300, 600 is not honoured" in (tmp_path / "out/report.html").read_text()
    result = json.loads(next(tmp_path.glob("out/runs/*/1/result.json")).read_text())
    assert run["status"] == "completed"
    assert result["steps"] == 2
    assert result["recipe"]["batch_size"] == 4
    assert result["recipe"]["lr"] == 1e-3


def test_the_standard_templates_name_options_that_their_workloads_have():
    listed = {each["name"]: each["options"].keys() for each in registered_workloads()}
    assert [
        name for name, each in TEMPLATES.items() if not {*each.options, "size", "rows"} <= listed[each.workload]
    ] == []
