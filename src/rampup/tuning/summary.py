"""What `scale` says."""

import statistics
from collections.abc import Sequence

from rampup.recipe import Recipe
from rampup.runs.results import Description, Measurement, Result
from rampup.tuning.clock import Run
from rampup.tuning.load import Load
from rampup.tuning.outcome import Verdict
from rampup.tuning.speedup import Speedup
from rampup.tuning.verdict import LOOKS, Attainment, Comparison, mean_and_noise, resolvable_margin
from rampup.wording import amount, duration, score, settings_text

_MAIN_KEYS = ("optimizer", "lr", "batch_size", "epochs")
_SHOWN_IF_CHANGED = (
    "warmup",
    "betas",
    "weight_decay",
    "table_lr_factor",
    "average",
    "precision",
    "group_by_length",
    "devices",
    "nodes",
)

PROBES_DISTURBED = (
    "Other work kept the machine busy while the settings were probed, so a quiet machine may have a faster recipe."
)
TIMING_DISTURBED = (
    "Other work kept the machine busy while the speed-up was measured. Both sides were timed in turns under that load, "
    "and the figure may be far from a quiet machine's. For that one, run scale again on a quiet machine."
)
WITHOUT_TEST = (
    "Without --test, the verdict rests on the validation score, which also guided the search. Its seeds are fresh, but "
    "its rows are not."
)
UNCONFIRMED = "The budget ended before the recipe could be confirmed."
NOTHING_QUICK = "No gain: no setting that keeps the mathematics made a step faster."


def introduction(workload: Description, prototype: Recipe) -> str:
    if workload.command:
        return f"Prototype: {workload.command.label(prototype)}."
    rows = ", ".join(f"{count:,} {split}" for split, count in workload.rows.items())
    settings = settings_text({key: getattr(prototype, key) for key in _MAIN_KEYS})
    data = f"Data: {workload.data_label}.\n" if workload.data_label else ""
    return f"{data}Rows: {rows}.\nPrototype: {workload.parameters:,} parameters, {settings}."


def forecast(profile: Measurement | None, run_seconds: float, expected: dict[str, float]) -> str:
    stages = ", ".join(f"{stage} {duration(seconds)}" for stage, seconds in expected.items() if seconds)
    start = f"It makes {amount(profile.samples_per_second)} samples/s, so expect" if profile else "Expect"
    return f"{start} about {duration(run_seconds)} a run and {duration(sum(expected.values()))} in all: {stages}."


def confirming(workload: Description, winner: Recipe, prototype: Recipe) -> str:
    changes = workload.command.label(winner) if workload.command else settings_text(winner.changes_from(prototype))
    return f"Confirming {changes}"


def trial_label(workload: Description, recipe: Recipe, prototype: Recipe) -> str:
    if workload.command:
        return workload.command.label(recipe)
    changes = recipe.changes_from(prototype)
    shown = {key: getattr(recipe, key) for key in _MAIN_KEYS}
    return settings_text(shown | {key: changes[key] for key in _SHOWN_IF_CHANGED if key in changes})


def standing(gain: float | None, seconds_left: float) -> str:
    best = "No recipe reaches it yet" if gain is None else f"The best so far is an estimated {gain:.1f} times faster"
    return f"{best}. The search has up to {duration(seconds_left)} left."


def run(result: Result) -> str:
    if result.status != "completed":
        return f"{result.status.replace('_', ' ')}. {result.message}"
    scores = ", ".join(f"{split} {score(result.score(split))}" for split in result.metrics)
    return f"{scores} in {duration(result.seconds)}"


def disturbance(load: Load) -> str:
    return f" (other work took {load.lost:.0%} of its time)" if load.disturbed else ""


def stretch(workload: Description, fresh: Result, stored: Run) -> str:
    earlier = duration(stored.seconds_at(fresh.steps))
    repeated = f"its first {fresh.steps:,} score(s)" if workload.command else f"{fresh.steps:,} steps"
    return f"{repeated} again in {duration(fresh.seconds)}, which first took {earlier}"


