import pytest

from rampup import Recipe
from rampup.runs.results import Description
from rampup.techniques.adam import adam, short_second_beta
from rampup.techniques.weight_decay import weight_decay

PROTOTYPE = Recipe(batch_size=10, betas=(0.9, 0.999))
WORKLOAD = Description.model_construct(rows={"train": 10_000})


@pytest.mark.parametrize(("batch_size", "first"), [(20, 0.81), (160, 0.7), (10**7, 0.7)])
def test_the_first_beta_spans_as_many_samples_as_before_for_as_long_as_it_smooths_anything(batch_size, first):
    assert adam.follow_batch(PROTOTYPE.replace(batch_size=batch_size), PROTOTYPE) == {"betas": (first, 0.999)}


@pytest.mark.parametrize(("epochs", "second"), [(1000, 0.999), (1, 0.98), (0.1, 0.95)])
def test_the_second_beta_spans_a_twentieth_of_a_short_run(epochs, second):
    assert short_second_beta.start_from(PROTOTYPE.replace(epochs=epochs), WORKLOAD).betas == (0.9, second)


def test_weight_decay_follows_the_batch_and_the_length():
    recipes = [PROTOTYPE, PROTOTYPE.replace(batch_size=20), PROTOTYPE.replace(epochs=2)]
    assert [weight_decay.start_from(recipe, WORKLOAD).weight_decay for recipe in recipes] == [1, 2, 0.5]
