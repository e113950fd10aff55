"""Scalar losses and metrics: split over parts of a batch they give the whole batch's result, or are refused."""

import copy
import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rampup
from rampup.engine.scalars import Parts
from rampup.engine.torch.scalar_tracing.watch import Watch

CLASS_WEIGHTS = torch.tensor([1.0, 0.0, 20.0], dtype=torch.float64)
EXACT = {"rtol": 1e-9, "atol": 1e-12}


def table(rows, seed=0):
    """`y` has a rare class 2, `tokens` has ignored places, and `keep` is true in few rows."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 4, generator=generator, dtype=torch.float64)
    keep = torch.rand(rows, generator=generator) < 0.3
    keep[0] = True
    y = (x[:, 0] > 0).long() + (x[:, 0] > 1.2)
    y[0] = 2
    tokens = torch.randint(3, (rows, 2), generator=generator).masked_fill(~keep[:, None], -100)
    tokens[1::2, 1] = -100
    return {"x": x, "y": y, "keep": keep, "tokens": tokens, "target": x[:, :3].sin()}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()


def each_row(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


def errors(model, batch):
    return (model(batch["x"]) - batch["target"]) ** 2


def penalty(model):
    return 0.01 * sum(weight.pow(2).sum() for weight in model.parameters())


def over_tokens(model, batch, **options):
    logits = torch.stack([model(batch["x"]), model(-batch["x"])], dim=1)
    return F.cross_entropy(logits.view(-1, 3), batch["tokens"].view(-1), **options)


def accumulated(model, batch):
    loss = torch.zeros((), dtype=torch.float64)
    loss += each_row(model, batch).mean()
    loss += errors(model, batch).mean()
    loss /= 2
    return loss


def skipping_empty(model, batch):
    return each_row(model, batch)[batch["keep"]].mean() if batch["keep"].any() else torch.tensor(0.0)


def over_selection(model, batch):
    chosen = errors(model, batch)[batch["keep"]]
    return chosen.sum() / len(chosen)


def alignment(model, batch):
    steps = torch.stack([model(batch["x"] * scale) for scale in (1, 2, 3)]).log_softmax(-1)
    lengths = torch.ones_like(batch["y"])
    return F.ctc_loss(steps, batch["y"].clamp(min=1)[:, None].repeat(1, 2), 3 * lengths, lengths + batch["keep"])


def gradient_penalty(model, batch):
    x = batch["x"].clone().requires_grad_()
    (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slopes.norm(dim=1).mean() + each_row(model, batch).mean()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


ADDABLE = {
    "mean": lambda m, b: each_row(m, b).mean(),
    "shape (1,)": lambda m, b: each_row(m, b).mean(0, keepdim=True),
    "class weights": lambda m, b: nn.CrossEntropyLoss(CLASS_WEIGHTS)(m(b["x"]), b["y"]),
    "smoothed class weights": lambda m, b: F.cross_entropy(m(b["x"]), b["y"], CLASS_WEIGHTS, label_smoothing=0.1),
    "probabilities": lambda m, b: F.cross_entropy(m(b["x"]), b["target"].softmax(1), CLASS_WEIGHTS),
    "nll": lambda m, b: F.nll_loss(m(b["x"]).log_softmax(1), b["y"], CLASS_WEIGHTS, ignore_index=0),
    "tokens": over_tokens,
    "smoothed tokens": partial(over_tokens, label_smoothing=0.2),
    "tokens and a penalty": lambda m, b: over_tokens(m, b) + penalty(m),
    "a penalty over a fixed number": lambda m, b: (each_row(m, b).mean() + penalty(m) / 3) / 2,
    "logged, with a fixed table": lambda m, b: (b["y"].tolist(), (each_row(m, b) * CLASS_WEIGHTS[b["y"]]).mean())[1],
    "selection": lambda m, b: each_row(m, b)[b["keep"]].mean(),
    "mse of a selection": lambda m, b: F.mse_loss(m(b["x"])[b["keep"]], b["target"][b["keep"]]),
    "weighted l1": lambda m, b: F.l1_loss(m(b["x"]), b["target"], weight=b["target"].abs()),
    "batchmean": lambda m, b: F.kl_div(m(b["x"]).log_softmax(1), b["target"].softmax(1), reduction="batchmean"),
    "margin": lambda m, b: F.multi_margin_loss(m(b["x"]), b["y"]),
    "ctc": alignment,
    "sum / len": lambda m, b: 0.5 * errors(m, b).sum() / len(b["y"]),
    "sum / (2 len)": lambda m, b: errors(m, b).sum() / (2 * b["x"].shape[0]),
    "sum / numel": lambda m, b: F.mse_loss(m(b["x"]), b["target"], reduction="sum") / b["target"].numel(),
    "sum / len of a selection": over_selection,
    "sum / count": lambda m, b: (each_row(m, b) * b["keep"]).sum() / b["keep"].sum(),
    "sum / clamped count": lambda m, b: each_row(m, b).sum() / b["keep"].sum().clamp(min=1),
    "sum / (count + epsilon)": lambda m, b: (each_row(m, b) * b["keep"]).sum() / (b["keep"].double().sum() + 1e-6),
    "sum / max(item, 1)": lambda m, b: (each_row(m, b) * b["keep"]).sum() / max(b["keep"].sum().item(), 1),
    "rows last": lambda m, b: errors(m, b).T.sum(0).sqrt().mean(),
    "mean over rows first": lambda m, b: errors(m, b).mean(0).sum(),
    "two means": lambda m, b: each_row(m, b).mean() + 0.1 * F.mse_loss(m(b["x"]), b["target"]) - 1,
    "stacked means": lambda m, b: torch.stack([each_row(m, b).mean(), errors(m, b).mean()]).mean(),
    "learned factor": lambda m, b: each_row(m, b).mean() * m[0].bias[0].exp() - m[0].bias[0],
    "divided by its own value": lambda m, b: (loss := each_row(m, b).mean()) / loss.item(),
    "gradient penalty": gradient_penalty,
    "in place": accumulated,
    "zero if empty": skipping_empty,
    "zero times a sum": lambda m, b: each_row(m, b).mean() + 0 * m(b["x"]).sum(),
    "checkpointed": lambda m, b: checkpoint(lambda: 2 * over_tokens(m, b), use_reentrant=False),
    "own gradient": lambda m, b: Reversed.apply(each_row(m, b).mean()),
}


def counted_by_numpy(batch):
    return torch.from_numpy(1 / (1 + np.bincount(batch["y"].numpy(), minlength=3)))


NOT_ADDABLE = {
    "weights from NumPy": lambda m, b: F.cross_entropy(m(b["x"]), b["y"], counted_by_numpy(b)),
    "a table from NumPy": lambda m, b: (each_row(m, b) * counted_by_numpy(b)[b["y"]]).mean(),
    "chosen by a count": lambda m, b: (each_row(m, b) * torch.where(b["keep"], 1.0 + int(b["y"].sum()), 1.0)).mean(),
    "sum": lambda m, b: each_row(m, b).sum(),
    "noisy sum": lambda m, b: F.cross_entropy(m(b["x"] + torch.randn_like(b["x"])), b["y"], reduction="sum"),
    "mean and sum": lambda m, b: each_row(m, b).mean() + 1e-9 * errors(m, b).sum(),
    "sum of noise": lambda m, b: each_row(m, b).mean() + m(torch.randn(len(b["x"]), 4).double()).sum(),
    "root": lambda m, b: errors(m, b).mean().sqrt(),
    "max": lambda m, b: each_row(m, b).max(),
    "product": lambda m, b: each_row(m, b).mean() * errors(m, b).mean(),
    "dice": lambda m, b: 1 - (m(b["x"]).sigmoid() * b["target"]).sum() / m(b["x"]).sigmoid().sum(),
    "smoothed count": lambda m, b: each_row(m, b).sum() / (b["keep"].sum() + 1),
    "sum over rows first": lambda m, b: errors(m, b).sum(0).mean(),
    "sum over moved rows": lambda m, b: errors(m, b).T.sum(1).mean(),
    "root of columns": lambda m, b: errors(m, b).mean(0).sqrt().mean(),
    "hardest rows": lambda m, b: each_row(m, b).topk(2).values.mean(),
    "first rows": lambda m, b: each_row(m, b).sort().values[:2].mean(),
    "centred": lambda m, b: (each_row(m, b) - each_row(m, b).mean()).pow(2).mean(),
    "contrastive": lambda m, b: F.cross_entropy(m(b["x"]) @ b["target"].T, torch.arange(len(b["y"]))),
    "pairs": lambda m, b: (each_row(m, b)[:, None] - b["x"][:, 0]).abs().mean(),
    "weights from the batch": lambda m, b: F.cross_entropy(m(b["x"]), b["y"], 1 + b["y"].bincount(None, 3).double()),
    "rows scaled by a count": lambda m, b: (each_row(m, b) * (1 / (1 + int(b["y"].sum())))).mean(),
    "rows and some rows": lambda m, b: each_row(m, b).mean() + errors(m, b)[b["keep"]].mean(),
    "by its own root": lambda m, b: (loss := each_row(m, b).mean()) / float(loss.detach()) ** 0.5,
}


def in_parts(loss, model, batch, cuts):
    """The scalar of each part, as the engine gets it."""
    scalars = []
    for start, stop in itertools.pairwise([0, *sorted(cuts), len(batch["y"])]):
        part = {name: column[start:stop] for name, column in batch.items()}
        watch = Watch(part, stop - start, rows_first=True)
        scalars.append(watch.scalar(watch.run(loss, model, part)))
    return scalars


def flaw_of(scalars):
    return next(filter(None, map(Parts().flaw_of, scalars)), None)


def value_and_gradients(value, model):
    return value.reshape(()), torch.autograd.grad(value, list(model.parameters()))


def assert_parts_give_the_whole(loss, batch, cuts, model=None):
    model = model or network()
    scalars = in_parts(loss, model, batch, cuts)
    assert flaw_of(scalars) is None
    weight = scalars[0].guard.divisor(sum(float(each.weight) for each in scalars))
    joined = sum(each.total for each in scalars) / weight
    assert_close(value_and_gradients(joined, model), value_and_gradients(loss(model, batch), model), **EXACT)


@pytest.mark.parametrize("name", ADDABLE)
def test_parts_of_every_small_size_give_the_whole_batchs_loss_and_gradient(name):
    assert_parts_give_the_whole(ADDABLE[name], table(21), cuts=[1, 3, 6, 10, 15])


@given(st.sampled_from(list(ADDABLE)), st.sets(st.integers(1, 15), min_size=1, max_size=5), st.integers(0, 99))
def test_any_cuts_give_the_whole_batchs_loss_and_gradient(name, cuts, seed):
    assert_parts_give_the_whole(ADDABLE[name], table(16, seed), cuts)


@pytest.mark.parametrize("rows", [3, 4, 5])  # as many as the outputs, the inputs and the hidden units
@pytest.mark.parametrize("name", NOT_ADDABLE)
def test_a_loss_that_does_not_add_up_is_noticed_whatever_the_sizes(name, rows):
    assert flaw_of(in_parts(NOT_ADDABLE[name], network(), table(4 * rows), range(rows, 4 * rows, rows)))


def test_a_mean_times_the_rows_is_noticed_in_a_shorter_part():
    scalars = in_parts(lambda m, b: each_row(m, b).mean() * len(b["y"]), network(), table(7), cuts=[4])
    assert "changes with the batch's size" in flaw_of(scalars)


class Sequences(nn.Module):
    """Moves the rows off the first axis, and has as many steps, layers and features as a part has rows."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(3, 2)
        self.attend = nn.TransformerEncoderLayer(2, 1, 2, dropout=0)
        self.recur = nn.LSTM(2, 2, num_layers=2, batch_first=True)

    def forward(self, tokens):
        steps = self.attend(self.embed(tokens.clamp(min=0)).transpose(0, 1))
        lengths = 1 + (tokens[:, 1] >= 0)
        packed = nn.utils.rnn.pack_padded_sequence(steps.transpose(0, 1), lengths, True, enforce_sorted=False)
        _, (state, _) = self.recur(packed)
        return state[-1] + steps.mean(0) + steps[-1]


