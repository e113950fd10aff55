import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rampup.loader.lengths import LengthGroups
from rampup.loader.order import Span
from rampup.loader.sources import open_source


@given(count=st.integers(1, 300), batch_size=st.integers(1, 9), cut=st.floats(0, 1), seed=st.integers(0, 9))
def test_grouped_rows_are_a_permutation_wherever_reading_begins(count, batch_size, cut, seed):
    lengths = np.random.default_rng(seed).integers(1, 12, count)
    source = open_source({"ids": (np.arange(12) < lengths[:, None]).astype(np.int64)}, None, None, 2**30)
    whole = LengthGroups(source, batch_size).rows_at(Span(1, 0, count), count, seed)
    start = int(cut * count)
    assert sorted(whole) == list(range(count))
    assert list(LengthGroups(source, batch_size).rows_at(Span(1, start, count), count, seed)) == list(whole[start:])
