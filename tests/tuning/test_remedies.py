import pytest

from rampup import Recipe
from rampup.runs.results import Evaluation, Measurement, Result
from rampup.tuning.search import Problem, Search

SPEEDS = [Measurement(settings={"batch_size": 64}, samples_per_second=1e6)]


@pytest.mark.parametrize("optimizer", ["own", "lamb", "lars"])
def test_where_no_other_optimizer_applies_the_rate_is_tuned_again_after_the_remedies(optimizer):
    def run(recipe, seed, max_seconds):
        """A short warm-up helps, and passes only at half the rate."""
        quality = {(0.3, 0.001): 0.7, (0.05, 0.001): 0.8, (0.05, 0.0005): 0.95}.get((recipe.warmup, recipe.lr), 0.5)
        point = Evaluation(step=1, samples=1, seconds=1, quality=quality, train_loss=0, metrics={})
        return Result(status="completed", seconds=1, curve=[point])

    problem = Problem(Recipe(optimizer=optimizer, epochs=10), 100_000, SPEEDS, 1, 0.9, 0.897, 8, 100, range(4))
    winner = Search(problem, lambda candidates: [run(*each) for each in candidates], lambda exploring: True).winner()
    assert winner.warmup == 0.05
    assert winner.lr == 0.0005