@pytest.mark.parametrize("cuts", [[2, 4, 6], [1, 4]])
def test_a_mean_over_steps_is_not_taken_for_one_over_rows(cuts):
    def loss(model, batch):
        return F.cross_entropy(model(batch["tokens"]), batch["y"] % 2)

    assert_parts_give_the_whole(loss, table(8), cuts, Sequences().double())


def by_rank(model, batch):
    """Its second mean is over more elements on the second rank."""
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    return each_row(model, batch).mean() + errors(model, batch)[:, : 1 + rank].mean()


def workload(loss="mean", rows=24, **members):
    return rampup.Workload(
        model=network,
        train=table(rows),
        loss=(ADDABLE | NOT_ADDABLE | {"by rank": by_rank}).get(loss, loss),
        recipe=rampup.Recipe(optimizer="sgd", lr=0.1, momentum=0, batch_size=rows, epochs=3),
        **members,
    )


def plain_weights(loss, rows=24):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss(model, table(rows)).backward()
        optimizer.step()
    return model.state_dict()


@pytest.fixture
def run(tmp_path):
    def trained(workload, **changes):
        result = rampup.train(workload, out=tmp_path / "run", quiet=True, **changes)
        return result | {"weights": load_file(tmp_path / "run/model.safetensors")}

    return trained


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("class weights", {"micro_batch_size": 5}),
        ("zero if empty", {"micro_batch_size": 2}),
        ("shape (1,)", {"micro_batch_size": 1}),
        ("sum / (count + epsilon)", {"micro_batch_size": 7}),
        ("weighted l1", {"micro_batch_size": 7, "fused": True}),
        ("tokens", {"micro_batch_size": 7, "compile": True}),
    ],
)
def test_micro_batches_train_the_plain_loops_weights(run, name, changes):
    assert_close(run(workload(name), **changes)["weights"], plain_weights(ADDABLE[name]), **EXACT)


