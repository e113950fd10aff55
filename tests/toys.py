"""Small synthetic workloads, written as a user would write them."""

import ctypes
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import rampup
from rampup.world import World


def classes(rows, seed, dtype=np.float64):
    x = np.random.default_rng(seed).normal(size=(rows, 6))
    return {"x": x.astype(dtype), "y": (x[:, 0] + x[:, 1] > 0).astype(np.int64) + (x[:, 2] > 0.5)}


def network(dropout=0.0, normed=False):
    norm = nn.BatchNorm1d(16) if normed else nn.Identity()
    return nn.Sequential(nn.Linear(6, 16), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 3))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


def accuracy(model, batch):
    return {"accuracy": model(batch["x"]).argmax(1) == batch["y"]}


LOSSES = {
    "rows": cross_entropy,
    "scalar": lambda model, batch: cross_entropy(model, batch).mean(),
    "tokens": lambda model, batch: (cross_entropy(model, batch) * batch["y"], batch["y"]),
    "token_mean": lambda model, batch: (cross_entropy(model, batch) * (1 + batch["y"])).sum() / (1 + batch["y"]).sum(),
    "sum": lambda model, batch: cross_entropy(model, batch).sum(),
    "no_tokens": lambda model, batch: (cross_entropy(model, batch) * 0, batch["y"] * 0),
    "sometimes_no_tokens": lambda model, batch: (cross_entropy(model, batch) * (batch["y"] == 2), batch["y"] == 2),
    "matrix": lambda model, batch: model(batch["x"]),
    "detached": lambda model, batch: cross_entropy(model, batch).detach(),
    "centred": lambda model, batch: cross_entropy(model, {**batch, "x": batch["x"] - batch["x"].mean(0)}),
}


def mlp(rows=240, valid_rows=0, form="rows", dropout=0.0, normed=False, double=True, noise=0.0):
    dtype = np.float64 if double else np.float32

    def jitter(batch, rng, training):
        return {**batch, "x": batch["x"] + noise * rng.normal(size=batch["x"].shape)}

    return rampup.Workload(
        model=lambda: network(dropout, normed).to(torch.float64 if double else torch.float32),
        train=classes(rows, 0, dtype),
        valid=classes(valid_rows, 1, dtype) if valid_rows else None,
        loss=LOSSES[form],
        metrics=accuracy,
        transform=jitter if noise else None,
        recipe=rampup.Recipe(optimizer="adam", lr=0.01, batch_size=48, epochs=10),
    )


def improvable(with_test=True, random_labels=False):
    """A prototype with a needlessly small batch and rate."""
    splits = [classes(rows, seed, np.float32) for seed, rows in enumerate((6000, 4000, 4000))]
    for split in splits if random_labels else ():
        split["y"] = np.random.default_rng(len(split["y"])).integers(3, size=len(split["y"]))
    return rampup.Workload(
        model=network,
        train=splits[0],
        valid=splits[1],
        test=splits[2] if with_test else None,
        loss=cross_entropy,
        metrics=accuracy,
        recipe=rampup.Recipe(lr=0.001, batch_size=16, epochs=1 if random_labels else 6),
        fast=rampup.Recipe(lr=123.0),
        eval_batch_size=4000,
        margin="2%",
        data_label="synthetic <b>toy</b>",
    )


def one_step():
    """Least squares that a single step solves exactly."""
    return rampup.Workload(
        model=lambda: nn.Linear(1, 1, bias=False),
        train={"x": np.ones((8, 1), np.float32)},
        valid={"x": np.ones((8, 1), np.float32)},
        loss=lambda model, batch: (model(batch["x"])[:, 0] - 5) ** 2,
        recipe=rampup.Recipe(optimizer="sgd", lr=0.5, batch_size=8, epochs=1),
        margin=0.01,
    )


def auc(labels, scores):
    return (scores[labels == 1, None] > scores[None, labels == 0]).mean()


