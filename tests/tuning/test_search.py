"""The search on a simulated landscape, where the best recipe is known and no clock is involved."""

import math

import numpy as np
import pytest

from rampup import Recipe
from rampup.runs.results import Description, Evaluation, Machine, Measurement, Result
from rampup.tuning.probe import speed_options, winners
from rampup.tuning.search import Problem, Search

ROWS = 1_000_000
PROTOTYPE = Recipe(lr=0.001, batch_size=64, epochs=10)
SPEEDS = [
    Measurement(settings={"batch_size": size, "fused": True}, samples_per_second=1e6 * size / (size + 4096))
    for size in (64 * 2**power for power in range(10))
]


def seconds(recipe):
    return recipe.epochs * ROWS * (recipe.batch_size + 4096) / (1e6 * recipe.batch_size)


def search(quality, budget=60, speeds=SPEEDS):
    def run(recipe, seed, max_seconds):
        score = quality(recipe, seed)
        status = "diverged" if score is None else "out_of_time" if seconds(recipe) > max_seconds else "completed"
        point = Evaluation(step=1, samples=1, seconds=1, quality=score or 1, train_loss=0, metrics={})
        return Result(status=status, seconds=seconds(recipe), curve=[point])

    problem = Problem(PROTOTYPE, ROWS, speeds, 1, 0.9, 0.897, 8, 0.8 * seconds(PROTOTYPE), range(4))
    searcher = Search(
        problem, lambda candidates: [run(*each) for each in candidates], lambda found: len(searcher.results) < budget
    )
    return searcher.winner(), searcher.results


def landscape(recipe, seed=0, best_lr=0.03, critical_batch=8192):
    """Quality saturates with samples, which count for less past a critical batch, and falls away from the best rate."""
    useful = recipe.epochs / (1 + recipe.batch_size / critical_batch)
    return 0.92 - 0.04 / useful - 0.01 * math.log2(recipe.lr / best_lr) ** 2


@pytest.mark.parametrize("best_lr", [0.002, 0.03, 0.1])
@pytest.mark.parametrize("critical_batch", [1024, 8192, 100_000])
def test_the_winner_reaches_the_bar_within_twice_the_best_possible_time(best_lr, critical_batch):
    def quality(recipe, seed=0):
        return landscape(recipe, seed, best_lr, critical_batch)

    grid = (Recipe(batch_size=64 * 2**n, lr=best_lr, epochs=e) for n in range(10) for e in np.arange(0.5, 15, 0.1))
    winner, _ = search(quality)
    assert quality(winner) >= 0.9
    assert seconds(winner) < 2 * min(seconds(recipe) for recipe in grid if quality(recipe) >= 0.9)


@pytest.mark.parametrize("draw", range(10))
def test_under_noise_the_winner_truly_passes_and_is_still_quick(draw):
    """The noise is as large as the gap between the bar and the floor, and is drawn anew for each trial."""
    rng = np.random.default_rng(draw)
    winner, _ = search(lambda recipe, seed: landscape(recipe) + rng.normal(0, 0.003))
    assert landscape(winner) > 0.895
    assert seconds(winner) < seconds(PROTOTYPE) / 40


def test_where_no_batch_is_faster_a_low_rate_is_found_out_by_short_trials():
    winner, results = search(
        lambda recipe, seed: 0.8 + 0.02 * math.log2(recipe.lr * recipe.epochs / 0.0002), 8, SPEEDS[:1]
    )
    assert winner.epochs < 1
    assert max(recipe.epochs for recipe, _ in results) < 2


def test_a_diverged_trial_is_never_chosen_however_good_it_looked():
    winner, results = search(lambda recipe, seed: None if recipe.lr > 0.003 else landscape(recipe, best_lr=0.003))
    assert any(run.status == "diverged" for run in results.values())
    assert winner.lr <= 0.003


def test_lamb_is_tried_where_adam_breaks_down():
    winner, _ = search(lambda recipe, seed: landscape(recipe) - 0.1 * (recipe.optimizer == "adam"))
    assert winner.optimizer == "lamb"


def test_a_recipe_that_passed_by_luck_is_strengthened():
    winner, _ = search(lambda recipe, seed: landscape(recipe) + 0.01 * (seed == 0))
    assert landscape(winner) >= 0.9


def test_a_finalist_whose_rate_is_too_high_keeps_its_batch():
    def quality(recipe, seed):
        is_too_high = seed != 0 and recipe.lr > 0.6 * found.lr
        return 0.89 if is_too_high else 0.91 if seed else landscape(recipe)

    found, _ = search(lambda recipe, seed: 0.91 if seed else landscape(recipe))
    winner, _ = search(quality)
    assert winner.batch_size == found.batch_size
    assert winner.lr == pytest.approx(found.lr / 2, rel=0.01)


def test_one_unlucky_seed_does_not_slow_a_finalist_whose_mean_is_good():
    luck = {0: 0, 1: -0.008, 2: 0.004, 3: 0.004}
    assert search(lambda recipe, seed: landscape(recipe) + luck[seed])[0] == search(landscape)[0]


def test_a_recipe_that_only_ever_passed_by_luck_is_moved_towards_the_prototype():
    winner, _ = search(lambda recipe, seed: 0.95 if seed == 0 or recipe.epochs > 2 else 0.5, budget=200)
    assert winner.epochs > 2


def test_nothing_is_offered_when_nothing_reaches_the_bar_and_the_budget_holds():
    winner, results = search(lambda recipe, seed: 0.5, budget=12)
    assert winner is None
    assert len(results) == 12


def test_compiling_is_chosen_only_where_it_repays_its_start_up():
    plain = Measurement(settings={}, samples_per_second=1000)
    compiled = Measurement(settings={"compile": True}, samples_per_second=2000, startup_seconds=30)
    assert [winners(plain, [compiled], samples) for samples in (50_000, 500_000)] == [{}, {"compile": True}]


def test_a_gpu_is_probed_for_its_own_techniques():
    machine = Machine.model_construct(gpus=1, cores=8, precisions=["fp32", "tf32", "fp16", "bf16"])
    workload = Description.model_construct(machine=machine, tunable=["compile", "cuda_graphs"], decodes_rows=False)
    assert speed_options(workload, PROTOTYPE, 20) == [
        {"precision": "tf32"},
        {"precision": "bf16"},
        {"cuda_graphs": True},
    ]
