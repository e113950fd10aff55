"""Taking up a stored result or checkpoint, once it is known to be of the same work."""

import dataclasses
import math
from typing import Any

from rampup.engine.backend import Backend, LossScale, State
from rampup.engine.context import RunContext
from rampup.engine.feeds import require_repeatable
from rampup.engine.identity import identity_of
from rampup.engine.training.checkpoints import RECORDS, in_this_period, load_checkpoint, newest_sound
from rampup.engine.training.progress import Progress
from rampup.errors import InputError
from rampup.loader.lanes import Layout
from rampup.recipe.schedule import count_steps
from rampup.runs.identity import Identity, difference
from rampup.runs.results import Result


def earlier_result(run: RunContext, backend: Backend) -> Result | None:
    """How the last attempt ended, if that is on record. Raises if it was other work."""
    result = run.gather(Result.read_if_sound(run.folder.result) if run.world.rank == 0 else None)[0]
    if result:
        _require_same(result.identity, run.after_periods(len(result.periods)), backend)
    return result


def restore(run: RunContext, backend: Backend) -> tuple[RunContext, Progress] | None:
    """Loads the newest sound checkpoint, if there is any. Returns the run in that checkpoint's period."""
    path, notes = newest_sound(run.folder) if run.world.rank == 0 else (None, [])
    for note in notes:
        run.record("note", text=note)
    if (path := run.gather(path)[0]) is None:
        return None
    checkpoint = load_checkpoint(path, backend.state)
    saved = checkpoint["progress"]
    run = run.after_periods(len(saved["periods"]))
    if "identity" in checkpoint:
        run_now = dataclasses.replace(run, identity=run.gather(in_this_period(run.identity, run))[0])
        _require_same(Identity.model_validate_json(checkpoint["identity"]), run_now, backend)
    else:  # format 1
        _require_same(Identity(data_sample=checkpoint["fingerprint"]), run, backend)
        _require_same_steps(run, saved)
    if saved["steps"] > (run.recipe.max_steps or math.inf):
        raise InputError(f"The run has taken {saved['steps']:,} steps already. Raise max_steps or leave it out.")
    require_repeatable(run.feeds["train"].source, "resumed")
    layout = checkpoint["layout"] and Layout(**checkpoint["layout"])
    run.feeds["train"] = dataclasses.replace(run.feeds["train"], layout=layout)
    _load_state(backend.state, checkpoint["backend"])
    weights = {name: backend.state.own_part(saved[name]) for name in ("best_weights", "average") if saved.get(name)}
    records = {name: [kind(**each) for each in saved[name]] for name, kind in RECORDS.items()}
    progress = Progress(**saved | records | weights)
    if progress.curve and progress.direction not in (None, run.workload.direction_of(progress.quality_measure)):
        raise InputError(f"The run in {run.folder.path} kept its best weights by the other direction. Start it anew.")
    return run, progress


def _load_state(state: State, saved: dict[str, Any]) -> None:
    state.load_checkpoint(saved)
    state.skipped_steps = saved["skipped_steps"]
    if state.loss_scale and saved["loss_scale"]:
        state.loss_scale = LossScale(**saved["loss_scale"])


def _require_same(earlier: Identity, run: RunContext, backend: Backend) -> None:
    if change := difference(earlier, identity_of(run, backend), run.spec.same_code):
        raise InputError(
            f"The run in {run.folder.path} cannot go on, since {change}. Resume it as it was, or choose another --out."
        )


def _require_same_steps(run: RunContext, saved: dict[str, Any]) -> None:
    """A checkpoint of format 1 does not hold its recipe, but its counts show another batch size."""
    if not run.workload.periods and count_steps(run.recipe, run.rows["train"], saved["samples"]) != saved["steps"]:
        raise InputError(
            f"The run in {run.folder.path} began with another recipe. Give that one with --recipe FILE, or choose "
            "another --out."
        )
