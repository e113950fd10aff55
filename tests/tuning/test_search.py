"""The search on simulated landscapes, where the best recipe is known and no clock is involved."""

from dataclasses import replace
from statistics import geometric_mean

import numpy as np
import pytest
from tuning.landscapes import BAR, PROTOTYPE, Landscape


@pytest.fixture(scope="module")
def drawn():
    return [(landscape, *landscape.search()) for landscape in map(Landscape.drawn, range(8))]


def plateau(seed):
    return replace(Landscape.drawn(seed), error=0.1, ceiling=BAR - 0.012, ceiling_by_rate=0.008)


def test_each_winner_truly_reaches_the_bar_but_for_its_noise(drawn):
    assert all(each.quality(search.winner()) > search.bar.quality - each.noise for each, search, _ in drawn)
    assert sum(search.bar.quality < BAR for _, search, _ in drawn) <= 1


def test_the_winners_are_near_the_best_possible(drawn):
    regrets = [landscape.seconds(search.winner()) / landscape.best_seconds() for landscape, search, _ in drawn]
    assert geometric_mean(regrets) < 1.3
    assert max(regrets) < 2


def test_the_search_keeps_to_its_time(drawn):
    assert max(seconds for _, _, seconds in drawn) <= 150


def test_every_trial_is_a_complete_schedule_with_a_cooldown(drawn):
    recipes = [run.result.recipe for _, search, _ in drawn for run in search.runs]
    assert all(recipe.cooldown and recipe.max_steps is None for recipe in recipes)


def test_the_first_trials_are_short_ones_of_each_promising_optimizer():
    first = [run.result.recipe for run in Landscape().search(slots=1)[0].runs[:3]]
    assert [recipe.optimizer for recipe in first] == ["adam", "muon", "soap"]
    assert max(recipe.epochs for recipe in first) < PROTOTYPE.epochs / 2


@pytest.mark.parametrize("best", ["adam", "muon", "soap"])
def test_the_optimizer_that_is_clearly_best_wins(best):
    gains = dict.fromkeys(Landscape().gains, 1) | dict.fromkeys(["adam", "adamw"] if best == "adam" else [best], 3)
    assert Landscape(gains=gains).search()[0].winner().optimizer.startswith(best)


def test_a_rate_far_below_the_suggested_one_is_found_from_trials_that_diverge():
    landscape = Landscape(best_lr=0.0003)
    search, _ = landscape.search()
    assert "diverged" in {run.result.status for run in search.runs}
    assert landscape.quality(search.winner()) > BAR - landscape.noise


def test_it_gives_up_early_where_nothing_comes_near_the_bar():
    search, seconds = Landscape(ceiling=0.7).search(seconds=10_000)
    assert search.winner() is None
    assert seconds < 300


def test_where_no_recipe_can_beat_the_prototype_one_within_the_margin_wins():
    landscape = Landscape(ceiling=BAR - 0.001)
    winner = landscape.search()[0].winner()
    assert landscape.quality(winner) > BAR - 0.004
    assert landscape.seconds(winner) < 20


@pytest.mark.parametrize("seed", [3, 18])
def test_where_the_quickest_rates_level_off_below_the_bar_one_that_passes_it_wins(seed):
    landscape = plateau(seed)
    search, seconds = landscape.search(seconds=150)
    assert landscape.quality(search.winner()) >= BAR
    assert landscape.seconds(search.winner()) < landscape.seconds(PROTOTYPE) / 4
    assert seconds <= 150


def test_an_optimizer_that_crashes_costs_one_trial_and_is_named():
    search, _ = Landscape(crashes=lambda recipe: recipe.optimizer == "muon").search()
    assert [run.result.recipe.optimizer for run in search.runs].count("muon") == 1
    assert search.failures == {"Muon": "It crashed."}
    assert search.winner()


def test_a_switch_that_crashes_costs_one_trial_and_is_named():
    search, _ = Landscape(crashes=lambda recipe: recipe.betas[1] != PROTOTYPE.betas[1]).search(slots=1)
    assert [run.result.status for run in search.runs].count("failed") == 1
    assert len(search.failures) == 1
    assert search.winner()


def test_no_technique_is_blamed_for_a_batch_that_crashes():
    search, _ = Landscape(crashes=lambda recipe: recipe.batch_size > 128).search(slots=1)
    assert search.failures == {}
    assert search.winner().batch_size <= 128


def test_a_search_that_ends_with_no_safe_point_offers_one_that_was_tried_and_good():
    landscape = plateau(3)
    search, _ = landscape.search()
    assert search.safe_best() is None
    assert landscape.quality(search.winner()) >= BAR
    assert landscape.seconds(search.winner()) < landscape.seconds(PROTOTYPE) / 5


def test_a_search_that_ends_with_every_trial_below_the_bar_offers_none():
    search, _ = Landscape.drawn(16).search(seconds=25)
    assert search.ran_out
    assert max(run.result.score("valid") for run in search.runs) < BAR
    assert search.winner() is None


def test_a_trial_that_a_later_failure_rules_out_is_not_offered(monkeypatch):
    search, _ = plateau(3).search()
    monkeypatch.setattr(search.outlook.failures, "allow", lambda points: np.zeros(len(points), bool))
    assert search.winner() is None
