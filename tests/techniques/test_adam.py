import pytest

from rampup import Recipe
from rampup.techniques.adam import adam, short_second_beta

PROTOTYPE = Recipe(batch_size=10, betas=(0.9, 0.999))


@pytest.mark.parametrize(
    ("batch_size", "first", "second"), [(20, 0.81, 0.998001), (160, 0.7, 0.984119), (10**7, 0.7, 0.9)]
)
def test_the_betas_span_as_many_samples_as_before_for_as_long_as_they_smooth_anything(batch_size, first, second):
    larger = PROTOTYPE.replace(batch_size=batch_size)
    assert adam.follow_batch(larger, PROTOTYPE) == {"betas": (first, 0.999)}
    assert short_second_beta.start_from(larger, PROTOTYPE).betas == (0.9, second)
