import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rampup.errors import InputError
from rampup.loader.order import Span, rows_at
from rampup.loader.randomness import RowRandom


@given(st.integers(1, 300) | st.integers(2**16 - 2, 2**16 + 2) | st.integers(2**16, 2**19), st.integers(0, 99))
def test_an_epoch_is_a_permutation(count, seed):
    assert np.array_equal(np.sort(rows_at(Span(seed % 3, 0, count), count, seed)), np.arange(count))


@given(st.integers(0, 200_000), st.integers(0, 100_000))
def test_a_span_is_a_slice_of_its_epoch(start, length):
    whole = rows_at(Span(0, 0, 300_000), 300_000, 1)
    assert np.array_equal(rows_at(Span(0, start, start + length), 300_000, 1), whole[start : start + length])


@pytest.mark.parametrize("count", [50_000, 131_072, 1_000_003])
def test_neither_places_nor_neighbours_tell_anything_about_a_row(count):
    rows = rows_at(Span(0, 0, count), count, 0)
    for first, second in ((np.arange(count), rows), (rows[:-1], rows[1:])):
        for bins in (lambda each: each * 32 // count, lambda each: each % 32):
            assert stats.chi2_contingency(np.histogram2d(bins(first), bins(second), 32)[0]).pvalue > 1e-4


def test_one_seed_never_replays_another():
    orders = {tuple(rows_at(Span(epoch, 0, 50), 50, seed)) for seed in range(4) for epoch in range(4)}
    assert len(orders) == 16


def test_a_rows_draws_do_not_depend_on_its_batch():
    def draws(rows):
        rng = RowRandom(np.array(rows), 7)
        return np.column_stack([rng.integers(1000), rng.normal(size=(len(rows), 3)), rng[:].random()])

    assert np.array_equal(draws([5, 9, 2])[1], draws([9])[0])
    assert len(np.unique(draws(range(20))[:, 1:])) == 80


def test_draws_have_the_distributions_that_they_name():
    rng = RowRandom(np.arange(50_000), 3)
    assert stats.kstest(rng.uniform(2, 5), "uniform", (2, 3)).pvalue > 1e-3
    assert stats.kstest(rng.normal(1, 2), "norm", (1, 2)).pvalue > 1e-3
    assert stats.chisquare(np.bincount(rng.integers(-3, 4) + 3, minlength=7)).pvalue > 1e-3


def test_a_size_that_is_not_per_row_is_refused():
    with pytest.raises(InputError, match="must start with the batch's 4 rows"):
        RowRandom(np.arange(4), 0).random(size=9)


def test_each_redraw_of_a_subset_is_fresh():
    rng = RowRandom(np.arange(4), 0)
    assert len({rng[[2]].integers(2**40).item() for _ in range(10)}) == 10
