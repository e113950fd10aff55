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
