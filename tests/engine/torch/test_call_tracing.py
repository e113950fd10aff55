"""`export` and `predict` of a model whose `forward` takes its labels too."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rampup
from rampup.engine.torch.labels import Call, label_places
from rampup.engine.torch.temporary_changes import untouched

TOKENS = np.random.default_rng(0).integers(7, size=(12, 4))


class Speller(nn.Module):
    """Without answers it scores the last place only. Each pass in training mode moves a buffer."""

    def __init__(self, returns="both"):
        super().__init__()
        self.table, self.returns = nn.Embedding(7, 7), returns
        self.register_buffer("offset", torch.zeros(()))

    def forward(self, tokens, answers=None, keep=None, weights=None):
        if self.training:
            self.offset += 1
        logits = self.table(tokens) + self.offset
        logits = logits if keep is None else logits * keep[..., None]
        if answers is None:
            return (logits[:, [-1]], None) if self.returns == "both" else logits[:, [-1]]
        if self.returns == "by hand":
            return -logits.log_softmax(-1).gather(2, answers[..., None]).mean((1, 2))
        losses = F.cross_entropy(logits.transpose(1, 2), answers, reduction="none")
        losses = losses if weights is None else losses * weights
        return {"both": (logits, losses.mean()), "scalar": losses.mean(), "by token": losses}[self.returns]


@pytest.mark.parametrize("returns", ["both", "scalar", "by token", "by hand"])
def test_labels_and_their_weights_are_told_from_an_optional_input(returns):
    tokens = torch.as_tensor(TOKENS)
    call = Call((tokens, tokens.flip(1)), {"keep": torch.ones(12, 4), "weights": torch.ones(12, 4)})
    assert label_places(Speller(returns).eval(), call) == [(1,), ("weights",)]


class Conditional(nn.Embedding):
    def forward(self, noise, labels=None):
        return noise if labels is None else noise + super().forward(labels)


def test_classes_that_the_model_is_conditioned_on_stay_an_input():
    assert label_places(Conditional(2, 3), Call((torch.zeros(2, 3),), {"labels": torch.arange(2)})) == []


def test_a_watched_model_is_left_as_it_was():
    model = Speller()
    model.seen, weights = [], model.table.weight.detach().clone()
    with untouched(model), torch.no_grad():
        model(torch.as_tensor(TOKENS))
        model.seen.append(1)
        model.cache = model.table.weight.mul_(2)
        model.eval()
    assert model.offset == 0
    assert model.seen == []
    assert not (hasattr(model, "cache"))
    assert model.training
    assert torch.equal(model.table.weight, weights)


def trained(folder, returns, loss):
    """The workload, and the logits that its trained model gives for `TOKENS`."""
    from safetensors.torch import load_file

    rows = {"tokens": TOKENS, "next": np.roll(TOKENS, -1, 1)}
    workload = rampup.Workload(
        model=lambda: Speller(returns), train=rows, loss=loss, recipe=rampup.Recipe(batch_size=6)
    )
    rampup.train(workload, out=folder, quiet=True)
    weights = load_file(folder / "model.safetensors")
    return workload, (weights["table.weight"][TOKENS[:, -1:]] + weights["offset"]).numpy()


def test_every_format_takes_tokens_and_gives_logits(tmp_path):
    import onnxruntime

    workload, logits = trained(tmp_path, "both", lambda model, batch: model(batch["tokens"], batch["next"])[1])
    assert [port["name"] for port in rampup.export(tmp_path, workload=workload)["inputs"]] == ["tokens"]
    (from_torch,) = torch.export.load(tmp_path / "export/model.pt2").module()(torch.as_tensor(TOKENS))
    assert np.allclose(from_torch.detach(), logits)
    (from_onnx,) = onnxruntime.InferenceSession(tmp_path / "export/model.onnx").run(None, {"tokens": TOKENS})
    assert np.allclose(from_onnx, logits)


@pytest.mark.parametrize("column", ["tokens", "next"])
def test_predict_needs_the_inputs_and_not_the_labels(tmp_path, column):
    def loss(model, batch):
        return model(batch["tokens"].long(), answers=batch["next"].long())

    workload, logits = trained(tmp_path / "run", "scalar", loss)
    pq.write_table(
        pa.table({column: pa.FixedSizeListArray.from_arrays(TOKENS.ravel(), 4)}), new := tmp_path / "new.parquet"
    )
    if column == "next":
        with pytest.raises(rampup.InputError, match="no column 'tokens'"):
            rampup.predict(tmp_path / "run", workload=workload, data=new)
        return
    found = pq.read_table(rampup.predict(tmp_path / "run", workload=workload, data=new)["out"])
    assert np.allclose(found["output"].to_pylist(), logits)
