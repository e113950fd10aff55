import json

import pytest
import torch
import toys
from torch.testing import assert_close

import rampup
from rampup.adapters.keras import keras_on_torch


def test_regularisation_and_the_training_flag_are_honoured(train):
    """At zero inputs only the penalty moves the kernel, by 2 x 0.1 x 0.5 of itself."""
    result = train("in_keras", case="penalty")
    assert_close(result.weights["variables.sequential/dense/kernel"], torch.full((6, 1), 0.9))
    assert result["metrics"]["valid"]["output"] == pytest.approx(6 * 0.9)  # With dropout on it would differ.


@pytest.mark.slow
def test_check_sees_through_dropout_and_batch_norm(quick_command, toys_file):
    done = quick_command("check", f"{toys_file}:in_keras", "--set", "case=noisy", "--json")
    assert json.loads(done.stdout)["status"] == "passed", done.stderr


@pytest.mark.slow
def test_batch_norm_sees_the_rows_of_all_ranks(train):
    many, one = (train("in_keras", case="normed", devices=devices) for devices in (2, 1))
    assert_close(many.weights, one.weights, rtol=0, atol=1e-5)


def test_batch_norm_refuses_micro_batches(train):
    with pytest.raises(rampup.InputError, match="batch_norm=local"):
        train("in_keras", case="normed", micro_batch_size=8)


def test_a_resume_continues_dropout_and_batch_statistics(train, tmp_path):
    train("in_keras", case="noisy", out=tmp_path / "run", max_steps=3)
    resumed, unbroken = train("in_keras", case="noisy", out=tmp_path / "run"), train("in_keras", case="noisy")
    assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)
    assert resumed.weights["variables.sequential/batch_normalization/moving_mean"].any()


def test_masked_values_count_as_they_do_in_keras():
    import keras

    def build():
        layers = [keras.layers.Embedding(5, 4, mask_zero=True), keras.layers.Dense(5, "softmax")]
        return keras.Sequential([keras.Input((3,), dtype="int64"), *layers])

    rows = {"x": torch.tensor([[1, 2, 0], [3, 0, 0]]), "y": torch.tensor([[2, 3, 0], [4, 0, 0]])}
    loss = "sparse_categorical_crossentropy"
    workload = rampup.from_keras(build, loss=loss, metrics=["accuracy"], train=rows, recipe=rampup.Recipe())
    (module := workload.model()).keras.compile(loss=loss, weighted_metrics=["accuracy"])
    ours = [
        (total.sum() / count.sum()).item()
        for total, count in (workload.loss(module, rows), workload.metrics(module, rows)["accuracy"])
    ]
    assert ours == pytest.approx(module.keras.evaluate(rows["x"], rows["y"], verbose=0), rel=1e-5)


@pytest.mark.parametrize(("metrics", "direction"), [(["mae"], -1), (["accuracy", "mse"], 1)])
def test_an_error_as_the_first_metric_is_minimised(metrics, direction):
    workload = rampup.from_keras(list, loss="mse", metrics=metrics, train=range(1), recipe=rampup.Recipe())
    assert workload.direction_of(metrics[0]) == direction


def test_a_model_computes_where_its_weights_are_whatever_device_keras_prefers():
    keras = keras_on_torch()
    workload = toys.in_keras("normed")
    module, batch = workload.model(), {name: torch.as_tensor(rows[:4]) for name, rows in workload.train.items()}
    module._apply(torch.clone)  # as a move to another device does
    with keras.device("meta"):
        assert workload.loss(module, batch).is_cpu
    assert all(buffer.std() > 0 for buffer in module.buffers())  # Keras has moved the statistics that torch holds.
