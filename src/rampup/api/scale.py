"""`rampup scale`."""

import math
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from rampup.api.request import PathLike, build_spec, command_line, require_alone
from rampup.api.runner import Runner
from rampup.api.searching import run_search
from rampup.disk import expanded
from rampup.distributed.allocation import allocated_nodes
from rampup.durations import parse_duration
from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.recipe.file import read_settings
from rampup.report.live import Display
from rampup.report.tracking import checked_trackers
from rampup.runs.folder import RunFolder, out_path, require_free
from rampup.techniques.registry import all_techniques
from rampup.tuning import scale as tuning
from rampup.tuning.trainable import Request, TrainableWorkload
from rampup.workload import Workload


def scale(
    workload: Workload | PathLike,
    *,
    data: PathLike | None = None,
    recipe: Recipe | PathLike = "prototype",
    devices: int | None = None,
    nodes: int | None = None,
    margin: str | float | None = None,
    budget: str | float | None = None,
    target: float | None = None,
    reference: Sequence[PathLike] = (),
    ladder: bool = False,
    quick: bool = False,
    candidate: PathLike | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    resume: bool = False,
    same_code: bool = False,
    init_from: PathLike | None = None,
    dry_run: bool = False,
    track: Sequence[str] = (),
    quiet: bool = False,
    **changes: Any,
) -> dict[str, Any]:
    """Finds the fastest recipe that keeps the prototype's quality. Returns the content of `scale.json`.

    It also writes `recipe.yaml` and `report.html`. The other arguments are as in `train`, for the prototype.

    Args:
        devices: The most devices to use. The default is all GPUs, or one process on a CPU.
        nodes: The most nodes to use. The default is all of the Slurm job's.
        margin: The loss of quality to accept: relative as in "1%", or absolute as in 0.005.
        budget: The wall time for everything, in seconds or as in "30m".
        target: A validation quality to reach, in place of running the prototype.
        reference: Finished runs of the prototype, in place of running it again.
        ladder: Also measure what each technique is worth.
        quick: Only look for settings that keep the mathematics, and never run the prototype to its end.
        candidate: A recipe file to judge, in place of a search.
    """
    if recipe == "fast":
        raise InputError("scale starts from the prototype and never from 'fast'. Leave --recipe out, or give a file.")
    if target is not None and (reference or margin is not None):
        raise InputError("--target takes the place of the reference and the margin. Leave one or the others out.")
    if quick and (reference or ladder or dry_run or (margin, target, candidate) != (None, None, None)):
        raise InputError(
            "--quick trains nothing to its end and judges no quality, so leave out --reference, --margin, --target, "
            "--candidate, --ladder and --dry-run."
        )
    spec = build_spec(workload, data, recipe, seed, init_from, changes, same_code).replace(kind="scale")
    require_alone("scale")
    all_techniques()  # One that is broken shows now, and not after the reference runs.
    if spec.auto_batch:
        raise InputError("scale searches for the batch size itself. Leave --batch-size out, or give the prototype's.")
    in_process = isinstance(workload, Workload)
    most_nodes = (1 if in_process else max(1, allocated_nodes())) if nodes is None else nodes
    checked = Recipe(devices=1 if devices is None else devices, nodes=most_nodes, target=target)
    runner, trackers = Runner(workload, Display(quiet)), checked_trackers(track)
    runner.require(checked.devices, checked.nodes)
    references = [reference] if isinstance(reference, str | Path) else list(reference)
    flags = {"data": data, "recipe": None if recipe == "prototype" else recipe, "devices": devices, "margin": margin}
    flags |= {"nodes": nodes, "budget": budget, "target": target, "seed": seed or None, "init_from": init_from}
    flags |= {"candidate": candidate, "quick": quick}
    request = Request(
        trainable=TrainableWorkload(spec),
        command=command_line("scale", workload, {**flags, "reference": references, "ladder": ladder}, changes),
        devices=1 if in_process else devices,
        nodes=most_nodes,
        margin=margin,
        budget_seconds=math.inf if budget is None else parse_duration(budget, "budget"),
        target=target,
        references=list(map(Path, references)),
        ladder=ladder,
        quick=quick,
        candidate=None if candidate is None else _candidates_settings(expanded(candidate)),
    )
    path = out_path(out, spec.workload, "scale", resume)
    if dry_run:
        require_free(RunFolder(path), spec, resume)
        with closing(runner), tempfile.TemporaryDirectory(prefix="rampup-") as scratch:
            return tuning.plan(request, RunFolder(Path(scratch)), runner)
    with closing(runner):
        return run_search(request, spec, path, resume, trackers, runner)


def _candidates_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"--candidate {path} is not a file. Give a recipe in YAML, with one `key: value` a line.")
    return read_settings(path)
