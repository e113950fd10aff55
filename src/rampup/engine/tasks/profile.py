"""The run that shows where a step's time goes."""

from contextlib import closing

from rampup.engine.context import RunContext
from rampup.engine.opening import framework_of, open_backend, peak_memory_bytes
from rampup.engine.tasks.describe import tunable_keys, workers_can_decode
from rampup.engine.timing import IDLING, WARM_STEPS, time_steps
from rampup.engine.training.loop import take_steps
from rampup.runs.results import Measurement, StepProfile

# All are guesses.
_SECONDS, _MOST_STEPS = 1.5, 500  # of each of the two timings
_TRACED_STEPS = 5


def profile(run: RunContext) -> StepProfile:
    """Times whole steps, then their parts, and then traces a few, since each look slows the steps more."""
    framework = framework_of(run.workload)
    framework.sanity_check(run)
    idling = run.with_recipe(run.recipe.replace(**IDLING))
    backend = open_backend(idling)
    with closing(take_steps(idling, backend)) as steps:
        time_steps(idling, backend, steps, WARM_STEPS - 1)
        count = min(_MOST_STEPS, max(1, round(_SECONDS / time_steps(idling, backend, steps, 1)[1])))
        rows, seconds = time_steps(idling, backend, steps, count)
        peak = peak_memory_bytes(idling, backend)
        parts = framework.profile(backend, steps, count)
        path = run.folder.timeline if run.world.rank == 0 else None
        timeline = framework.timeline(backend, steps, min(count, _TRACED_STEPS), path)
    return StepProfile(
        recipe=backend.describe().recipe.replace(**{key: getattr(run.recipe, key) for key in (*IDLING, "steps")}),
        measurement=Measurement(settings={}, samples_per_second=rows / seconds, peak_memory_bytes=peak, profile=parts),
        timeline=timeline,
        world_size=run.world.size,
        tunable=tunable_keys(run, framework.traits(backend)),
        decodes_rows=workers_can_decode(run),
        data_label=run.workload.data_label,
        machine=framework.machine(),
    )