def given_scores(case):
    """The metrics are read straight from the validation rows."""
    columns = {
        "one_of_five": {"right": np.array([True, False, False, False, False])},
        "three_rows": {"right": np.array([True, True, False])},
        "unequal_ranks": {"right": np.repeat([True, False, True, False], [9, 1, 5, 5])},
        "auc": {"score": np.array([0.1, 0.2, 0.8, 0.9]), "label": np.array([0, 1, 0, 1])},
        "predictions": {"id": np.arange(103) * 7},
    }[case]

    def metrics(model, batch):
        if case == "auc":
            return {"auc": rampup.Pooled(auc, batch["label"], batch["score"])}
        if case == "predictions":
            tied = rampup.Pooled(lambda ids: np.array_equal(ids, columns["id"]), batch["id"])
            return {"tied": tied, "count": rampup.Pooled(len, batch["id"])}
        return {"accuracy": batch["right"], "count": rampup.Pooled(len, batch["right"])}

    return rampup.Workload(**vars(mlp(rows=48)) | {"valid": columns, "metrics": metrics})


def scalar_model():
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.ones_(model.weight)
    return model


def two_sentences():
    """One token of loss 4w and three tokens of loss 0, at w = 1."""
    return rampup.Workload(
        model=scalar_model,
        train={"total": np.array([[4.0], [0.0]]), "tokens": np.array([1, 3])},
        loss=lambda model, batch: (model(batch["total"])[:, 0], batch["tokens"]),
        recipe=rampup.Recipe(optimizer="sgd", lr=0.25, batch_size=2),
    )


def rate_trace(log: Path):
    class Recording(torch.optim.SGD):
        def step(self):
            if os.environ["RANK"] == "0":
                with log.open("a") as file:
                    print(self.param_groups[0]["lr"], file=file)
            super().step()

    recipe = rampup.Recipe(optimizer="sgd", lr=0.01, batch_size=16, epochs=100, warmup=0.1, decay="linear")
    own = {"optimizer": lambda model, recipe: Recording(model.parameters(), recipe.lr), "recipe": recipe}
    return rampup.Workload(**vars(mlp(rows=160)) | own)


def overflowing(always=False):
    """The last rank's gradient is infinite on its fifth step, or on all."""
    calls = []

    def loss(model, batch):
        losses = cross_entropy(model, batch)
        last_rank = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
        losses.register_hook(
            lambda g: calls.append(1) or (g * np.inf if last_rank and (always or len(calls) == 5) else g)
        )
        return losses

    return rampup.Workload(**vars(mlp(double=False)) | {"loss": loss})


class Tables(nn.Module):
    def __init__(self, native, tied):
        super().__init__()
        self.common, self.rare = (nn.Embedding(10_000, 4, sparse=native) for _ in range(2))
        self.head, self.tied = nn.Linear(4, 1), tied

    def forward(self, ids):
        vectors = self.common(ids)
        if (rare := ids == 0).any():  # Only the rank that holds the one row with id 0 uses this table.
            vectors = vectors + rare[:, None] * self.rare(ids[rare])
        return self.head(vectors)[:, 0] + (self.common.weight[:3].sum() if self.tied else 0)


def tables(native=False, tied=False, own=False):
    ids = np.append(0, np.arange(39) % 7 + 1)
    return rampup.Workload(
        model=lambda: Tables(native, tied).double(),
        train={"id": ids, "y": np.sin(ids)},
        loss=lambda model, batch: (model(batch["id"]) - batch["y"]) ** 2,
        optimizer=(lambda model, recipe: torch.optim.Adagrad(model.parameters(), recipe.lr)) if own else None,
        recipe=rampup.Recipe(lr=0.05, batch_size=10, epochs=3),
    )


def deep_tables():
    def model():
        model = Tables(native=True, tied=False)
        model.head = nn.Sequential(
            nn.Linear(4, 320), nn.Tanh(), nn.Linear(320, 320), nn.BatchNorm1d(320), nn.Linear(320, 1)
        )
        return model.double()

    return rampup.Workload(**vars(tables()) | {"model": model, "recipe": rampup.Recipe(optimizer="sgd", batch_size=10)})


