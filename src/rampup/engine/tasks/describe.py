"""The run that tells the planning side what a workload is."""

import dataclasses

from rampup.engine.backend import Traits
from rampup.engine.context import RunContext
from rampup.engine.evaluation import evaluate, quality_metrics
from rampup.engine.identity import identity_of
from rampup.engine.opening import framework_of, open_backend
from rampup.loader.iterables import Stream
from rampup.runs.results import Description


def describe(run: RunContext) -> Description:
    framework_of(run.workload).sanity_check(run)
    workload, backend = run.workload, open_backend(run)
    built, traits = backend.describe(), framework_of(workload).traits(backend)
    untrained = [_untrained_scores(run, seed) for seed in run.spec.untrained_seeds if "test" in run.feeds]
    quality_measure = next(iter(untrained[0])) if untrained else None
    return Description(
        identity=identity_of(run, backend),
        recipe=built.recipe,
        rows=run.rows,
        steps=run.count_steps(),
        periods=len(workload.periods or ()),
        notes=list(run.notes),
        parameters=built.parameters,
        quality_measure=quality_measure,
        direction=workload.direction_of(quality_measure),
        direction_is_stated=workload.stated_direction(quality_measure) is not None,
        margin=workload.margin,
        data_label=workload.data_label,
        fingerprint=run.fingerprint(),
        own_optimizer=workload.optimizer is not None,
        own_schedule=workload.schedule is not None,
        tunable=tunable_keys(run, traits),
        extras=_extras(run),
        table_scale=traits.table_scale,
        decodes_rows=workers_can_decode(run),
        untrained=[next(iter(scores.values())) for scores in untrained],
        machine=framework_of(run.workload).machine(),
    )


def tunable_keys(run: RunContext, traits: Traits) -> list[str]:
    return [*traits.tunable, *(["resident"] if "resident" not in traits.tunable and _can_be_resident(run) else [])]


def workers_can_decode(run: RunContext) -> bool:
    return run.feeds["train"].decodes_rows and not isinstance(run.feeds["train"].source, Stream)


def _extras(run: RunContext) -> list[str]:
    """An adapter's own hooks and order of rows are left out, since its framework has them anyway."""
    feed, workload = run.feeds["train"], run.workload
    sampler = feed.sampler and feed.sampler.sampler
    parts = {"a sampler": sampler, "a transform": workload.transform}
    parts |= {name: getattr(workload, name) for name in ("before_step", "after_step", "after_validation")}
    modules = {name: getattr(each, "func", each).__module__ for name, each in parts.items() if each is not None}
    extras = [name for name, module in modules.items() if not module.startswith("rampup.adapters")]
    return extras + ["no shuffling"] * (not feed.shuffle) + ["drop_last"] * feed.drop_last


def _can_be_resident(run: RunContext) -> bool:
    feeds = run.with_recipe(run.recipe.replace(resident=True)).feeds
    return any(feeds[split].resident for split in ("train", "valid") if split in feeds)


def _untrained_scores(run: RunContext, seed: int) -> dict[str, float]:
    fresh = dataclasses.replace(run, spec=run.spec.replace(seed=seed))
    return evaluate(fresh, open_backend(fresh), "test", quality_metrics(run.workload))
