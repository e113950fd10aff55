"""`rampup train`."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from rampup.api.request import PathLike, build_spec, require_alone
from rampup.api.runner import Runner
from rampup.distributed.group import Group
from rampup.faults.signals import NOTICES, stop_requests
from rampup.recipe import Recipe
from rampup.report.live import Display
from rampup.report.tracking import CATCHING_UP, checked_trackers, tracked
from rampup.runs.folder import RunFolder, out_path
from rampup.runs.mirror import Mirror
from rampup.runs.results import Result
from rampup.runs.spec import RunSpec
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
    mirror_to: str | None = None,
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
        mirror_to: A folder in a bucket that gets the checkpoints too, and from which `resume` fetches them.
        dry_run: Load everything and describe the run, but train nothing and store nothing.
        track: Any of "mlflow", "tensorboard" and "wandb", to send the run there too.
        quiet: Show no progress.
        changes: Any recipe key, such as `batch_size` or `devices`, or an option of the workload.

    Raises:
        InputError: Something given is wrong. Nothing was overwritten.
        RunError: The run crashed.
    """
    with stop_requests(NOTICES):
        group, trackers = Group(), checked_trackers(track)
        trackers = trackers if group.world.rank == 0 else []
        spec = group.agreed(lambda: build_spec(workload, data, recipe, seed, init_from, changes, same_code))
        runner = Runner(workload, Display(quiet or group.world.rank > 0), training=True, group=group)
        if dry_run:
            require_alone("--dry-run")
            with closing(runner):
                return {"status": "dry_run", **runner.describe(spec).model_dump(mode="json")}
        mirror = Mirror(mirror_to, spec.data) if mirror_to else None

        def path() -> Path:
            chosen = (
                group.default_path(spec)
                if out is None and not resume
                else out_path(out, spec.workload, "train", resume)
            )
            return mirror.bring(chosen, resume or group.restarted) if mirror else chosen

        with closing(runner), group.claim(path, spec, resume or group.restarted) as folder, ExitStack() as stack:
            if mirror and group.world.rank == 0:
                stack.enter_context(mirror.following(folder, runner.say))
            earlier = Result.read_if_sound(folder.result)
            if earlier and earlier.is_complete(spec.settings.get("max_steps")):
                runner.run(folder, "Comparing")  # It trains nothing, and refuses other work.
                runner.say(f"The run in {folder.path} is already complete.")
                with tracked(folder.path, [name for name in trackers if name in CATCHING_UP], runner.say) as record:
                    record(**_for_trackers(earlier, spec))
                return folder.returned(earlier)
            if resume and not folder.saved_checkpoints():
                runner.say(f"Starting from step 0, since {folder.path} has no checkpoint yet.")
            return folder.returned(_trained(folder, spec, runner, trackers, speaks=group.world.rank == 0))


def _trained(folder: RunFolder, spec: RunSpec, runner: Runner, trackers: Sequence[str], speaks: bool) -> Result:
    with tracked(folder.path, trackers, runner.say) as record:
        result = runner.run(folder, "Training").read(Result)
        record(**_for_trackers(result, spec))
    if result.message:
        runner.say(result.message)
    if result.periods and speaks:
        from rampup.report.charts import plot_periods

        plot_periods(result, folder.periods_plot)
    return result


def _for_trackers(result: Result, spec: RunSpec) -> dict[str, Any]:
    summary = result.model_dump(mode="json", exclude={"machine", "identity"})
    return {"config": summary.pop("recipe") | spec.options, "summary": summary}
