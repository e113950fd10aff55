"""Targets, budgets, dry runs and warnings."""

from pathlib import Path

import numpy as np
import pytest
from marks import slow
from scipy import stats

from rampup import InputError
from rampup.report.page import render
from rampup.runs.results import Result
from rampup.tuning.clock import Run
from rampup.tuning.load import Load
from rampup.tuning.outcome import Outcome
from rampup.tuning.run_warnings import warnings_of
from rampup.tuning.verdict import LOOKS, attain


def test_a_target_is_reached_on_seeds_that_the_search_never_used(scripted):
    outcome = scripted().scale(target=0.9)
    assert outcome.verdict == "reached_target"
    assert outcome.attainment.worst >= 0.9
    assert not {trial.seed for trial in outcome.search} & {trial.seed for trial in outcome.confirmation}


def test_a_target_that_only_the_searchs_rows_reach_is_not_reached(scripted):
    outcome = scripted(test_shift=-0.05).scale(target=0.9)
    assert min(trial.valid for trial in outcome.confirmation) > 0.9
    assert outcome.verdict == "inconclusive"
    assert len(outcome.confirmation) == 3


def test_a_target_that_three_seeds_leave_in_doubt_gets_more(scripted):
    mean = scripted().scale(target=0.9).attainment.mean
    assert len(scripted(test_shift=0.9 - mean).scale(target=0.9).confirmation) > 3


@pytest.mark.parametrize("direction", [1, -1])
def test_a_recipe_just_short_of_the_target_reaches_it_at_most_one_time_in_twenty(direction):
    draws = np.random.default_rng(0).normal(0, 1, (2000, 12)).tolist()
    assert np.mean([any(attain(each[:seeds], direction, 0).reached for seeds in LOOKS) for each in draws]) <= 0.05


def test_the_targets_bound_is_students():
    scores = [0.70, 0.72, 0.73]
    expected = stats.ttest_1samp(scores, 0, alternative="less").confidence_interval(1 - LOOKS[3]).high
    assert attain(scores, -1, 0.8).worst == pytest.approx(expected)


@pytest.mark.parametrize("budget", [41, *map(slow, (39.5, 43, 45))])
def test_a_budget_that_ends_the_search_early_is_used_and_is_inconclusive(scripted, budget):
    machine = scripted()
    outcome = machine.scale(budget_seconds=budget, margin="0.001%")
    assert outcome.verdict == "inconclusive"
    assert sum(outcome.seconds.values()) == pytest.approx(budget, abs=4)  # A pair of runs that began is finished.
    assert "--budget" in outcome.advice[0]
    assert machine.scale().verdict == "kept"


def test_a_winner_that_the_budget_leaves_unconfirmed_is_not_offered(scripted):
    machine = scripted(drift=lambda now: 100 if "confirm" in machine.stages() else 1)
    outcome = machine.scale(budget_seconds=100)
    assert outcome.verdict == "inconclusive"
    assert outcome.speedup is None
    assert outcome.offered == machine.prototype
    assert "was not confirmed" in render(outcome)


def test_a_dry_run_trains_nothing_and_expects_about_the_time_that_the_search_takes(scripted):
    machine = scripted(seconds_a_sample=2e-6)
    expected = machine.plan()["expected_seconds"]
    assert "train" not in {spec.kind for _, spec in machine.ran}
    taken = machine.scale().seconds
    assert expected.keys() == taken.keys()
    assert sum(expected.values()) == pytest.approx(sum(taken.values()), rel=1)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"margin": "much"}, "margin"),
        ({"margin": 0}, "margin"),
        ({"budget_seconds": 10}, "over the budget"),
        ({"references": [Path("nowhere")]}, "nowhere"),
    ],
)
def test_a_dry_run_refuses_what_scale_refuses(scripted, asked, message):
    with pytest.raises(InputError, match=message):
        scripted().plan(**asked)


def test_each_distinct_warning_is_passed_on_once():
    def run(*warnings, note="Data: toys."):
        return Run(Result(status="completed", warnings=warnings), [{"event": "note", "text": note}], Load())

    reference = [
        run("The loss is 1e-09 by step 1,200."),
        run("The loss is 0 by step 50.", note="Warning: Rank 0 lags."),
    ]
    found = warnings_of(reference, [run("The loss is 0.1 by step 3.", note="Warning: Rank 1 lags.")])
    assert found == ["The loss is 1e-09 by step 1,200.", "Rank 0 lags.", "In the winner's runs: Rank 1 lags."]


def test_a_warning_of_the_prototypes_runs_is_in_the_outcome_on_the_terminal_and_in_the_report(scripted):
    machine = scripted(warnings=["The labels leak."])
    outcome = machine.scale()
    assert outcome.warnings == ["The labels leak."]
    assert machine.said.count("Warning: The labels leak.") == 1
    assert "The labels leak." in render(outcome)


def test_a_stored_range_is_not_reported_as_a_confidence_interval():
    old = render(Outcome.read(Path(__file__).parents[1] / "formats/1/search/scale.json"))
    assert "over the seeds" in old
    assert "confidence" not in old
