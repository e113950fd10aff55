"""How often all of `scale` says `kept` under simulated noise, which is a third of the margin."""

import numpy as np
import pytest
from marks import slow
from tuning.scripted import PROTOTYPE, true_quality

MARGIN, NOISE = 0.006, 0.002
CEILING = true_quality(PROTOTYPE)


def share_kept(scripted, draws, loss_on_test_rows):
    """No recipe is better than the prototype, and many are as good on the validation rows."""

    def verdict(draw):
        def quality(recipe, seed, split, done):
            true = min(CEILING, true_quality(recipe, done))
            if split == "test" and loss_on_test_rows and recipe != PROTOTYPE:
                true = CEILING - loss_on_test_rows
            return true + np.random.default_rng([draw, seed, int(split == "test")]).normal(0, NOISE)

        return scripted(quality=quality).scale(margin=MARGIN).verdict

    share = np.mean([verdict(draw) == "kept" for draw in range(draws)])
    print(f"Kept {share:.1%} of {draws}.")
    return share


@pytest.mark.parametrize("draws", [5, slow(200)])
def test_a_recipe_that_is_worse_by_the_margin_is_kept_at_most_one_time_in_twenty(scripted, draws):
    assert share_kept(scripted, draws, loss_on_test_rows=MARGIN) <= 0.05


@pytest.mark.parametrize("draws", [5, slow(100)])
def test_an_equal_recipe_is_found_and_kept_four_times_in_five(scripted, draws):
    assert share_kept(scripted, draws, loss_on_test_rows=0) >= 0.8
