"""The speed-up on a machine that is busy, or whose pace changes."""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
from marks import slow
from scipy import stats
from tuning.scripted import PROTOTYPE

from rampup.runs.results import Evaluation, Result
from rampup.tuning.clock import Run, calibrated, held_up
from rampup.tuning.load import Load, Meter, Usage
from rampup.tuning.speedup import measure_speedup
from rampup.tuning.timing import Pair, prototype_runs


@pytest.mark.parametrize("start", [0, 46, *map(slow, (20, 38, 42, 50, 54))])
def test_a_busy_minute_at_any_stage_hardly_changes_the_speed_up(scripted, start):
    idle = scripted().scale()
    busy = scripted(busy=lambda now: start <= now < start + 60).scale()
    assert busy.verdict == "kept"
    assert busy.speedup.median == pytest.approx(idle.speedup.median, rel=0.2)  # Its winner may be another.
    same_winner = scripted().scale(candidate=busy.winner.changes_from(busy.prototype))
    assert busy.speedup.median == pytest.approx(same_winner.speedup.median, rel=0.05)


def test_an_idle_machine_is_never_waited_for_and_gives_no_warning(scripted):
    machine = scripted()
    assert machine.scale().warnings == []
    assert machine.waited == 0


def test_the_sides_take_turns_and_a_long_prototype_is_repeated_only_for_a_stretch(scripted):
    machine = scripted(seconds_a_sample=1e-4)
    outcome = machine.scale()
    turns = [stage for stage, spec in machine.ran if spec.kind == "train" and stage in ("confirm", "timing")]
    assert turns == ["confirm", "timing"] * 3
    assert outcome.seconds["confirm"] < outcome.seconds["reference"] / 4


def test_a_machine_that_stays_busy_gets_an_answer_with_a_warning_after_a_bounded_wait(scripted):
    machine = scripted(busy=lambda now: True)
    outcome = machine.scale()
    assert outcome.verdict == "kept"
    assert any("busy while the speed-up was measured" in warning for warning in outcome.warnings)
    assert machine.waited < 2.1 * outcome.reference[0].seconds


@pytest.mark.parametrize(("before", "after"), [(2, 1), slow(1, 2)])
def test_a_pace_that_changes_after_the_reference_counts_for_neither_side(scripted, before, after):
    steady = scripted().scale()
    machine = scripted(drift=lambda now: after if "search" in machine.stages() else before)
    outcome = machine.scale()
    prototype_seconds = steady.reference[0].seconds * after
    assert [run.seconds for run in outcome.reference] == pytest.approx([prototype_seconds] * 3)


def test_a_resume_replays_a_disturbed_search_whatever_the_machine_is_like_now(scripted):
    machine = scripted(busy=lambda now: now % 70 < 35)
    first = machine.scale()
    machine.busy = lambda now: False
    assert machine.scale() == first
    assert machine.stages() == ["workload"]


def test_a_winner_whose_partner_was_interrupted_is_timed_again_beside_it(scripted):
    def interrupt(stage, spec):
        if stage == "timing":
            raise KeyboardInterrupt

    machine = scripted(trouble=interrupt)
    with pytest.raises(KeyboardInterrupt):
        machine.scale()
    machine.trouble = lambda stage, spec: None
    resumed = machine.scale()
    assert machine.stages()[:3] == ["workload", "confirm", "timing"]
    assert machine.scale() == resumed


def test_a_gain_that_the_interval_does_not_show_is_no_gain(scripted):
    paces = {}

    def erratic(stage, spec):
        paces["now"] = 1 if stage != "confirm" else (0.01, 15, 20000)[spec.seed % 3]

    outcome = scripted(trouble=erratic, drift=lambda now: paces["now"]).scale()
    assert outcome.speedup.low < 1 < 1.1 < outcome.speedup.median
    assert outcome.verdict == "no_gain"
    assert len(outcome.confirmation) == 12
    assert outcome.offered == PROTOTYPE


def winners(*seconds):
    return [Result(status="completed", seconds=each) for each in seconds]


