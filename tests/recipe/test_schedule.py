import pytest
from hypothesis import given
from hypothesis import strategies as st

from rampup import Recipe
from rampup.recipe.schedule import count_steps, plan_steps, total_samples


@given(
    st.integers(1, 60),
    st.integers(1, 20),
    st.floats(0.1, 9),
    st.sampled_from([1, 2, 8]),
    st.sampled_from(["linear", "cosine"]),
    st.sampled_from([0, 0.3]),
)
def test_steps_are_counted_as_they_are_planned(rows, batch_size, epochs, grow_batch, decay, warmup):
    recipe = Recipe(batch_size=batch_size, epochs=epochs, grow_batch=grow_batch, decay=decay, warmup=warmup)
    steps = list(plan_steps(recipe, rows))
    assert [count_steps(recipe, rows, step.samples) for step in steps] == [step.number for step in steps]


def test_a_trillion_epochs_are_counted_without_going_through_them():
    recipe = Recipe(batch_size=64, epochs=1e12)
    assert count_steps(recipe, 10_000, total_samples(recipe, 10_000)) == 157 * 10**12


@pytest.mark.parametrize(
    ("cooldown", "expected"),
    [(0.4, [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]), (1, [0.5, 1, 1, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125])],
)
def test_the_rate_is_flat_between_the_warm_up_and_the_cooldown(cooldown, expected):
    recipe = Recipe(batch_size=1, warmup=0.2, decay="linear", cooldown=cooldown)
    assert [step.lr_factor for step in plan_steps(recipe, rows=10)] == pytest.approx(expected)
