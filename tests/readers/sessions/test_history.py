"""What the vocabulary knows at each stage."""

from collections import Counter

import numpy as np
import pytest

from rampup.readers.sessions.history import Vocabulary


@pytest.mark.parametrize("min_count", [1, 3])
def test_each_stage_keeps_the_clicks_that_its_known_ids_had_until_then(min_count):
    days = np.random.default_rng(0).zipf(1.5, (4, 200)) * 7
    vocabulary = Vocabulary(min_count)
    for day in days:
        vocabulary.count(day)
        vocabulary.end_stage()

    for stage, clicks in enumerate(vocabulary.clicks):
        so_far = Counter(days[: stage + 1].ravel())
        expected = {item: count for item, count in so_far.items() if count >= min_count}
        assert dict(zip(vocabulary.decode(stage), clicks, strict=True)) == expected
    assert len(vocabulary.clicks) == len(days)
