from itertools import islice

import numpy as np
import pytest

from rampup import InputError, Loader

COLUMNS = {
    "id": np.arange(5) + 2**40,
    "x": np.arange(5) / 10,
    "text": list("abcdé"),
    "items": [[1], [], [2, 3], [4], [5, 6, 7]],
}


@pytest.mark.parametrize(("last_batch", "rows"), [("partial", None), ("pad", 2)])
def test_a_dataset_keeps_the_types_and_takes_a_new_epoch_each_time(last_batch, rows):
    dataset = Loader(COLUMNS, 2, to="tensorflow", last_batch=last_batch).as_dataset()
    assert dataset.element_spec[0]["x"].shape.as_list() == [rows]
    plain = Loader(COLUMNS, 2, last_batch=last_batch)
    for _ in range(2):
        for (columns, mask), expected in zip(dataset, plain, strict=True):
            assert [columns[name].numpy().tolist() for name in ("id", "x")] == [
                expected[name].tolist() for name in ("id", "x")
            ]
            assert [text.decode() for text in columns["text"].numpy()] == expected["text"].tolist()
            assert columns["items"].to_list() == expected["items"].tolist()
            assert mask.numpy().tolist() == expected.mask.tolist()


def test_a_null_is_named():
    with pytest.raises(InputError, match="Column 'x' has nulls"):
        list(Loader({"x": [1, None]}, 2, to="tensorflow"))


def numbers():
    return Loader({"n": np.arange(23)}, 4, to="tensorflow")


def rows(batches):
    return [number for columns, _ in batches for number in columns["n"].numpy().tolist()]


def rest_after(state):
    resumed = numbers()
    resumed.load_state_dict(state)
    return rows(resumed.as_dataset())


PIPELINES = {
    "plain": lambda dataset: dataset,
    "prefetch": lambda dataset: dataset.prefetch(8),
    "map": lambda dataset: dataset.prefetch(2).map(lambda *batch: batch, num_parallel_calls=2).prefetch(8),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("steps", [2, 5, 6])
def test_a_resume_starts_where_the_loop_was_however_far_the_pipeline_has_read(pipeline, steps):
    loader = numbers()
    taken = rows(islice(PIPELINES[pipeline](loader.as_dataset()), steps))
    assert taken + rest_after(loader.state_dict()) == rows(numbers().as_dataset())


@pytest.mark.parametrize("look", [lambda dataset: next(iter(dataset)), lambda dataset: list(dataset.take(1))])
@pytest.mark.parametrize("position", [0, 8])
def test_a_look_at_the_first_batch_costs_no_rows_however_far_the_pipeline_has_read(look, position):
    loader = numbers()
    loader.load_state_dict(loader.state_dict() | {"position": position})
    look(dataset := loader.as_dataset().prefetch(8))
    assert rows(dataset) == rows(numbers().as_dataset())[position:]


def test_a_pass_that_was_left_early_is_followed_by_the_whole_next_epoch():
    dataset, plain = numbers().as_dataset().prefetch(8), numbers()
    rows(dataset.take(2))
    plain.set_epoch(1)
    assert rows(dataset) == rows(plain.as_dataset())


def in_a_graph(dataset):
    import tensorflow as tf

    iterator, step = iter(dataset), tf.function(lambda iterator: next(iterator))
    return [next(iterator), step(iterator)]


@pytest.mark.parametrize("two_steps", [in_a_graph, lambda dataset: dataset.skip(0).take(2)], ids=["graph", "skip"])
def test_steps_that_cannot_be_counted_must_be_given(two_steps):
    loader = numbers()
    taken = rows(two_steps(loader.as_dataset().prefetch(8)))
    with pytest.raises(InputError, match="could skip rows"):
        loader.state_dict()
    assert taken + rest_after(loader.state_dict(steps=2)) == rows(numbers().as_dataset())
