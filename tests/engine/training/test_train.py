import copy
import dataclasses
import json

import pytest
import torch
import toys
from marks import slow
from torch.testing import assert_close

import rampup
from rampup import InputError


def test_a_run_leaves_its_best_weights_and_their_scores(train):
    run = train("improvable", lr=0.3, batch_size=200)
    curve = [event["quality"] for event in run.events("valid")]
    assert len(curve) == 6
    assert run["metrics"]["valid"]["accuracy"] == max(curve)
    (model := toys.network()).load_state_dict(run.weights)
    rows = {name: torch.as_tensor(column) for name, column in toys.improvable().test.items()}
    assert run["metrics"]["test"]["accuracy"] == toys.accuracy(model, rows)["accuracy"].double().mean()
    assert run["samples_per_second"] == pytest.approx(36_000 / run["train_seconds"])


def test_init_from_starts_where_another_run_ended(train):
    first = train("mlp")
    assert_close(train("mlp", seed=1, lr=1e-12, init_from=first.path).weights, first.weights)
    with pytest.raises(InputError, match="do not fit this model"):
        train("mlp", normed=True, init_from=first.path)


@pytest.mark.parametrize(("name", "settings"), [("mlp", {"noise": 0.1}), ("tables", {"sparse": True, "fused": True})])
def test_a_resume_mid_epoch_on_other_devices_ends_with_the_unbroken_weights(train, tmp_path, name, settings):
    settings = {**settings, "warmup": 0.2, "decay": "linear"}
    train(name, out=tmp_path / "run", devices=3, max_steps=7, **settings)
    resumed = train(name, out=tmp_path / "run", devices=2, **settings)
    assert resumed["resumed_from_step"] == 7
    assert_close(resumed.weights, train(name, **settings).weights, rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", slow("SIGUSR2")])
def test_a_signal_to_one_rank_saves_one_checkpoint_for_all(train, tmp_path, name):
    settings = {"out": tmp_path / "run", "trouble": name, "mark": tmp_path / "once", "epochs": 40}
    assert train("troubled", devices=2, **settings)["status"] == "interrupted"
    assert len(list(tmp_path.glob("run/checkpoints/*"))) == 1
    assert_close(train("troubled", **settings).weights, train("mlp", epochs=40).weights, rtol=0, atol=1e-9)


def test_dropout_differs_between_ranks_and_a_resume_continues_it(train, tmp_path):
    logs = [tmp_path / name for name in ("whole", "broken")]
    for log in logs:
        log.mkdir()
    whole = train("dropout_masks", log=logs[0], devices=2, epochs=2)
    train("dropout_masks", out=tmp_path / "run", log=logs[1], devices=2, epochs=2, max_steps=3)
    resumed = train("dropout_masks", out=tmp_path / "run", log=logs[1], devices=2, epochs=2)
    first, second = ([line.split() for line in (logs[0] / rank).read_text().splitlines()] for rank in "01")
    assert first[0][0] == second[0][0]
    assert len({mask for _, mask in first + second}) == 20
    assert all((logs[0] / rank).read_text() == (logs[1] / rank).read_text() for rank in "01")
    assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_an_overflow_on_one_rank_makes_all_skip_that_step(train):
    run = train("overflowing", precision="fp16", devices=2)
    assert run["status"] == "completed"
    assert run["steps"] == 50
    assert run["skipped_steps"] == 1
    assert all(weight.isfinite().all() for weight in run.weights.values())


def test_endless_overflow_fails_early(train):
    run = train("overflowing", always=True, precision="fp16", devices=2, epochs=1000)
    assert run["status"] == "diverged"
    assert run["steps"] == 32
    assert run["metrics"] == {}
    assert not (run.path / "model.safetensors").exists()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close_to_full(train, precision):
    full, half = (train("mlp", double=False, optimizer="sgd", precision=each).weights for each in ("fp32", precision))
    assert_close(half, full, rtol=0, atol=0.01)
    assert not torch.equal(half["0.weight"], full["0.weight"])


def test_a_loss_that_is_not_finite_ends_the_run(train):
    run = train("one_step", lr=1e6, epochs=500)
    assert run["status"] == "diverged"
    assert "Lower --lr" in run["message"]


def test_a_collapsed_loss_with_stalled_validation_is_pointed_out(train):
    assert "overfitting, or label leakage" in train("leaking", epochs=40)["warnings"][0]
    assert train("improvable", batch_size=200)["warnings"] == []


def test_a_stalled_validation_is_pointed_out_while_the_run_goes_on_and_patience_ends_it(train):
    options = {"random_labels": True, "batch_size": 500, "lr": 0.05, "epochs": 30}
    assert any("has not improved since" in note["text"] for note in train("improvable", **options).events("note"))
    stopped = train("improvable", **options, patience=2)
    qualities = [point["quality"] for point in stopped["curve"]]
    assert stopped["stopped_by"] == "patience"
    assert qualities.index(max(qualities)) == len(qualities) - 3


@pytest.mark.parametrize(
    ("name", "options", "warning"),
    [
        ("mlp", {"optimizer": "sgd", "lr": 300}, "the run is diverging"),
        ("mlp", {"form": "no_tokens"}, "a weight of 0 in every step"),
        ("one_step", {"epochs": 2}, "nothing left to learn"),
    ],
)
def test_a_loss_that_diverges_or_is_zero_is_explained(train, name, options, warning):
    assert warning in train(name, **options)["warnings"][0]


def test_compiling_gives_the_eager_weights(train):
    assert_close(train("mlp", rows=100, compile=True).weights, train("mlp", rows=100).weights)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"form": "matrix"}, r"shape \(11, 3\) for a batch of 11 rows"),
        ({"form": "detached"}, "no gradient"),
        ({"form": "sum", "devices": 2}, "adds up the rows"),
        ({"form": "sum", "micro_batch_size": 8}, "adds up the rows"),
        ({"normed": True, "micro_batch_size": 8}, "batch_norm=local"),
        ({"optimizer": "own"}, "needs a workload with optimizer="),
        ({"precision": "tf32"}, "does not support precision tf32"),
        ({"cuda_graphs": True}, "needs a CUDA GPU"),
        ({"target": 0.5}, "no valid= rows"),
    ],
)
def test_a_mistake_is_found_before_the_first_step(train, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train("mlp", **settings)
    assert list(tmp_path.iterdir()) == []


def in_process(tmp_path, workload, **changes):
    return rampup.train(workload, out=tmp_path / "run", quiet=True, **changes)


def test_scaling_multiplies_each_of_the_users_groups_and_keeps_the_users_schedule(tmp_path):
    built = []

    def optimizer(model, recipe):
        groups = [{"params": model[0].parameters(), "lr": 0.002}, {"params": model[4].parameters()}]
        built.append(torch.optim.RMSprop(groups, lr=recipe.lr))
        return built[0]

    workload = dataclasses.replace(
        toys.mlp(), optimizer=optimizer, schedule=lambda progress: 1 if progress < 0.5 else 0.1
    )
    in_process(tmp_path, workload, batch_size=192, lr_scaling="linear")
    assert [group["lr"] for group in built[0].param_groups] == pytest.approx([0.0008, 0.004])


def test_the_result_in_python_is_the_one_on_disk(tmp_path):
    result = in_process(tmp_path, toys.mlp())
    assert result == json.loads((tmp_path / "run/result.json").read_text()) | {"out": str(tmp_path / "run")}


def test_a_recipe_file_can_scale_the_rate(tmp_path):
    (tmp_path / "recipe.yaml").write_text("batch_size: 96\nlr_scaling: linear\n")
    assert rampup.Recipe(**in_process(tmp_path, toys.mlp(), recipe=tmp_path / "recipe.yaml")["recipe"]).peak_lr == 0.02


def test_test_rows_are_tried_before_training_and_weights_are_saved_before_they_are_scored(tmp_path):
    with pytest.raises(InputError, match=r"rows of test.*KeyError: 'y'"):
        in_process(tmp_path, dataclasses.replace(toys.mlp(), test={"x": toys.classes(9, 0)["x"]}))

    def fails_on_a_whole_batch(model, batch):
        return {"fragile": batch["y"] * (1 // (len(batch["y"]) < 20))}

    with pytest.raises(rampup.RunError, match="ZeroDivisionError"):
        in_process(tmp_path, dataclasses.replace(toys.mlp(valid_rows=40), final_metrics=fails_on_a_whole_batch))
    assert (tmp_path / "run/model.safetensors").exists()


def test_a_model_that_an_earlier_run_has_used_is_refused(tmp_path):
    shared = toys.network().double()
    workload = dataclasses.replace(toys.mlp(), model=lambda: shared)
    in_process(tmp_path / "first", workload)
    with pytest.raises(InputError, match="an earlier run has used"):
        in_process(tmp_path / "second", workload)
    in_process(tmp_path / "third", dataclasses.replace(workload, model=lambda: copy.deepcopy(shared)))


def test_a_resume_to_fewer_steps_than_were_taken_is_refused(train, tmp_path):
    train("mlp", out=tmp_path / "run", max_steps=7)
    with pytest.raises(InputError, match="taken 7 steps already"):
        train("mlp", out=tmp_path / "run", max_steps=3)


def test_a_run_that_is_stopped_on_its_last_allowed_step_can_be_finished(train, tmp_path):
    options = {"trouble": "SIGUSR1", "mark": tmp_path / "mark", "max_steps": 19, "out": tmp_path / "run"}
    train("troubled", **options)
    (tmp_path / "run/result.json").unlink()
    assert train("troubled", **options)["stopped_by"] == "max_steps"


def test_a_pooled_metric_takes_columns_that_each_batch_pads_to_its_own_width(tmp_path):
    def metrics(model, batch):
        padded = batch[:, None].expand(-1, len(batch))
        return {"total": rampup.Pooled(lambda rows: sum(row[0] for row in rows), padded)}

    workload = dataclasses.replace(numbers(), valid=range(10), metrics=metrics)
    assert rampup.train(workload, out=tmp_path)["metrics"]["valid"]["total"] == 45


def test_a_growing_batch_is_refused_under_the_workloads_own_schedule(tmp_path):
    with pytest.raises(InputError, match="grow_batch follows"):
        rampup.train(dataclasses.replace(numbers(), schedule=abs), grow_batch=2, decay="linear", out=tmp_path)


def numbers():
    return rampup.Workload(
        model=lambda: torch.nn.Linear(1, 1),
        train=range(8),
        loss=lambda model, batch: model(batch[:, None].float())[:, 0] ** 2,
        recipe=rampup.Recipe(batch_size=4, epochs=1),
    )
