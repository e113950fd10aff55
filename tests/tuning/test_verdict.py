from collections import Counter

import numpy as np
import pytest
from scipy import stats

from rampup import InputError
from rampup.runs.results import Evaluation, Result
from rampup.tuning.speedup import first_reach, measure_speedup
from rampup.tuning.verdict import LOOKS, absolute_margin, compare, learns


def verdicts(difference, noise, winner_noise=None, direction=1, repeats=4000):
    """The share of each verdict over simulated confirmations, at a margin of 1."""
    rng, found = np.random.default_rng(0), Counter()
    for _ in range(repeats):
        prototype, winner = (
            rng.normal(0, noise, 12).tolist(),
            rng.normal(difference, winner_noise or noise, 12).tolist(),
        )
        looks = (compare(prototype[:seeds], winner[:seeds], direction, 1).verdict for seeds in LOOKS)
        found[next((verdict for verdict in looks if verdict != "inconclusive"), "inconclusive")] += 1 / repeats
    return found


@pytest.mark.parametrize(("noise", "winner_noise"), [(1 / 3, 1 / 3), (2, 2), (0.2, 0.6), (0.6, 0.2)])
def test_a_recipe_that_is_worse_by_the_margin_is_kept_at_most_one_time_in_twenty(noise, winner_noise):
    assert verdicts(-1, noise, winner_noise)["kept"] <= 0.05


def test_an_equal_recipe_is_kept_when_noise_is_a_third_of_the_margin():
    assert verdicts(0, 1 / 3)["kept"] >= 0.8


def test_worse_respects_the_metrics_direction():
    assert verdicts(3, 1 / 3, direction=-1, repeats=100)["worse"] == pytest.approx(1)


def test_the_bounds_are_welchs():
    prototype, winner = [0.70, 0.71, 0.69], [0.68, 0.72, 0.73]
    interval = stats.ttest_ind(winner, prototype, equal_var=False).confidence_interval(1 - 2 * LOOKS[3])
    found = compare(prototype, winner, 1, 0.01)
    assert (found.low, found.high) == pytest.approx(tuple(interval))
    assert sum(LOOKS.values()) == pytest.approx(0.05)
    assert compare([1.0] * 3, [1.0] * 3, 1, 0.01).verdict == "kept"


def test_margins_are_relative_or_absolute():
    assert [absolute_margin(each, -0.5) for each in ("2%", "0.02", 0.02)] == [0.01, 0.02, 0.02]
    for bad in ("two", "-1%", 0, "nan"):
        with pytest.raises(InputError, match="margin"):
            absolute_margin(bad, 1)


def test_learning_means_clearly_beating_the_untrained_model():
    assert learns([10, 90, 40], [1, 2, 1], -1, 0.01)
    assert not learns([0.49, 0.52, 0.50], [0.51, 0.53, 0.52], 1, 0.005)
    assert not learns([0.5] * 3, [0.501] * 3, 1, 0.005)


def test_the_prototype_is_charged_only_until_it_first_gets_there():
    curve = [
        Evaluation(step=n, samples=n, seconds=10 * n, quality=quality, train_loss=0, metrics={})
        for n, quality in enumerate([0.5, 0.7, 0.6, 0.8, 0.75], 1)
    ]
    prototype = Result(status="completed", curve=curve, seconds=50)
    assert [first_reach(prototype, quality).seconds for quality in (0.65, 0.75, 0.9)] == [20, 40, 40]
    winners = [Result(status="completed", seconds=seconds, world_size=4) for seconds in (1, 2, 4)]
    found = measure_speedup([20, 40, 50], 1, winners)
    assert found.median == 20
    assert found.device_seconds == 5