class LookedUp(nn.Module):
    def __init__(self, rows, tied, plain):
        super().__init__()
        self.single = nn.Embedding(rows, 8, padding_idx=None if plain else 3)
        self.bag = nn.Embedding(rows + 1, 8) if plain else nn.EmbeddingBag(rows + 1, 8)
        self.head, self.tied = nn.Linear(8, 1), tied

    def forward(self, ids):
        vectors = torch.mul(*self.single(ids[:, :2]).unbind(1)) + self.bag(ids).view(len(ids), -1, 8).sum(1)
        return self.head(vectors)[:, 0] + ((vectors @ self.single.weight.T).mean(1) if self.tied else 0)


def looked_up(rows=10_001, tied=False, plain=False, misuse=""):
    """Two large tables, in which a batch's ids repeat and lie on every rank."""
    ids = np.random.default_rng(0).choice([0, 3, 4, 5, rows // 2, rows // 2 + 1, rows - 1], size=(61, 3))
    columns = {"ids": ids, "y": np.sin(ids.sum(1))}

    def loss(model, batch):
        if misuse == "change":
            model.single.weight.data.mul_(0.9)
        penalty = sum(each.square().sum() for each in model.parameters()) if misuse == "penalty" else 0
        return (model(batch["ids"]) - batch["y"]) ** 2 + penalty

    return rampup.Workload(
        model=lambda: LookedUp(rows, tied, plain).double(),
        train=columns,
        valid={name: column[:9] for name, column in columns.items()},
        loss=loss,
        recipe=rampup.Recipe(lr=0.05, batch_size=10, epochs=3),
    )


def dropout_masks(log: Path):
    """Each rank writes down its initial weights and its dropout masks."""

    def loss(model, batch):
        if model[3].p:
            mask = model[3](torch.ones(32)).ne(0).int().tolist()
            with (log / os.environ["RANK"]).open("a") as file:
                print(model[0].weight.sum().item(), "".join(map(str, mask)), file=file)
        return cross_entropy(model, batch)

    return rampup.Workload(**vars(mlp(dropout=0.5)) | {"loss": loss})


def leaking():
    """In the training rows a feature gives the label away."""
    train, valid = (classes(rows, seed) for seed, rows in enumerate((200, 100)))
    train["x"], valid["x"] = 5.0 * np.eye(6)[train["y"]], np.zeros((100, 6))
    return rampup.Workload(**vars(mlp()) | {"train": train, "valid": valid})


def troubled(trouble: str, mark: Path | None = None, valid_rows=0):
    """The last rank misbehaves on its 20th batch; with a `mark`, only in the first attempt, which leaves it."""
    calls, first_attempt = [], not (mark and mark.exists())

    def loss(model, batch):
        calls.append(1)
        if len(calls) == 20 and first_attempt and is_last_rank():
            if mark:
                mark.write_text(str(os.getpid()))
            if trouble == "raise":
                raise KeyError("no such label")
            if trouble == "native":
                ctypes.PyDLL(None).sleep(1000)  # It keeps the interpreter's lock.
            if trouble.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, trouble))
        if first_attempt:
            time.sleep(0.05 if trouble == "wait" else 0.01)
        return cross_entropy(model, batch)

    return rampup.Workload(**vars(mlp(valid_rows=valid_rows)) | {"loss": loss})


def is_last_rank():
    world = World.detect()
    return world.rank == world.size - 1


def sleepy(where: str, seconds: float = 1000):
    """One rank sleeps: rank 2 in its data at step 5, or the last in its first step or in every step."""
    batches = []

    def transform(batch, rng, training):
        batches.extend([batch] * (len(batch["y"]) == 12))  # a share of four ranks, and no rehearsal
        if where == "data" and len(batches) == 5 and World.detect().rank == 2:
            time.sleep(seconds)
        return batch

    def loss(model, batch):
        batches.extend([batch] * (len(batch["y"]) == 24))
        if is_last_rank() and (where == "every step" or (where == "first step" and len(batches) == 1)):
            time.sleep(seconds)
        return cross_entropy(model, batch)

    return rampup.Workload(**vars(mlp()) | {"transform": transform, "loss": loss})