@pytest.mark.parametrize("strategy", ["ddp", "dp", "fsdp"])
def test_two_devices_train_the_plain_loops_weights(train, strategy):
    trained = train(f"={__file__}:workload", loss="tokens", devices=2, micro_batch_size=5, strategy=strategy)
    assert_close(trained.weights, plain_weights(over_tokens), **EXACT)


def test_means_whose_proportion_differs_only_between_ranks_are_refused(train):
    with pytest.raises(rampup.InputError, match="adds up means over different things"):
        train(f"={__file__}:workload", loss="by rank", devices=2, epochs=1)


@pytest.mark.parametrize("changes", [{}, {"micro_batch_size": 24}])
@pytest.mark.parametrize("name", ["sum", "root", "shape (1,)"])
def test_unsplit_any_scalar_trains_the_plain_loops_weights(run, name, changes):
    assert_close(run(workload(name), **changes)["weights"], plain_weights((ADDABLE | NOT_ADDABLE)[name]), **EXACT)


@pytest.mark.parametrize(("loss", "changes"), [(ADDABLE["mean"], {}), (each_row, {"micro_batch_size": 8})])
def test_only_a_scalar_that_is_split_stays_watched(run, loss, changes):
    modes = []

    def noting(model, batch):
        modes.append(torch.overrides.has_torch_function((batch["x"],)))
        return loss(model, batch)

    run(workload(noting), **changes)
    assert modes[-2:] == [False, False]


