"""NARM, a GRU with attention that predicts the next click of a shop session from each of its beginnings.

The sizes and the recipe are those of Li et al. 2017, as in Wang-Shuo's PyTorch version of "Neural Attentive
Session-based Recommendation". To fit a minute, it sees only the last 10 clicks, and trains for 3 epochs. `--data` is a
folder with `e-shop-clothing-2008.csv.gz`.

Quality is recall@20 over every click of the last two weeks but a session's first. Scoring only last clicks would leave
under 2,000 rows. The margin of 0.01 is about 2% of what the model gains over popularity.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn

import rampup

LENGTH = 10


class NARM(nn.Module):
    def __init__(self, items, width=50, hidden=100):
        super().__init__()
        self.embedding = nn.Embedding(items + 1, width, padding_idx=0)
        nn.init.normal_(self.embedding.weight[1:], std=width**-0.5)
        self.gru = nn.GRU(width, hidden, batch_first=True)
        self.query, self.key = nn.Linear(hidden, hidden, bias=False), nn.Linear(hidden, hidden, bias=False)
        self.attention, self.decoder = nn.Linear(hidden, 1, bias=False), nn.Linear(2 * hidden, width, bias=False)
        self.input_dropout, self.output_dropout = nn.Dropout(0.25), nn.Dropout(0.5)

    def forward(self, clicks):
        real = clicks != 0
        states, _ = self.gru(self.input_dropout(self.embedding(clicks)))
        last = states[torch.arange(len(clicks)), real.sum(dim=1) - 1]
        weights = self.attention(torch.sigmoid(self.query(last)[:, None] + self.key(states))) * real[:, :, None]
        session = torch.cat([last, (weights * states).sum(dim=1)], dim=1)
        return self.decoder(self.output_dropout(session)) @ self.embedding.weight.T


def loss(model, batch):
    return F.cross_entropy(model(batch["clicks"]), batch["next"], reduction="none")


def metrics(model, batch):
    hits = model(batch["clicks"]).topk(20).indices == batch["next"][:, None]
    return {"recall@20": hits.any(dim=1), "mrr@20": hits.any(dim=1) / (hits.int().argmax(dim=1) + 1)}


def examples(log):
    clicks, following = [], []
    for session in log.groupby("session ID")["item"].agg(list):
        for position in range(1, len(session)):
            before = session[max(0, position - LENGTH) : position]
            clicks.append(before + [0] * (LENGTH - len(before)))
            following.append(session[position])
    return {"clicks": np.array(clicks), "next": np.array(following)}


def workload(data: Path):
    log = pd.read_csv(data / "e-shop-clothing-2008.csv.gz", sep=";").sort_values(["session ID", "order"])
    codes, items = pd.factorize(log["page 2 (clothing model)"], sort=True)
    log["item"] = codes + 1
    date = pd.to_datetime(log[["year", "month", "day"]])
    weeks_ago = (date.max() - date).dt.days // 7
    return rampup.Workload(
        model=lambda: NARM(len(items)),
        train=examples(log[weeks_ago >= 3]),
        valid=examples(log[weeks_ago == 2]),
        test=examples(log[weeks_ago < 2]),
        loss=loss,
        metrics=metrics,
        margin=0.01,
        recipe=rampup.Recipe(optimizer="adam", lr=0.001, batch_size=512, epochs=3),
    )
