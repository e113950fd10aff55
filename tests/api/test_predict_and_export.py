"""`predict` and `export`."""

import csv
import dataclasses
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import toys

import rampup

pytestmark = pytest.mark.usefixtures("shared_launcher")


def outputs(run, x, **options):
    (model := toys.network(**options).to(run.weights["0.weight"].dtype).eval()).load_state_dict(run.weights)
    return model(torch.as_tensor(x)).detach().numpy()


@pytest.mark.parametrize(("rows", "devices"), [(103, 4), (2, 3)])
def test_every_row_gets_the_models_output_in_order_without_its_label(train, quick_command, tmp_path, rows, devices):
    run, x = train("mlp", valid_rows=9, dropout=0.5), toys.classes(rows, 5)["x"]
    pq.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), 6)}), tmp_path / "new.parquet", 10)
    words = "predict", run.path, "--data=new.parquet", f"--devices={devices}", "--batch-size=25", "--json"
    found = pq.read_table(json.loads(quick_command(*words).stdout)["out"]).to_pydict()
    assert found["row"] == list(range(rows))
    assert np.allclose(found["output"], outputs(run, x), rtol=0, atol=1e-12)
    again = quick_command(*words)
    assert again.returncode == 2
    assert "exists already" in again.stderr


@pytest.mark.slow
def test_jax_predicts_on_two_ranks_and_its_export_answers_alike(train):
    import jax.export

    run = train("jax:mlp", epochs=1)
    found = np.array(pq.read_table(rampup.predict(run.path, devices=2)["out"])["prediction"].to_pylist())
    assert (found.argmax(1) == toys.classes(31, 1)["y"]).mean() == pytest.approx(run["metrics"]["valid"]["accuracy"])
    assert [port["name"] for port in rampup.export(run.path)["inputs"]] == ["x"]
    with jax.enable_x64():
        loaded = jax.export.deserialize(bytearray((run.path / "export/model.jax").read_bytes()))
        assert np.allclose(loaded.call(x=toys.classes(31, 1)["x"])["prediction"], found)
    with pytest.raises(rampup.InputError, match="no exporter for onnx"):
        rampup.export(run.path, formats="onnx", out=run.path / "onnx")


def test_an_object_predicts_in_this_process_and_text_stays_text_in_csv(tmp_path):
    def predict(model, batch):
        return {"note": ["=1+1"] * len(batch["x"]), "many": [[1] * int(y) for y in batch["y"]]}

    workload = dataclasses.replace(toys.mlp(valid_rows=5), predict=predict)
    rampup.train(workload, epochs=1, out=tmp_path / "run")
    with pytest.raises(rampup.InputError, match="from a Workload object"):
        rampup.predict(tmp_path / "run")
    rampup.predict(tmp_path / "run", workload=workload, out=tmp_path / "a.csv")
    rows = list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))
    assert rows[1:] == [[str(n), "'=1+1", str([1] * y)] for n, y in enumerate(workload.valid["y"])]
    with pytest.raises(rampup.InputError, match="the data has changed"):
        rampup.predict(tmp_path / "run", workload=toys.mlp(valid_rows=6))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "run"]


@pytest.fixture
def log(tmp_path):
    """Each user's items, under ids that are no row numbers."""
    rng = np.random.default_rng(0)
    had = {f"u{user:03}": [f"i{item}" for item in rng.permutation(30)[:8]] for user in range(40)}
    lines = (
        f"{user},{item},2024-01-{1 + number % 4:02} 10:{place:02},{len(item)}"
        for number, (user, items) in enumerate(had.items())
        for place, item in enumerate(items)
    )
    (tmp_path / "log.csv").write_text("\n".join(["user,item,time,brand", *lines]))
    return had


