"""`rampup check`."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from rampup.api.request import PathLike, build_spec, require_alone
from rampup.api.runner import Runner
from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.report.live import Display
from rampup.report.tracking import checked_trackers, tracked
from rampup.runs.folder import claim, out_path
from rampup.tuning.check import check as compare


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
    spec = build_spec(workload, data, recipe, seed, init_from, {**changes, "devices": devices}).replace(kind="check")
    require_alone("check")
    if spec.auto_batch:
        raise InputError("check compares at one batch size, and auto would pick two. Give --batch-size a number.")
    if spec.devices * spec.nodes < 2:
        raise InputError("check compares several ranks with one process. Give --devices 2 or more.")
    runner, trackers = Runner(workload, Display(quiet)), checked_trackers(track)
    runner.require(spec.devices, spec.nodes)
    with closing(runner), claim(out_path(out, spec.workload, "check"), spec) as folder:
        result = compare(spec, folder, runner)
        result.write(folder.path / "check.json")
        with tracked(folder.path, trackers, runner.say) as record:
            record(config=spec.settings, summary={each.what: each.difference for each in result.differences})
        return folder.returned(result)
