"""The expected values come from Keras's own `fit` and `evaluate`, on one batch of synthetic rows."""

import numpy as np
import pytest
import toys
from safetensors.numpy import load_file

import rampup

ROWS = toys.classes(48, 0, np.float32)
ROWS |= {"odd": ROWS["y"] % 2, "size": ROWS["x"][:, :1] ** 2, "weight": np.linspace(0.1, 2, 48, dtype=np.float32)}


@pytest.fixture
def keras():
    import keras

    return keras


def both(keras, build, tmp_path, fit, **arguments):
    """Gives Keras's model after four steps, once rampup's has been found equal, and rampup's result."""
    workload = rampup.from_keras(build, train=ROWS, recipe=rampup.Recipe(batch_size=48, epochs=4), **arguments)
    result = rampup.train(workload, out=tmp_path, quiet=True)
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    (model := build()).fit(ROWS["x"], batch_size=48, epochs=4, verbose=0, **fit)
    ours = load_file(tmp_path / "model.safetensors")
    for variable in model.weights:
        assert np.allclose(ours[f"variables.{variable.path}"], variable.numpy(), rtol=0, atol=2e-6), variable.path
    return model, result


OPTIMIZERS = {
    "adam": lambda optimizers: optimizers.Adam(0.01, epsilon=1e-3),
    "adamw": lambda optimizers: optimizers.AdamW(optimizers.schedules.CosineDecay(0.02, 4), weight_decay=0.1),
    "sgd": lambda optimizers: optimizers.SGD(0.1, 0.9, nesterov=True),
    "own": lambda optimizers: optimizers.RMSprop(0.01, clipnorm=0.1),
}


def classifier(keras, kind):
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, "softmax")])
    model.compile(OPTIMIZERS[kind](keras.optimizers), "sparse_categorical_crossentropy")
    return model


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_compiled_optimizer_and_class_weights_train_as_in_fit(keras, tmp_path, kind):
    weights = {0: 1.0, 1: 5.0, 2: 0.5}
    fit = {"y": ROWS["y"], "class_weight": weights}
    _, result = both(keras, lambda: classifier(keras, kind), tmp_path, fit, class_weight=weights)
    assert result["recipe"]["optimizer"] == kind


@pytest.mark.parametrize("kind", ["adam", "own"])
def test_a_resume_continues_the_optimizer(keras, tmp_path, kind):
    workload = rampup.from_keras(lambda: classifier(keras, kind), train=ROWS, recipe=rampup.Recipe(epochs=4))
    for out, more in (("a", {"max_steps": 2}), ("a", {"resume": True}), ("b", {})):
        rampup.train(workload, out=tmp_path / out, quiet=True, **more)
    resumed, unbroken = (load_file(tmp_path / out / "model.safetensors") for out in "ab")
    assert all(np.array_equal(resumed[name], unbroken[name]) for name in unbroken)


def test_several_outputs_with_sample_weights_and_metric_objects_are_as_in_fit_and_evaluate(keras, tmp_path):
    def build():
        hidden = keras.layers.Dense(4, "tanh")(inputs := keras.Input((6,)))
        outputs = [keras.layers.Dense(1, "sigmoid", name="odd")(hidden), keras.layers.Dense(1, name="size")(hidden)]
        (model := keras.Model(inputs, outputs)).compile(
            "sgd",
            {"odd": "binary_crossentropy", "size": "mse"},
            loss_weights={"odd": 1.0, "size": 0.3},
            metrics={"odd": [keras.metrics.AUC(name="auc"), "accuracy"]},
            weighted_metrics={"size": ["mae"]},
        )
        return model

    fit = {"y": [ROWS["odd"], ROWS["size"]], "sample_weight": [ROWS["weight"]] * 2}
    model, result = both(keras, build, tmp_path, fit, sample_weight="weight", test=ROWS, eval_batch_size=20)
    expected = model.evaluate(ROWS["x"], **fit, verbose=0, return_dict=True)
    assert list(result["metrics"]["test"]) == ["odd_auc", "odd_accuracy", "size_mae"]
    assert result["metrics"]["test"] == pytest.approx(
        {name: expected[name] for name in result["metrics"]["test"]}, 1e-4
    )


def test_a_recipe_that_states_a_rate_goes_before_the_compiled_optimizer(keras):
    workload = rampup.from_keras(lambda: classifier(keras, "own"), train=ROWS, recipe=rampup.Recipe(lr=0.5))
    assert workload.optimizer is None


def test_a_models_own_train_step_is_refused_by_name():
    import keras

    class Own(keras.Sequential):
        def train_step(self, data):
            return super().train_step((2 * data[0], data[1]))

    with pytest.raises(rampup.InputError, match="train_step"):
        rampup.from_keras(lambda: Own([keras.Input((6,)), keras.layers.Dense(1)]), loss="mse")