def noise(workload: Description, reference: Sequence[Result], margin: float) -> str:
    mean, spread = mean_and_noise(reference, "test")
    resolved = ", ".join(f"{resolvable_margin(spread, seeds):.2g} with {seeds} seeds" for seeds in LOOKS)
    return (
        f"  Test {workload.quality_measure} {score(mean)}, with a seed noise of {spread:.2g}. "
        f"The margin is {margin:.2g}.\n"
        f"  The smallest margin that this noise lets us resolve: {resolved}."
    )


def bounds(comparison: Comparison, speedup: Speedup) -> str:
    return (
        f"Quality changed by {comparison.difference:+.2g}, at worst by {comparison.low:+.2g}; "
        f"the margin allows {-comparison.margin:+.2g}. The speed-up is {_interval(speedup)}."
    )


def _interval(speedup: Speedup) -> str:
    return f"{speedup.low:.1f} to {speedup.high:.1f} with {speedup.confidence:.0%} confidence"


def attained(workload: Description, attainment: Attainment) -> str:
    return f"test {workload.quality_measure} {score(attainment.mean)}, at worst {score(attainment.worst)}"


def does_not_learn(workload: Description, reference: Sequence[Result]) -> str:
    if failed := next((each for each in reference if each.status != "completed"), None):
        return f"The prototype does not learn: it {failed.status} on seed {failed.seed}. {failed.message}"
    trained = statistics.fmean(each.score("test") for each in reference)
    return (
        f"The prototype does not learn: its test {workload.quality_measure} of {score(trained)} is not clearly "
        f"better than the untrained model's {score(statistics.fmean(workload.untrained))}, so there is no quality to "
        "keep. Check the labels, the loss, the rate and higher_is_better."
    )


def nothing_found(workload: Description, target: float | None, out_of_time: bool) -> str:
    measure = workload.quality_measure
    if out_of_time:
        goal = f"the prototype's {measure} sooner" if target is None else f"a validation {measure} of {target:g}"
        return f"The search ran out of time before it found a recipe that reaches {goal}."
    if target is None:
        return f"No gain: no recipe that was tried reached the prototype's {measure} sooner than it does."
    return f"No recipe that was tried reached a validation {measure} of {target:g}. Is it within reach?"


def unsafe(winner: Result) -> str:
    return f"The recipe that the search chose is not safe: on fresh seed {winner.seed} it gave {run(winner)}"


def against_target(workload: Description, attainment: Attainment, speedup: Speedup) -> str:
    word = "reached" if attainment.reached else "missed" if attainment.missed else "not shown to be reached"
    gained = f"an estimated {speedup.median:.1f} times faster" if speedup.is_shown else "so no gain is shown"
    return (
        f"The target of {attainment.target:g} was {word}: {attained(workload, attainment)} over {attainment.seeds} "
        f"fresh seeds, in {_times(speedup)} estimated for the prototype's whole run ({gained})."
    )


def against_prototype(
    word: Verdict,
    workload: Description,
    reference: Sequence[Result],
    winners: Sequence[Result],
    comparison: Comparison,
    speedup: Speedup,
) -> str:
    if not speedup.is_worthwhile:
        return f"No gain: the recipe saves too little time to be worth a change ({_times(speedup)})."
    if speedup.is_shown:
        start = f"{speedup.median:.1f} times faster ({_times(speedup)}; {_interval(speedup)})"
    else:
        doubt = "No gain is shown" if word == "no_gain" else "The gain is in doubt"
        start = f"{doubt} ({_times(speedup)}; a speed-up of {_interval(speedup)})"
    judgement = {"kept": "and quality held", "worse": "but quality fell", "inconclusive": "but quality is in doubt"}
    scores = " against ".join(score(mean_and_noise(side, "test")[0]) for side in (winners, reference))
    return (
        f"{start}, {judgement[comparison.verdict]}: test {workload.quality_measure} {scores} "
        f"over {comparison.seeds} fresh seeds, with a margin of {comparison.margin:.2g}."
    )


def of_quick(speedup: Speedup, steps: int) -> str:
    if not speedup.is_shown:
        return f"No gain is shown from settings that keep the mathematics: a speed-up of {_interval(speedup)}."
    return (
        f"An estimated {speedup.median:.1f} times faster ({_times(speedup)}; {_interval(speedup)}), and the first "
        f"{steps} steps equal the prototype's up to rounding."
    )


def _times(speedup: Speedup) -> str:
    return f"{duration(speedup.winner_seconds)} against {duration(speedup.prototype_seconds)}"