def noisy(model, batch):
    return (each_row(model, batch) * torch.rand(len(batch["y"]))).mean()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("noisy sum", r'adds up the rows in cross_entropy\(reduction="sum"\).*one value per row'),
        (lambda m, b: each_row(m, b).mean() + 1e-6 * penalty(m) / len(b["y"]), "changes with the batch's size"),
        (lambda m, b: (each_row(m, b).sum() + 1e-6 * penalty(m)) / len(b["y"]), "changes with the batch's size"),
        ("root", "applies sqrt to what mean has reduced"),
        (lambda m, b: noisy(m, b) * len(b["y"]), "changes with the batch's size"),
        (lambda m, b: (each_row(m, b) * torch.rand(len(b["y"]))).sum() / 4, "divide by their number|batch's size"),
    ],
)
def test_a_refusal_names_what_was_reduced(run, loss, message):
    with pytest.raises(rampup.InputError, match=message):
        run(workload(loss), micro_batch_size=4)


def test_noise_in_a_mean_or_in_its_factor_is_no_reason_to_refuse(run):
    loss = workload(lambda m, b: random.choice([0.3, 0.7]) * noisy(m, b))
    assert run(loss, micro_batch_size=4)["status"] == "completed"


def test_a_term_that_only_one_row_brings_in_is_refused(run):
    def loss(model, batch):
        rare = batch.index == 150
        return each_row(model, batch).mean() + (errors(model, batch)[rare].mean() if rare.any() else 0)

    with pytest.raises(rampup.InputError, match="adds up means over different things"):
        run(workload(loss, rows=200), micro_batch_size=20)


def right(model, batch):
    return model(batch["x"]).argmax(1) == batch["y"]


def recall(model, batch, label=2):
    return (right(model, batch) & (batch["y"] == label)).sum() / (batch["y"] == label).sum()


def f1(model, batch):
    found, wanted = model(batch["x"]).argmax(1) == 1, batch["y"] == 1
    return 2 * (found & wanted).sum() / (found.sum() + wanted.sum() + 1e-9)


