"""The lines that `rampup recipe` prints, run in each framework on synthetic rows."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import script_toys
import torch
import toys
from safetensors.torch import load_file
from torch.testing import assert_close

import rampup
from rampup.recipe.file import recipe_text
from rampup.tuning.outcome import Outcome

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

WINNER = {"optimizer": "muon", "lr": 0.03, "batch_size": 32, "epochs": 5.5, "warmup": 0.1, "decay": "linear"}
WINNER |= {"cooldown": 0.5, "average": 0.1, "weight_decay": 0.01, "clip_norm": 0.5}


@pytest.fixture
def lines(quick_command, tmp_path, monkeypatch):
    """Runs the lines for a stored search whose winner is given, and gives their names."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(toys.__file__).with_name("formats") / "1/search", search := tmp_path / "search")

    def run(framework, names, own_optimizer=False, **winner):
        stored, recipe = Outcome.read(search / "scale.json"), rampup.Recipe(**WINNER | winner)
        workload = stored.workload.model_copy(update={"own_optimizer": own_optimizer})
        stored.model_copy(update={"verdict": "kept", "winner": recipe, "workload": workload}).write(
            search / "scale.json"
        )
        (search / "recipe.yaml").write_text(recipe_text(recipe, "A winner"))
        done = quick_command("recipe", "search", "--for", framework)
        assert done.returncode == 0, done.stderr
        exec(done.stdout, names)
        return names

    return run


def by_rampup(workload, out):
    return rampup.train(workload, recipe="search/recipe.yaml", out=out, quiet=True)


def groups(model, recipe=None):
    return torch.optim.AdamW([{"params": model[0].parameters()}, {"params": model[4].parameters(), "weight_decay": 0}])


@pytest.mark.parametrize(("optimizer", "own"), [("muon", None), ("soap", groups), ("adamw", groups)])
def test_a_plain_torch_loop_gets_rampups_weights(lines, tmp_path, optimizer, own):
    torch.manual_seed(0)
    model, dataset = script_toys.network(), script_toys.rows(200)
    names = {"model": model, "dataset": dataset, "collate": None, "loss": script_toys.loss}
    lines("torch", names | {"optimizer": own and own(model)}, own_optimizer=bool(own), optimizer=optimizer)
    by_rampup(script_toys.workload_of(dataset, optimizer=own), tmp_path / "run")
    assert_close(model.state_dict(), load_file(tmp_path / "run/model.safetensors"), rtol=0, atol=1e-10)


def test_lightning_reaches_the_winners_quality(lines, tmp_path):
    from lightning_toys import Module

    dataset, valid = script_toys.rows(1000), torch.utils.data.DataLoader(script_toys.rows(1000, 1), 1000)
    module = lines("lightning", {"module": Module("by epoch"), "dataset": dataset, "collate": None}, True)["module"]
    train = torch.utils.data.DataLoader(dataset, 16, shuffle=True)
    workload = rampup.from_lightning(lambda: Module(None), train=train, valid=valid, epochs=1, monitor="val_f1")
    winners = by_rampup(workload, tmp_path / "run")["metrics"]["valid"]["val_f1"]
    assert module.f1(module.net(valid.dataset.tensors[0]), valid.dataset.tensors[1]) > winners - 0.04 > 0.7


def test_the_trainer_reaches_the_winners_quality(lines, tmp_path):
    import trainer_toys

    torch.manual_seed(0)
    trained = lines("trainer", {"trainer": trainer_toys.trainer(count=400)}, True, lr=0.01)["trainer"]
    winners = by_rampup(rampup.from_trainer(lambda: trainer_toys.trainer(count=400)), tmp_path / "run")
    assert trained.state.global_step == winners["steps"]
    assert trained.evaluate()["eval_accuracy"] >= winners["metrics"]["valid"]["accuracy"] - 0.05 > 0.9


@pytest.mark.parametrize("optimizer", ["muon", "own"])
def test_keras_reaches_the_winners_quality(lines, tmp_path, optimizer):
    import keras

    def build():
        return keras.Sequential([keras.Input((6,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(3, "softmax")])

    train, valid = (toys.classes(1000, seed, np.float32) for seed in (0, 1))
    loss = "sparse_categorical_crossentropy"
    keras.utils.set_random_seed(0)
    (model := build()).compile("rmsprop", loss)
    lines("keras", {"model": model, "loss": loss, **train}, optimizer=optimizer, weight_decay=0)
    workload = rampup.from_keras(
        build, loss=loss, metrics=["accuracy"], optimizer="rmsprop", train=train, valid=valid, recipe=rampup.Recipe()
    )
    winners = by_rampup(workload, tmp_path / "run")["metrics"]["valid"]["accuracy"]
    assert (model.predict(valid["x"], verbose=0).argmax(1) == valid["y"]).mean() > winners - 0.04 > 0.7


def test_an_optax_loop_gets_rampups_weights(lines, tmp_path):
    import jax
    import optax

    def build(key):
        return {name: jax.random.normal(key, shape) / 3 for name, shape in {"first": (6, 8), "last": (8, 3)}.items()}

    def loss(params, batch):
        logits = jax.numpy.tanh(batch["x"] @ params["first"]) @ params["last"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])

    data = toys.classes(128, 0, np.float32)
    params = lines("optax", {"params": build(jax.random.key(0)), "data": data, "loss": loss})["params"]
    workload = rampup.Workload(
        model=build,
        train=data,
        loss=lambda params, state, batch, key: (loss(params, batch), state),
        recipe=rampup.Recipe(),
    )
    by_rampup(workload, tmp_path / "run")
    ours = next(each for name, each in load_file(tmp_path / "run/model.safetensors").items() if "first" in name)
    assert np.allclose(params["first"], ours, atol=1e-4)


def test_the_part_of_the_gain_that_needs_the_loop_is_named(lines, quick_command, tmp_path):
    stored = json.loads((tmp_path / "search/scale.json").read_text())
    stored |= {"verdict": "kept", "winner": stored["prototype"] | {"group_by_length": True}}
    stored["workload"]["tunable"] += ["group_by_length"]
    stored["contributions"] = [{"title": "Batches of similar lengths", "basis": "timed", "gain": 1.5}]
    (tmp_path / "search/scale.json").write_text(json.dumps(stored))
    assert "needs rampup's loop: batches of similar lengths (1.50 times)" in quick_command("recipe", "search").stderr


def test_a_search_without_a_winner_gives_no_lines(lines, quick_command, tmp_path):
    stored = json.loads((tmp_path / "search/scale.json").read_text())
    (tmp_path / "search/scale.json").write_text(json.dumps(stored | {"verdict": "worse"}))
    done = quick_command("recipe", "search")
    assert (done.returncode, done.stdout) == (2, "")
