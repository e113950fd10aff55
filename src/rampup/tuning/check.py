"""`rampup check`: the same few steps on N ranks and in one process, side by side."""

import math
from collections.abc import Sequence

import numpy as np
from safetensors.numpy import load_file

from rampup.errors import RunError
from rampup.runs.files import Record, Score, Stored
from rampup.runs.folder import RunFolder
from rampup.runs.results import Trace
from rampup.runs.spec import RunSpec
from rampup.tuning.trials import Runner

STEPS = 10

# Relative differences that float32 rounding stays under. Adam divides by gradients that are all rounding, and a metric
# jumps when one prediction flips, so those two get more room. An error in sharding shows in the gradient's norm.
_TOLERANCES = {"rows of each step": 0, "loss": 1e-4, "gradient norm": 1e-3, "weight updates": 2e-2, "metrics": 1e-2}


class Difference(Record):
    what: str
    difference: Score
    tolerance: float

    @property
    def is_rounding(self) -> bool:
        return self.difference <= self.tolerance


class Check(Stored):
    status: str  # "passed" or "failed"
    world_size: int
    steps: int
    differences: list[Difference]


def check(spec: RunSpec, folder: RunFolder, runner: Runner) -> Check:
    """Random draws are off and local batch norm frozen, since they differ by design. The default precision is fp32."""
    settings = {"max_steps": STEPS, "precision": "fp32", **spec.settings}
    runs = [RunFolder(folder.path / name) for name in ("one", "many")]
    ranks = spec.devices * spec.nodes
    for run, devices, nodes in zip(runs, (1, spec.devices), (1, spec.nodes), strict=True):
        run.path.mkdir()
        spec.replace(kind="trace", settings=settings | {"devices": devices, "nodes": nodes}).write(run.spec)
        runner.run(run, f"{settings['max_steps']} steps on {devices * nodes} rank(s)")
    differences = differences_between(runs[0], runs[1], settings["precision"])
    status = "passed" if all(each.is_rounding for each in differences) else "failed"
    return Check(status=status, world_size=ranks, steps=len(Trace.read(runs[0].result).losses), differences=differences)


def differences_between(first: RunFolder, second: RunFolder, precision: str) -> list[Difference]:
    """Compares two finished traces."""
    runs = first, second
    one, many = (Trace.read(run.result) for run in runs)
    if not all(map(math.isfinite, one.losses)):
        raise RunError("The loss is not finite even in one process, so there is nothing to compare. Lower --lr.")
    updates = [np.concatenate([part.ravel() for _, part in sorted(load_file(run.model).items())]) for run in runs]
    measured = {
        "rows of each step": float(one.row_checksums != many.row_checksums),
        "loss": _largest(one.losses, many.losses),
        "gradient norm": _largest(one.gradient_norms, many.gradient_norms),
        "weight updates": float(np.linalg.norm(updates[1] - updates[0]) / (np.linalg.norm(updates[0]) or 1)),
    }
    if one.metrics:
        measured["metrics"] = _largest(list(one.metrics.values()), list(many.metrics.values()), least=0.1)
    slack = 1 if precision == "fp32" else 20
    return [
        Difference(what=what, difference=size, tolerance=slack * _TOLERANCES[what]) for what, size in measured.items()
    ]


def _largest(expected: Sequence[float], found: Sequence[float], least: float = 1e-6) -> float:
    if len(expected) != len(found):
        return math.inf
    one, many = np.array(expected), np.array(found)
    relative = np.abs(many - one) / np.maximum(np.abs(one), least)
    return float(np.where(np.isnan(one) & np.isnan(many), 0, relative).max())
