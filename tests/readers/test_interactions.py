import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rampup import InputError
from rampup.loader.randomness import RowRandom
from rampup.readers.interactions import Log, leave_last_out
from rampup.readers.pairs import Pairs
from rampup.readers.synthetic import synthetic_log


@given(st.lists(st.sets(st.integers(0, 11), min_size=1, max_size=11), min_size=1, max_size=30))
def test_draws_cover_exactly_the_unseen_items(seen):
    users, items = np.array([(user, item) for user, items in enumerate(seen) for item in items]).T
    pairs, asking = Pairs(users, items, 12), np.arange(len(seen)).repeat(400)
    drawn = pairs.draw_absent(asking, RowRandom(np.arange(len(asking)), 0)).reshape(len(seen), -1)
    assert [set(row.tolist()) for row in drawn] == [set(range(12)) - items for items in seen]
    assert [set(pairs.items_of(user).tolist()) for user in range(len(seen))] == seen


def test_draws_are_even():
    seen = np.array([0, 1, 2, 5, 17, 19])
    drawn = Pairs(np.zeros(6, int), seen, 20).draw_absent(np.zeros(50_000, int), RowRandom(np.arange(50_000), 0))
    assert stats.chisquare(np.delete(np.bincount(drawn, minlength=20), seen)).pvalue > 1e-3


def log_of(rows):
    users, items, times = np.array(rows).T
    return Log(users, items, times, users.max() + 1, 12)


def test_the_last_two_items_are_held_out_and_a_repeat_counts_at_its_latest():
    split = leave_last_out(log_of([(0, 4, 1), (0, 5, 2), (0, 6, 3), (0, 4, 9), (1, 7, 1), (1, 8, 2)]), negatives=9)
    assert list(zip(split.users, split.items, strict=True)) == [(0, 5), (1, 7), (1, 8)]
    assert split.test.users.tolist() == [0]
    assert split.test.candidates[0, 0] == 4
    assert split.valid.candidates[0, 0] == 6
    assert sorted(split.test.candidates[0, 1:]) == [0, 1, 2, 3, 7, 8, 9, 10, 11]


@given(st.permutations([(user, item, item // 4) for user in range(3) for item in range(user, 8)]))
def test_the_order_of_the_rows_does_not_matter_even_with_equal_times(rows):
    found, expected = (leave_last_out(log_of(each), 3) for each in (rows, sorted(rows)))
    assert np.array_equal(found.test.candidates, expected.test.candidates)
    assert np.array_equal(found.items, expected.items)


def test_too_few_unseen_items_are_refused():
    with pytest.raises(InputError, match="eval_negatives"):
        leave_last_out(log_of([(0, item, item) for item in range(5)]), negatives=8)


@pytest.mark.parametrize("size", [(300, 500, 5000), (10, 15, 30), (50, 1000, 10_000)])
def test_the_synthetic_log_has_its_stated_size_and_is_seeded(size):
    log = synthetic_log(*size)
    assert len(set(zip(log.users.tolist(), log.items.tolist(), strict=True))) == size[2]
    assert np.bincount(log.users).min() >= 3
    assert log.items.max() < size[1]
    assert np.array_equal(log.items, synthetic_log(*size).items)
