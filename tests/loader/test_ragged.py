import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rampup import Loader

KINDS = pytest.mark.parametrize("to", ["numpy", "torch"])


def ragged(rows, to="numpy"):
    (batch,) = Loader({"x": [*rows, [0] * 9]}, 100, shuffle=False, to=to)
    return batch["x"][: len(rows)]


@KINDS
def test_padded_left_with_the_latest_kept(to):
    column = ragged([[1, 2], [1, 2, 3, 4, 5, 6]], to)
    assert column.padded(4, side="left", keep="last").tolist() == [[0, 0, 1, 2], [3, 4, 5, 6]]
    assert column.mask(4, side="left").tolist() == [[False, False, True, True], [True] * 4]
    assert column.offsets.tolist() == [0, 2, 8]
    assert type(column.padded(4)) is type(column.values)


@KINDS
@given(
    st.lists(st.lists(st.integers(1, 9), max_size=6), min_size=1, max_size=6),
    st.none() | st.integers(0, 7),
    st.sampled_from(["left", "right"]),
    st.sampled_from(["first", "last"]),
)
def test_padding_matches_plain_python(to, rows, length, side, keep):
    column, width = ragged(rows, to), max(map(len, rows)) if length is None else length
    kept = [row[:width] if keep == "first" else row[max(0, len(row) - width) :] for row in rows]
    pads = [[-1] * (width - len(row)) for row in kept]
    expected = [row + pad if side == "right" else pad + row for row, pad in zip(kept, pads, strict=True)]
    assert column.truncated(width, keep=keep).tolist() == kept
    assert column.padded(length, side=side, keep=keep, value=-1).tolist() == expected
    assert column.mask(length, side=side).tolist() == [[value > 0 for value in row] for row in expected]
    assert column[:: -1 if to == "numpy" else 2].tolist() == rows[:: -1 if to == "numpy" else 2]
    assert column[-1].tolist() == rows[-1]


@KINDS
def test_jagged_and_sparse_tensors_hold_the_rows(to):
    column = ragged([[1, 2], [], [3, 0, 5]], to)
    assert column.jagged().layout == torch.jagged
    assert [row.tolist() for row in column.jagged().unbind()] == column.tolist()
    assert column.sparse().to_dense().tolist() == [[1, 2, 0], [0, 0, 0], [3, 0, 5]]


def test_a_data_frame_gives_ragged_nullable_and_stacked_columns():
    frame = pd.DataFrame(
        {"lists": [[1], [2, 3]], "count": pd.array([2**60 + 1, None], "Int64"), "pairs": [np.ones(2), np.zeros(2)]}
    )
    (batch,) = Loader(frame, 2, shuffle=False)
    assert [column.tolist() for column in batch.values()] == [[[1], [2, 3]], [2**60 + 1, None], [[1, 1], [0, 0]]]
