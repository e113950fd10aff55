"""TabTransformer, which predicts from a census row whether the income is over $50,000.

The sizes and the recipe are those of the Keras example "Structured data learning with TabTransformer", which uses the
same data. `--data` is a folder with `adult-train.csv.gz` and `adult-test.csv.gz`.

Quality is the AUC of 16,281 test rows, which needs no threshold and so moves less between seeds than accuracy. The
margin of 0.003 is under 1% of the way down to chance.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn

import rampup

COLUMNS = """age workclass fnlwgt education education_num marital_status occupation relationship race sex capital_gain
capital_loss hours_per_week native_country income"""
NUMBERS = ["age", "education_num", "capital_gain", "capital_loss", "hours_per_week"]
CATEGORIES = ["workclass", "education", "marital_status", "occupation", "relationship", "race", "sex", "native_country"]


class TabTransformer(nn.Module):
    def __init__(self, sizes, width=16, dropout=0.2):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(size, width) for size in sizes)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, width, dropout, "gelu", batch_first=True) for _ in range(3))
        )
        features = len(sizes) * width + len(NUMBERS)
        layers = []
        for inputs, outputs in [(features, 2 * features), (2 * features, features)]:
            layers += [nn.BatchNorm1d(inputs), nn.Linear(inputs, outputs), nn.SELU(), nn.Dropout(dropout)]
        self.head = nn.Sequential(*layers, nn.Linear(features, 1))

    def forward(self, categories, numbers):
        tokens = torch.stack([table(categories[:, n]) for n, table in enumerate(self.embeddings)], dim=1)
        return self.head(torch.cat([self.blocks(tokens).flatten(1), numbers], dim=1)).squeeze(1)


def loss(model, batch):
    logits = model(batch["categories"], batch["numbers"])
    return F.binary_cross_entropy_with_logits(logits, batch["label"], reduction="none")


def metrics(model, batch):
    logits = model(batch["categories"], batch["numbers"])
    return {"auc": rampup.Pooled(roc_auc_score, batch["label"], logits), "accuracy": (logits > 0) == batch["label"]}


def read(path):
    return pd.read_csv(path, names=COLUMNS.split(), skipinitialspace=True)


def workload(data: Path):
    known, test = read(data / "adult-train.csv.gz"), read(data / "adult-test.csv.gz")
    valid = known.sample(frac=0.15, random_state=0)
    train = known.drop(valid.index)
    levels = {name: pd.Index(sorted(known[name].unique())) for name in CATEGORIES}
    mean, deviation = train[NUMBERS].mean(), train[NUMBERS].std()

    def encode(frame):
        return {
            "categories": np.column_stack([levels[name].get_indexer(frame[name]) for name in CATEGORIES]),
            "numbers": ((frame[NUMBERS] - mean) / deviation).to_numpy(np.float32),
            "label": frame["income"].str.startswith(">50K").to_numpy(np.float32),
        }

    return rampup.Workload(
        model=lambda: TabTransformer([len(each) for each in levels.values()]),
        train=encode(train),
        valid=encode(valid),
        test=encode(test),
        loss=loss,
        metrics=metrics,
        margin=0.003,
        recipe=rampup.Recipe(optimizer="adamw", lr=0.001, weight_decay=0.0001, batch_size=265, epochs=15),
    )
