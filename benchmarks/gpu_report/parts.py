"""The parts of the report. Each starts processes of its own, so that one which crashes or hangs costs only itself."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rampup.launch.gpus import find_gpus, refusals, used_and_total_bytes
from rampup.wording import amount, memory

HERE = Path(__file__).parent
_NEEDED_BYTES = 14e9  # An estimate, for ResNet-50's plain loop in fp32.
_SIDES = {"plain": "Plain PyTorch loop", "tuned": "Hand-tuned loop", "rampup": "rampup"}


class Finding(NamedTuple):
    passed: bool
    text: str


class Trial(NamedTuple):
    deadline: float
    is_rehearsal: bool

    def python(self, *words):
        """Gives the exit status, which is None if the time ran out, and the two streams."""
        variables = {"HF_HUB_OFFLINE": "1", **({"CUDA_VISIBLE_DEVICES": ""} if self.is_rehearsal else {})}
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
            options = {"cwd": HERE.parents[1], "env": os.environ | variables, "start_new_session": True}
            process = subprocess.Popen([sys.executable, *map(str, words)], stdout=out, stderr=errors, **options)
            try:
                status = process.wait(max(0, self.deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                status = None
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            out.seek(0)
            errors.seek(0)
            return status, out.read(), errors.read()


def quoted(text, lines=40):
    return "\n".join(f"    {line}" for line in text.strip().splitlines()[-lines:])


def ending(status, errors):
    return f"{'Its time ran out' if status is None else f'It ended with status {status}'}.\n\n{quoted(errors)}"


def machine(trial):
    """Fails if there is no GPU to try, and then no other part runs."""
    gpus = find_gpus()
    if not gpus and not trial.is_rehearsal:
        why = " ".join(refusals()) or "NVIDIA's driver lists none, or CUDA_VISIBLE_DEVICES hides them."
        return Finding(False, f"There is no GPU to use. {why} Run this on a machine, or in a job, that has one.")
    if gpus and not trial.is_rehearsal and (usage := used_and_total_bytes(gpus[0])):
        used, total = usage
        if total - used < min(_NEEDED_BYTES, total / 2):
            held = f"other programs hold {memory(used)} of its {memory(total)}"
            return Finding(False, f"GPU 0 is full: {held}. Choose another with CUDA_VISIBLE_DEVICES.")
    status, out, errors = trial.python("-m", "rampup", "doctor", *(["--devices", 1] if trial.is_rehearsal else []))
    return Finding(status == 0, quoted(out) if status == 0 else f"{quoted(out)}\n\n{ending(status, errors)}")


def tests(trial):
    chosen = ["tests/launch/test_slots.py"] if trial.is_rehearsal else ["-m", "gpu", *_files_with_gpu_tests()]
    status, out, errors = trial.python("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *chosen)
    return Finding(status == 0, quoted(out, 200) + ("" if status in (0, 1) else f"\n\n{ending(status, errors)}"))


def _files_with_gpu_tests():
    """The others may import packages that this machine lacks."""
    return [path for path in sorted((HERE.parents[1] / "tests").rglob("test_*.py")) if "mark.gpu" in path.read_text()]


def race(model, trial):
    status, out, errors = trial.python(HERE / "race.py", model, *(["toy"] if trial.is_rehearsal else []))
    lines = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
    timed = [line for line in lines if "side" in line]
    text = [line["about"] for line in lines if "about" in line]
    text += ["", "| | Samples a second | Times the plain loop | Settings |", "|---|--:|--:|---|"]
    for line in timed:
        speed, plain = line["samples_per_second"], timed[0]["samples_per_second"]
        text.append(f"| {_SIDES[line['side']]} | {amount(speed)} | {speed / plain:.2f} | {line['settings']} |")
    problems = [f"\n{line['problem']}" for line in lines if "problem" in line]
    if status != 0:
        problems.append(f"\n{ending(status, errors)}")
    return Finding(not problems, "\n".join(text + problems))


def scale(trial):
    search = ["tests/toys.py:one_step", "--quick"] if trial.is_rehearsal else ["ncf", "--margin", "2%", "--devices", 1]
    budget = f"{max(1, 0.6 * (trial.deadline - time.monotonic())):.0f}s"
    with tempfile.TemporaryDirectory() as folder:
        status, out, errors = trial.python("-m", "rampup", "scale", *search, "--budget", budget, "--out", folder)
        passed = Path(folder, "scale.json").exists() and status in (0, 1) and "Traceback" not in errors
    return Finding(passed, quoted(errors + out, 60) if passed else ending(status, errors + out))


class Part(NamedTuple):
    run: Callable[[Trial], Finding]
    weight: int  # a guess at its seconds


PARTS = {
    "tests": Part(tests, 130),
    "ncf": Part(partial(race, "ncf"), 90),
    "resnet50": Part(partial(race, "resnet50"), 65),
    "bert": Part(partial(race, "bert"), 55),
    "scale": Part(scale, 90),
}