def wide(width=400, layers=3, rows=100):
    """Large enough for FSDP to cut into blocks, with sizes that the ranks do not divide and two tied layers."""

    def model():
        hidden = [nn.Sequential(nn.Linear(width + 1, width + 1), nn.Tanh()) for _ in range(layers)]
        hidden[-1][0].bias = hidden[-2][0].bias
        return nn.Sequential(
            nn.Linear(6, width + 1), *hidden, nn.Linear(width + 1, 3), nn.Linear(3, 1), nn.Linear(1, 3)
        ).double()

    splits = {"train": classes(rows, 0), "valid": classes(30, 1), "test": classes(3, 2)}
    recipe = rampup.Recipe(lr=0.001, batch_size=48, epochs=3)
    return rampup.Workload(model=model, loss=cross_entropy, recipe=recipe, **splits)


def with_data(data: Path):
    data.read_bytes()
    return mlp()


class Augmented(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.columns = classes(rows, 0)

    def __len__(self):
        return len(self.columns["y"])

    def __getitem__(self, index):
        return self.columns["x"][index] + 0.1 * np.random.normal(size=6), self.columns["y"][index]


def dataset():
    def collate(rows):
        x, y = zip(*rows, strict=True)
        return {"inputs": [torch.tensor(np.stack(x))], "y": torch.tensor(y)}

    def loss(model, batch):
        return cross_entropy(model, {"x": batch["inputs"][0], "y": batch["y"]})

    return rampup.Workload(**vars(mlp()) | {"train": Augmented(101), "collate": collate, "loss": loss})


def hungry(limit=256):
    """Runs out of memory on batches over the limit."""
    base = improvable()

    def loss(model, batch):
        if len(batch["y"]) > limit:
            torch.empty(2**60, dtype=torch.uint8)
        return cross_entropy(model, batch)

    return rampup.Workload(**vars(base) | {"loss": loss})


def parquet_sessions(folder: Path, memory_budget: int = 20_000):
    """Ragged rows from Parquet, streamed unless the budget is raised."""

    def score(model, batch):
        return model(batch["items"].values, batch["items"].offsets).squeeze(1)

    return rampup.Workload(
        model=lambda: nn.EmbeddingBag(50, 1, include_last_offset=True, dtype=torch.float64),
        train=folder,
        valid=folder / "1.parquet",
        loss=lambda model, batch: (score(model, batch) - batch["y"]) ** 2,
        memory_budget=memory_budget,
        recipe=rampup.Recipe(optimizer="adam", lr=0.01, batch_size=64, epochs=2),
    )


def hungry_in_training(limit: int):
    return rampup.Workload(**vars(hungry(limit)) | {"valid": None, "test": None})


def growing():
    """Batch norm, over periods of which the first fits in one micro-batch."""
    periods = {str(rows): lambda rows=rows: dict.fromkeys(("train", "test"), classes(rows, 0)) for rows in (4, 60)}
    return rampup.Workload(**vars(mlp(normed=True)) | {"periods": periods, "valid": None})


def by_day(days: int, signal_on: int = -1):
    def members(day):
        if day == signal_on:
            os.kill(os.getpid(), signal.SIGUSR1)
        return {"train": classes(60, day), "test": classes(5 + day % 7, day + 1)}

    periods = {f"day {day}": lambda day=day: members(day) for day in range(days)}
    return rampup.Workload(**vars(mlp()) | {"periods": periods, "recipe": rampup.Recipe(batch_size=48, decay="linear")})


def sessions64(folder: Path, **options):
    """The built-in workload, small, in float64 and without dropout."""
    from rampup.workloads import sessions

    built = sessions.workload(folder, width=8, dropout=0, **options)
    recipe = rampup.Recipe(optimizer="sgd", lr=0.05, momentum=0.9, batch_size=16, epochs=2)
    return rampup.Workload(**vars(built) | {"model": lambda: built.model().double(), "recipe": recipe})


def in_float64(built_in: str, **options):
    """A built-in workload, without dropout."""
    from importlib.metadata import entry_points

    built = entry_points(group="rampup.workloads")[built_in].load()(**options)

    def model():
        model = built.model().double()
        for module in model.modules():
            module.register_forward_pre_hook(lambda _, inputs: tuple(widened(each) for each in inputs))
        return model

    def widened(value):
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    return rampup.Workload(**vars(built) | {"model": model})


def in_keras(case: str):
    from keras import Input, Sequential, layers, regularizers

    if case == "penalty":
        return rampup.from_keras(
            lambda: Sequential(
                [
                    Input((6,)),
                    layers.Dropout(0.5),
                    layers.Dense(1, use_bias=False, kernel_initializer="ones", kernel_regularizer=regularizers.L2(0.1)),
                ]
            ),
            loss="mse",
            metrics={"output": lambda targets, outputs: outputs},
            train={"x": np.zeros((8, 6), np.float32), "y": np.zeros((8, 1), np.float32)},
            valid={"x": np.ones((7, 6), np.float32), "y": np.zeros((7, 1), np.float32)},
            recipe=rampup.Recipe(optimizer="sgd", lr=0.5, batch_size=8),
        )
    rate = 0.3 if case == "noisy" else 0
    return rampup.from_keras(
        lambda: Sequential(
            [
                Input((6,)),
                layers.Dense(8),
                layers.BatchNormalization(),
                layers.Dropout(rate),
                layers.Dense(3, "softmax"),
            ]
        ),
        loss="sparse_categorical_crossentropy",
        train=classes(240, 0, np.float32),
        recipe=rampup.Recipe(optimizer="sgd", lr=0.1, batch_size=48, epochs=2),
    )


def autoencoder(form: str = "rows"):
    """A VAE with every usual kind of draw, and with batch norm after a bias."""

    def model():
        return nn.ModuleList([nn.Sequential(nn.Linear(6, 128), nn.BatchNorm1d(128)), nn.Linear(64, 6)])

    def loss(model, batch):
        x = batch["x"] - (batch["x"].mean(0) if form == "centred" else 0)
        mean, log_variance = F.dropout(model[0](x), 0.2, model.training).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        code = torch.distributions.Normal(code, 0.1).rsample() * (torch.rand(code.shape) > 0.1)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean(1) / 2
        losses = (model[1](code) - x).square().sum(1) + divergence
        return {"sum": losses.sum, "mean": losses.mean}.get(form, lambda: losses)()

    splits = {"train": classes(640, 0, np.float32), "valid": classes(50, 1, np.float32)}
    return rampup.Workload(model=model, loss=loss, recipe=rampup.Recipe(lr=0.003, batch_size=64), **splits)


def branching(always_computed: bool = False):
    """Only the rank that holds row 0 has a use for the batch norm."""

    def loss(model, batch):
        hidden, first = model[0](batch["x"]), batch.index[:, None] == 0
        normed = model[1](hidden) if always_computed or first.any() else None
        return model[4](torch.where(first, normed, hidden) if first.any() else hidden).square().mean(1)

    return rampup.Workload(**vars(mlp(normed=True)) | {"loss": loss})


class Shifted(nn.Module):
    """Has a cache that grows with the rank's rows, a weight that thaws, and initial weights that no seed decides."""

    def __init__(self, unseeded):
        super().__init__()
        self.inner = network().double()
        self.register_buffer("cache", torch.zeros(0), persistent=False)
        self.register_buffer("calls", torch.tensor(0))
        if unseeded and World.detect().rank:
            nn.init.normal_(self.inner[0].weight)

    def forward(self, x):
        self.cache = torch.zeros(max(len(self.cache), int(x[0, 0].abs() * 100)))
        self.calls += 1
        self.inner[0].requires_grad_(self.calls.item() > 3)
        return self.inner(x)


def shifted(unseeded: bool = False):
    return rampup.Workload(**vars(mlp()) | {"model": lambda: Shifted(unseeded)})
