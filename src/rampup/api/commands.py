"""`train`, `check` and `scale`. Each returns what it stores, as a dict, with the run folder under "out"."""

import json
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from rampup.api.request import PathLike, build_spec, command_line, require_alone
from rampup.api.runner import Runner
from rampup.disk import expanded
from rampup.distributed.allocation import allocated_nodes
from rampup.distributed.group import Group
from rampup.durations import parse_duration
from rampup.errors import InputError, RunError
from rampup.faults.signals import NOTICES, is_preemption, stop_requests
from rampup.recipe import Recipe
from rampup.recipe.file import recipe_text
from rampup.report.live import Display
from rampup.report.tracking import checked_trackers, tracked
from rampup.runs.files import Stored, write_text
from rampup.runs.folder import RunFolder, claim, default_path, require_free
from rampup.runs.results import Description, Result
from rampup.runs.spec import RunSpec
from rampup.tuning.trial_folders import finished_trials
from rampup.workload import Workload


def train(
    workload: Workload | PathLike,
    *,
    data: PathLike | None = None,
    recipe: Recipe | PathLike = "prototype",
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
    """One run of one recipe. Returns the content of `result.json`, whose "status" says how the run ended.

    Args:
        workload: A `Workload`, which runs in this process; or a registered name or "file.py[:name]".
        data: The path that is passed to the workload's function, or the name of a published data set.
        recipe: "prototype", "fast", a YAML file or a `Recipe`.
        seed: Fixes the initial weights, the order of rows and every random transform.
        out: The run folder. The default is a new one under `runs/`.
        resume: Continue the run in `out`, if there is one.
        same_code: The code has changed since that run began, but in no way that could change its result.
        init_from: A finished run whose weights to start from.
        dry_run: Load everything and describe the run, but train nothing and store nothing.
        track: "wandb" or "tensorboard" or both, to send the run there too.
        quiet: Show no progress.
        changes: Any recipe key, such as `batch_size` or `devices`, or an option of the workload.

    Raises:
        InputError: Something given is wrong. Nothing was overwritten.
        RunError: The run crashed.
    """
    with stop_requests(NOTICES):
        group, trackers = Group(), checked_trackers(track)
        spec = group.agreed(lambda: build_spec(workload, data, recipe, seed, init_from, changes, same_code))
        runner = Runner(workload, Display(quiet or group.world.rank > 0), training=True, group=group)
        if dry_run:
            require_alone("--dry-run")
            return describe(spec, runner)
        path = partial(group.default_path, spec) if out is None and not resume else partial(_path, out, spec, resume)
        with closing(runner), group.claim(path, spec, resume or group.restarted) as folder:
            earlier = Result.read_if_sound(folder.result)
            if earlier and earlier.is_complete(spec.settings.get("max_steps")):
                runner.run(folder, "Comparing")  # It trains nothing, and refuses other work.
                runner.say(f"The run in {folder.path} is already complete.")
                return as_dict(earlier, folder)
            if resume and not folder.saved_checkpoints():
                runner.say(f"There is no checkpoint in {folder.path}, so the run starts from step 0.")
            return as_dict(_trained(folder, spec, runner, trackers, speaks=group.world.rank == 0), folder)


def _trained(folder: RunFolder, spec: RunSpec, runner: Runner, trackers: Sequence[str], speaks: bool) -> Result:
    with tracked(folder.path, trackers if speaks else (), runner.say) as record:
        result = runner.run(folder, "Training") or Result.read(folder.result)
        assert isinstance(result, Result)
        summary = result.model_dump(mode="json", exclude={"machine"})
        record(config=summary.pop("recipe") | spec.options, summary=summary)
    if result.message:
        runner.say(result.message)
    if result.periods and speaks:
        from rampup.report.periods import plot_periods

        plot_periods(result, folder.periods_plot)
    return result


def check(
    workload: PathLike,
    *,
    devices: int = 2,
    data: PathLike | None = None,
    recipe: Recipe | PathLike = "prototype",
    seed: int = 0,
    out: PathLike | None = None,
    init_from: PathLike | None = None,
    track: Sequence[str] = (),
    quiet: bool = False,
    **changes: Any,
) -> dict[str, Any]:
    """A few steps on `devices` ranks against the same steps in one process. "status" is "passed" or "failed".

    The other arguments are those of `train`.
    """
    from rampup.tuning.check import check as compare

    spec = build_spec(workload, data, recipe, seed, init_from, {**changes, "devices": devices}).replace(kind="check")
    require_alone("check")
    if spec.auto_batch:
        raise InputError("check compares at one batch size, and auto would pick two. Give --batch-size a number.")
    if spec.devices * spec.nodes < 2:
        raise InputError("check compares several ranks with one process. Give --devices 2 or more.")
    runner, trackers = Runner(workload, Display(quiet)), checked_trackers(track)
    runner.require(spec.devices, spec.nodes)
    with closing(runner), claim(_path(out, spec), spec) as folder:
        result = compare(spec, folder, runner)
        result.write(folder.path / "check.json")
        with tracked(folder.path, trackers, runner.say) as record:
            record(config=spec.settings, summary={each.what: each.difference for each in result.differences})
        return as_dict(result, folder)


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
    """
    from rampup.report.page import render
    from rampup.tuning import scale as tuning
    from rampup.tuning.outcome import Outcome

    if recipe == "fast":
        raise InputError("scale starts from the prototype and never from 'fast'. Leave --recipe out, or give a file.")
    if target is not None and (reference or margin is not None):
        raise InputError("--target takes the place of the reference and the margin. Leave one or the others out.")
    spec = build_spec(workload, data, recipe, seed, init_from, changes, same_code).replace(kind="scale")
    require_alone("scale")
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
    request = tuning.Request(
        spec=spec,
        command=command_line("scale", workload, {**flags, "reference": references, "ladder": ladder}, changes),
        devices=1 if in_process else devices,
        nodes=most_nodes,
        margin=margin,
        budget_seconds=math.inf if budget is None else parse_duration(budget, "budget"),
        target=target,
        references=[Path(path) for path in references],
        ladder=ladder,
    )
    if dry_run:
        require_free(RunFolder(_path(out, spec, resume)), spec, resume)
        with closing(runner), tempfile.TemporaryDirectory(prefix="rampup-") as path:
            return tuning.plan(request, RunFolder(Path(path)), runner)
    with closing(runner), claim(_path(out, spec, resume), spec, resume) as folder, _requeued_if_preempted(folder):
        Outcome.read_if_sound(folder.outcome)  # One of a newer format must not be replaced.
        runner.say(f"Writing to {folder.path}. After an interruption, repeat with --out there and --resume.")
        outcome = tuning.scale(request, folder, runner)
        whose = (
            "The prototype's recipe, unchanged."
            if outcome.offered == outcome.workload.recipe
            else "Found by rampup scale."
        )
        write_text(folder.path / "recipe.yaml", recipe_text(outcome.offered, f"{whose}\n{outcome.summary}"))
        outcome.write(folder.outcome)
        write_text(folder.path / "report.html", render(outcome))
        with tracked(folder.path, trackers, runner.say) as record:
            summary = outcome.model_dump(mode="json", include={"speedup", "comparison", "search_seconds"})
            record(config={"verdict": outcome.verdict, **outcome.offered.model_dump()}, summary=summary)
        return as_dict(outcome, folder)


@contextmanager
def _requeued_if_preempted(folder: RunFolder) -> Iterator[None]:
    """An unfinished trial starts anew, so a search that has finished none since the last time would never end."""
    before = finished_trials(folder)
    with stop_requests(NOTICES) as signals:
        try:
            yield
        except KeyboardInterrupt:
            if not is_preemption(signals):
                raise
            if finished_trials(folder) == before:
                raise RunError("Time was up before one more trial had finished. Resume with a longer limit.") from None
            if "SLURM_JOB_ID" in os.environ:
                write_text(folder.requeue, "")
            raise RunError(
                f"Stopped by a signal. The finished trials are kept in {folder.path} for --resume."
            ) from None


def describe(spec: RunSpec, runner: Runner) -> dict[str, Any]:
    with closing(runner):
        return {"status": "dry_run", **description_of(spec, runner).model_dump(mode="json")}


def description_of(spec: RunSpec, runner: Runner) -> Description:
    with tempfile.TemporaryDirectory(prefix="rampup-") as path:
        folder = RunFolder(Path(path))
        spec.replace(kind="describe", settings=spec.settings | {"nodes": 1}).write(folder.spec)
        runner.run(folder, "Loading the workload")
        return Description.read(folder.result)


def _path(out: PathLike | None, spec: RunSpec, resume: bool = False) -> Path:
    if out is None and resume:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    return default_path(spec.workload, spec.kind) if out is None else expanded(out)


def as_dict(record: Stored, folder: RunFolder) -> dict[str, Any]:
    return {**json.loads(record.model_dump_json()), "out": str(folder.path)}
