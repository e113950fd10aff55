"""Rounds of trials: side by side, what the user sees meanwhile, and what the report makes of them."""

import json

from tuning.scripted import true_quality

from rampup import RunError
from rampup.report.page import render
from rampup.tuning.search import Search
from rampup.tuning.space import LENGTH


def crashing_with(optimizer):
    def trouble(stage, spec):
        if stage == "search" and spec.recipe["optimizer"] == optimizer:
            raise RunError("The run failed. model.py, line 3: RuntimeError: no <such> kernel")

    return trouble


def test_trials_side_by_side_are_replayed_by_a_resume(scripted):
    machine = scripted(slots=2)
    first = machine.scale()
    assert first.verdict == "kept"
    assert sum(trial.seconds for trial in first.search) > first.seconds["search"]
    assert machine.scale() == first
    assert machine.stages() == ["workload"]


def test_a_technique_that_crashes_beside_another_trial_is_named_in_the_report(scripted):
    outcome = scripted(slots=2, trouble=crashing_with("muon")).scale()
    assert outcome.verdict == "kept"
    assert [trial.status for trial in outcome.search if trial.recipe.optimizer == "muon"] == ["failed"]
    assert [each.title for each in outcome.contributions if each.basis == "failed"] == ["Muon"]
    assert "no &lt;such&gt; kernel" in render(outcome)


def test_the_display_shows_the_best_so_far_and_the_time_left(scripted):
    machine = scripted()
    machine.scale()
    assert machine.shown[0].startswith("No recipe reaches it yet")
    assert "times faster. The search has up to" in machine.shown[-2]


def test_probes_and_search_take_at_most_two_runs_of_a_long_prototype(scripted):
    outcome = scripted(seconds_a_sample=1e-5).scale()
    assert outcome.search_seconds <= 2 * outcome.reference[0].seconds


def test_without_a_gain_the_report_says_what_to_do_next(scripted):
    machine = scripted(quality=lambda recipe, seed, split, done: 0.5 if recipe.cooldown else true_quality(recipe, done))
    outcome = machine.scale()
    assert outcome.verdict == "no_gain"
    assert "Try --quick" in render(outcome)


def test_a_search_that_an_earlier_method_confirmed_keeps_its_winner(scripted):
    machine = scripted()
    first = machine.scale(candidate={"batch_size": 1024})
    stored = json.loads(first.model_dump_json())
    stored |= {"search_method": 1, "search": stored["confirmation"]}
    (machine.path / "scale.json").write_text(json.dumps(stored))
    assert machine.scale().winner == first.winner
    assert machine.stages() == ["workload"]


def test_a_budget_keeps_time_to_confirm_a_winner_that_is_not_safe(scripted, monkeypatch):
    monkeypatch.setattr("rampup.tuning.search._CAUTION", 1000)
    assert scripted().scale(budget_seconds=60).verdict == "kept"


def test_a_second_search_with_no_safe_recipe_leaves_the_safe_winner_of_the_first(scripted, monkeypatch):
    def far_too_short(search):
        point = search.outlook.best.copy()
        point[LENGTH] -= 3
        return point

    def trouble(stage, spec):
        if stage == "probe" and "search" in machine.stages():
            monkeypatch.setattr(Search, "safe_best", lambda search: None)
            monkeypatch.setattr(Search, "choice", far_too_short)

    def busy(now):
        stages = machine.stages()
        return "reference" in stages and "search" not in stages and stages[-1] == "probe"

    machine = scripted(busy=busy, trouble=trouble)
    outcome = machine.scale()
    assert "\nOther work disturbed the probes, and has ended." in machine.said
    assert outcome.verdict == "kept"
