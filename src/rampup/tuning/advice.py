"""What to do next, after a `scale` that offers no recipe."""

from collections.abc import Iterator

from rampup.tuning.outcome import Outcome

_DATA_BOUND = 0.4  # A guess at the share of a step from which the reading is worth the user's work.


def advice(outcome: Outcome, out_of_time: bool) -> list[str]:
    return [] if outcome.is_confirmed or not outcome.learns else list(_steps(outcome, out_of_time))


def _steps(outcome: Outcome, out_of_time: bool) -> Iterator[str]:
    comparison, speedup = outcome.comparison, outcome.speedup
    if out_of_time or (outcome.winner and not speedup and outcome.verdict == "inconclusive"):
        yield "Repeat the command with --resume and a larger --budget. The finished trials are kept."
    if comparison and comparison.verdict == "inconclusive":
        yield (
            f"The seeds differ too much to resolve a margin of {comparison.margin:.2g}. If a loss of "
            f"{-comparison.low:.2g} would do, repeat with --resume and a --margin above that. More test rows help too."
        )
    if outcome.workload.command:
        yield "Mark more of the command: its rate, its batch size, its length, and any switch that may make it faster."
        yield "As a workload, it would also get faster optimizers, schedules and steps."
        return
    if outcome.winner and comparison and comparison.verdict != "kept":
        yield "Copy the winner's settings into a file, give it more epochs, and have it judged with --candidate."
    profile = outcome.profiles["prototype"].profile
    parts = profile.seconds_by_part if profile else {}
    if parts and (share := parts["data"] / sum(parts.values())) > _DATA_BOUND:
        yield f"Reading takes {share:.0%} of a step. Decode the rows ahead, or augment whole batches in transform=."
    if outcome.reference:
        yield "Try --quick, which looks only for cheaper steps and so has no quality to prove."
    else:
        yield "Run scale without --quick or --target, so that it also tries other batch sizes, optimizers and lengths."