@pytest.mark.parametrize(("name", "options"), [("ncf", {"eval_negatives": 5}), ("vae-cf", {"size": "tiny"})])
def test_a_recommender_gives_the_top_unseen_items_under_the_users_own_ids(train, log, tmp_path, name, options):
    run, everything = train(f"={name}", data=tmp_path / "log.csv", epochs=1, **options), {f"i{n}" for n in range(30)}
    found = pq.read_table(rampup.predict(run.path, top_k=25, devices=2)["out"]).to_pylist()
    assert {row["user"]: set(row["items"]) for row in found} == {user: everything - set(log[user]) for user in log}
    assert all(row["scores"] == sorted(row["scores"], reverse=True) for row in found)

    (tmp_path / "some.csv").write_text("age;Customer ID\n5;u007\n6;nobody\n")
    path = rampup.predict(run.path, data=tmp_path / "some.csv", top_k=3, out=tmp_path / "some.jsonl")["out"]
    some = [(row["user"], row["known"], row["items"]) for row in map(json.loads, open(path))]  # noqa: PTH123, SIM115
    assert some == [("u007", True, found[7]["items"][:3]), ("nobody", False, [])]


def test_sessions_of_a_new_log_get_what_the_same_sessions_get_in_the_days(train, log, tmp_path):
    run = train("=sessions", data=tmp_path / "log.csv", epochs=1, width=8)
    in_days = pq.read_table(rampup.predict(run.path, top_k=30)["out"]).to_pylist()
    header, *lines = (tmp_path / "log.csv").read_text().splitlines()
    (tmp_path / "new.csv").write_text("\n".join([header, *lines[24:32][::-1], "other,unheard of,2024-02-01 10:00,1"]))
    path = rampup.predict(run.path, data=tmp_path / "new.csv", top_k=30, devices=2, out=tmp_path / "new")["out"]
    first, second = pq.read_table(path).to_pylist()
    assert first["session"] == "u003"
    assert second["session"] == "other"
    assert len(second["items"]) == 30
    assert set(first["items"]) == {f"i{n}" for n in range(30)} - set(log["u003"])
    assert first["items"] in [row["items"] for row in in_days]
    with pytest.raises(rampup.InputError, match="do not have one entry for each row"):
        rampup.export(run.path)


def test_a_side_feature_that_training_left_out_is_passed_over_in_a_new_log(train, quick_command, log, tmp_path):
    quick_command("data", "prepare", "log.csv", "--sessions", "--out", "days")
    run = train("=sessions", data=tmp_path / "days", epochs=1, width=8, continuous="none", categorical="none")
    assert rampup.predict(run.path, data=tmp_path / "log.csv")["rows"] == len(log)


def test_each_exported_form_answers_as_the_model_does_at_any_batch_size(train, quick_command, tmp_path):
    import onnxruntime

    run = train("mlp", double=False, normed=True, dropout=0.5)
    done = quick_command("export", run.path, "--out", "served")
    assert "input   x       float32  batch x 6" in done.stdout, done.stderr
    for rows in (1, 300):
        expected = outputs(run, x := toys.classes(rows, 3, np.float32)["x"], normed=True)
        for path in ("model.onnx", "triton/toys/1/model.onnx"):
            (found,) = onnxruntime.InferenceSession(tmp_path / "served" / path).run(None, {"x": x})
            assert np.allclose(found, expected, atol=1e-5)
        (found,) = torch.export.load(tmp_path / "served/model.pt2").module()(torch.from_numpy(x))
        assert np.allclose(found.detach(), expected)
    config = (tmp_path / "served/triton/toys/config.pbtxt").read_text()
    assert 'name: "toys"' in config
    assert '{ name: "output" data_type: TYPE_FP32 dims: [3] }' in config


class Fickle(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Noisy(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


@pytest.mark.parametrize(("kind", "message"), [(Fickle, "cannot trace the model"), (Noisy, "differs from the trained")])
def test_a_model_that_cannot_be_exported_says_why_and_leaves_nothing(tmp_path, kind, message):
    workload = dataclasses.replace(toys.mlp(double=False), model=lambda: kind(6, 3))
    rampup.train(workload, epochs=1, out=tmp_path)
    with pytest.raises((rampup.InputError, rampup.RunError), match=message):
        rampup.export(tmp_path, formats=["torch"], workload=workload)
    assert not list(tmp_path.glob("*export*"))