def test_the_interval_is_welchs_on_the_logarithms():
    expected = stats.ttest_ind(np.log([20, 22, 27]), np.log([2, 2.1, 2.5]), equal_var=False).confidence_interval(0.95)
    found = measure_speedup([20, 22, 27], 1, winners(2, 2.1, 2.5))
    assert (found.low, found.high) == pytest.approx(np.exp(expected))


def test_the_interval_holds_the_true_speed_up_nineteen_times_in_twenty():
    rng = np.random.default_rng(0)
    draws = [(rng.lognormal(math.log(10), 0.2, 3), rng.lognormal(0, 0.1, 3)) for _ in range(1000)]
    found = [measure_speedup(slow.tolist(), 1, winners(*fast)) for slow, fast in draws]
    assert np.mean([each.low <= 10 <= each.high for each in found]) >= 0.94


def run_of(step_seconds, lost=0):
    """A run of one sample a step, evaluated at its end."""
    clock = list(itertools.accumulate(step_seconds))
    events = [
        {"event": "train", "step": step, "samples": step, "seconds": seconds, "samples_per_second": 1 / took}
        for step, (seconds, took) in enumerate(zip(clock, step_seconds, strict=True), 1)
    ]
    end = {"samples": len(clock), "seconds": clock[-1]}
    curve = [Evaluation(step=len(clock), **end, quality=1, train_loss=0, metrics={})]
    return Run(Result(status="completed", steps=len(clock), **end, curve=curve), events, Load(lost=lost))


@pytest.mark.parametrize(
    ("stored", "fresh", "seconds"),
    [
        (run_of([1] * 100), run_of([0.5] * 8), 50),
        (run_of([1] * 100), run_of([31] + [1] * 7), 130),  # A slow start counts once.
        (run_of([31] + [1] * 99), run_of([1] * 8), 100),
        (run_of([1] * 50 + [9] * 50, lost=0.4), run_of([1] * 8), 100),
        (run_of([3] * 100, lost=0.4), run_of([1] * 100), 100),
    ],
)
def test_a_stretch_sets_the_clock_of_the_whole_run(stored, fresh, seconds):
    assert calibrated(stored, fresh).curve[-1].seconds == pytest.approx(seconds)


def test_load_that_only_the_prototype_met_is_no_gain():
    pair = Pair(winner=run_of([1] * 10), reference=run_of([1] * 100), stretch=run_of([5] * 8, lost=0.5))
    assert prototype_runs([pair])[0].seconds == pytest.approx(100)


@pytest.mark.parametrize(
    ("step_seconds", "share"),
    [([60] + [1] * 102, 0), ([0.5, 1.5] * 51 + [0.5], 0), ([1] * 83 + [6] * 20, 0.5)],
    ids=["compiling", "rows of two lengths", "held up"],
)
def test_a_runs_own_step_rates_show_where_it_was_held_up(step_seconds, share):
    run = run_of(step_seconds)
    assert held_up(run.result, run.events) == pytest.approx(share)


@pytest.mark.parametrize(
    ("usage", "lost"),
    [
        ({"busy": 20, "own": 10, "queued": 10}, 0.5),
        ({"busy": 20, "own": 10, "queued": 0}, 0),
        ({"busy": 20, "own": 20, "queued": 30}, 0),
        ({"busy": 15, "own": 15, "queued": 0, "steal": 5}, 0.25),
        ({"busy": 20, "own": 10, "queued": None}, 0.5),
    ],
    ids=["rivals", "a rival on a spare core", "more workers than cores", "steal", "waits unknown"],
)
def test_only_time_that_the_run_wanted_counts_as_lost(usage, lost):
    assert Usage(**{"wall": 10, "idle": 0, "steal": 0} | usage).load().lost == pytest.approx(lost)


def test_the_meter_counts_the_runs_processes_as_its_own_and_older_ones_as_others():
    spin = "import sys, time\nsys.stdin.read()\nwhile time.process_time() < {}: pass"
    older = subprocess.Popen([sys.executable, "-S", "-c", spin.format(0.8)], stdin=subprocess.PIPE)
    with Meter() as meter:
        older.stdin.close()
        subprocess.run([sys.executable, "-S", "-c", spin.format(0.3)], stdin=subprocess.DEVNULL, check=True)
        older.wait()
    assert 0.25 < meter.usage.own < 0.9