ADDABLE_METRICS = {
    "mean": lambda m, b: right(m, b).double().mean(),
    "item": lambda m, b: right(m, b).double().mean().item(),
    "item / len": lambda m, b: 100 * right(m, b).sum().item() / len(b["y"]),
    "float": lambda m, b: float(over_tokens(m, b)),
    "float of an item": lambda m, b: float(over_tokens(m, b).item()),
    "float / len": lambda m, b: float(right(m, b).sum()) / len(b["y"]),
    "times 100 / len": lambda m, b: right(m, b).double().sum(0, keepdim=True).mul_(100 / len(b["y"])),
    "recall": recall,
    "f1": f1,
    "of the weights alone": lambda m, b: penalty(m),
}


def measuring(metrics, eval_batch_size):
    return workload(valid=table(50, 1), metrics=metrics, eval_batch_size=eval_batch_size, higher_is_better=True)


def on_all_rows(function, weights):
    (model := network()).load_state_dict(weights)
    with torch.no_grad():
        return float(function(model, table(50, 1)))


def test_scalar_metrics_over_several_batches_are_those_of_all_rows(run):
    result = run(measuring(lambda m, b: {name: each(m, b) for name, each in ADDABLE_METRICS.items()}, 7), epochs=1)
    expected = {name: on_all_rows(each, result["weights"]) for name, each in ADDABLE_METRICS.items()}
    assert result["metrics"]["valid"] == pytest.approx(expected, rel=1e-6)


def test_a_mean_that_is_returned_as_an_array_keeps_its_weight(run):
    result = run(measuring(lambda m, b: {"score": over_tokens(m, b).cpu().numpy()}, 7), epochs=1)
    assert result["metrics"]["valid"]["score"] == pytest.approx(on_all_rows(over_tokens, result["weights"]))


def confusion_recall(model, batch):
    counts = torch.bincount(3 * batch["y"] + model(batch["x"]).argmax(1), minlength=9).view(3, 3)
    return (counts.diag() / counts.sum(1).clamp(min=1)).mean()


NOT_ADDABLE_METRICS = {
    "numpy": lambda m, b: np.mean(right(m, b).numpy()),
    "numpy as a tensor": lambda m, b: torch.tensor(np.median(each_row(m, b).numpy())),
    "squared in place": lambda m, b: np.square(array := errors(m, b).mean().numpy(), out=array),
    "root of an item": lambda m, b: errors(m, b).mean().item() ** 0.5,
    "macro recall": lambda m, b: sum(recall(m, b, label) for label in range(3)) / 3,
    "confusion matrix": confusion_recall,
    "count": lambda m, b: right(m, b).sum().item(),
}


@pytest.mark.parametrize("name", NOT_ADDABLE_METRICS)
def test_a_split_metric_that_does_not_add_up_points_to_pooled(run, name):
    with pytest.raises(rampup.InputError, match=r"The metric 'score'.*rampup\.Pooled"):
        run(measuring(lambda m, b: {"score": NOT_ADDABLE_METRICS[name](m, b)}, 7))


def test_in_one_evaluation_batch_any_scalar_is_a_metric(run):
    result = run(measuring(lambda m, b: {name: each(m, b) for name, each in NOT_ADDABLE_METRICS.items()}, 50), epochs=1)
    expected = {name: on_all_rows(each, result["weights"]) for name, each in NOT_ADDABLE_METRICS.items()}
    assert result["metrics"]["valid"] == pytest.approx(expected)


def test_the_validation_loss_has_its_true_weights(run):
    result = run(workload("class weights", valid=table(50, 1), eval_batch_size=7), epochs=1)
    assert result["metrics"]["valid"]["loss"] == pytest.approx(on_all_rows(ADDABLE["class weights"], result["weights"]))


def test_a_validation_loss_that_does_not_add_up_is_the_mean_over_its_batches_by_their_rows(run):
    def by_batch(model, batch):
        losses = each_row(model, batch)
        return (40 * losses[:40].sum() + 10 * losses[40:].sum()) / 50

    result = run(workload("sum", valid=table(50, 1), eval_batch_size=40), epochs=1)
    assert result["metrics"]["valid"]["loss"] == pytest.approx(on_all_rows(by_batch, result["weights"]))


def test_a_number_that_the_loss_keeps_is_saved_as_a_plain_one():
    batch = table(4)
    kept = Watch(batch, 4, rows_first=True).run(lambda: batch["x"].mean().item())
    assert type(copy.deepcopy(kept)) is float
