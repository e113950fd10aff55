"""What a run's folder holds from an earlier attempt, once it is known to be the same work."""

import dataclasses
import math
from typing import Any

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.identity import identity_of
from rampup.engine.identity.content import data_digests
from rampup.engine.storage import load_tree
from rampup.engine.training.checkpoint_files import newest_sound
from rampup.engine.training.progress import Progress
from rampup.errors import InputError
from rampup.loader.lanes import Layout
from rampup.runs.identity import Identity, difference
from rampup.runs.results import Evaluation, PeriodScore, Result

_RECORDS = {"curve": Evaluation, "periods": PeriodScore}


def earlier_result(run: RunContext, backend: Backend) -> Result | None:
    """How the last attempt ended, if that is on record. Raises if it was other work."""
    result = run.gather(Result.read_if_sound(run.folder.result) if run.world.rank == 0 else None)[0]
    if result:
        _require_same(result.identity, run.after_periods(len(result.periods)), backend)
    return result


def checkpoint_of(run: RunContext, backend: Backend, progress: Progress) -> dict[str, Any]:
    """All that `restore` needs."""
    layout = run.feeds["train"].layout
    records = {name: [each.model_dump() for each in getattr(progress, name)] for name in _RECORDS}
    return {
        "identity": _in_this_period(identity_of(run, backend), run).model_dump_json(),
        "layout": layout and layout._asdict(),
        "progress": vars(progress) | records,
        "backend": backend.state.checkpoint(),
    }


def restore(run: RunContext, backend: Backend) -> tuple[RunContext, Progress] | None:
    """Loads the newest sound checkpoint, if there is any. Returns the run in that checkpoint's period."""
    path, notes = newest_sound(run.folder) if run.world.rank == 0 else (None, [])
    for note in notes:
        run.record("note", text=note)
    if (path := run.gather(path)[0]) is None:
        return None
    checkpoint = load_tree(path)
    saved = checkpoint["progress"]
    run = run.after_periods(len(saved["periods"]))
    if "identity" in checkpoint:
        run_now = dataclasses.replace(run, identity=run.gather(_in_this_period(run.identity, run))[0])
        _require_same(Identity.model_validate_json(checkpoint["identity"]), run_now, backend)
    else:  # format 1
        _require_same(Identity(data_sample=checkpoint["fingerprint"]), run, backend)
        _require_same_steps(run, saved)
    if saved["steps"] > (run.recipe.max_steps or math.inf):
        raise InputError(f"The run has taken {saved['steps']:,} steps already. Raise max_steps or leave it out.")
    layout = checkpoint["layout"] and Layout(**checkpoint["layout"])
    run.feeds["train"] = dataclasses.replace(run.feeds["train"], layout=layout)
    backend.state.load_checkpoint(checkpoint["backend"])
    best = saved["best_weights"] and backend.state.own_part(saved["best_weights"])
    records = {name: [kind(**each) for each in saved[name]] for name, kind in _RECORDS.items()}
    progress = Progress(**saved | records | {"best_weights": best})
    if progress.curve and progress.direction not in (None, run.workload.direction_of(progress.quality_measure)):
        raise InputError(f"The run in {run.folder.path} kept its best weights by the other direction. Start it anew.")
    return run, progress


def _in_this_period(identity: Identity, run: RunContext) -> Identity:
    """With the data of the period that the run is in, if it has periods. Only rank 0 reads it."""
    if not run.workload.periods or run.world.rank:
        return identity
    return identity.model_copy(update=data_digests(run))


def _require_same(earlier: Identity, run: RunContext, backend: Backend) -> None:
    if change := difference(earlier, identity_of(run, backend), run.spec.same_code):
        raise InputError(
            f"The run in {run.folder.path} cannot go on, since {change}. Resume it as it was, or choose another --out."
        )


def _require_same_steps(run: RunContext, saved: dict[str, Any]) -> None:
    """A checkpoint of format 1 does not hold its recipe, but its counts show another batch size."""
    if not run.workload.periods and run.count_steps(saved["samples"]) != saved["steps"]:
        raise InputError(
            f"The run in {run.folder.path} began with another recipe. Give that one with --recipe FILE, or choose "
            "another --out."
        )
