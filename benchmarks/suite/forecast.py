"""iTransformer, which forecasts 96 hours of seven readings from the 96 before. Its recipe is already well tuned.

The sizes, the split and the recipe are those that Liu et al. 2024 use for this very task (thuml/iTransformer,
`iTransformer_ETTh2.sh`), without their early stopping. `--data` is a folder with `ETTh2.csv.gz`.

Quality is the field's usual measure, the mean squared error of the standardized readings. It is a mean over 2,785
windows of 672 values. The margin of 2% is about a tenth of what the model gains over the past's mean.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

import rampup

PAST = FUTURE = 96
MONTH = 30 * 24
EPOCHS = 10


class Windows(Dataset):
    def __init__(self, readings, calendar):
        self.readings, self.calendar = readings, calendar

    def __len__(self):
        return len(self.readings) - PAST - FUTURE + 1

    def __getitem__(self, start):
        now = start + PAST
        return self.readings[start:now], self.calendar[start:now], self.readings[now : now + FUTURE]


class ITransformer(nn.Module):
    """Each column's whole past is one token."""

    def __init__(self, width=128, dropout=0.1):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(PAST, width),
            nn.Dropout(dropout),
            *(nn.TransformerEncoderLayer(width, 8, width, dropout, "gelu", batch_first=True) for _ in range(2)),
            nn.LayerNorm(width),
            nn.Linear(width, FUTURE),
        )

    def forward(self, past, calendar):
        mean = past.mean(dim=1, keepdim=True)
        deviation = (past.var(dim=1, keepdim=True, correction=0) + 1e-5).sqrt()
        tokens = torch.cat([(past - mean) / deviation, calendar], dim=2).transpose(1, 2)
        future = self.layers(tokens).transpose(1, 2)[:, :, : past.shape[2]]
        return future * deviation + mean


def loss(model, batch):
    past, calendar, future = batch
    return F.mse_loss(model(past, calendar), future)


def metrics(model, batch):
    past, calendar, future = batch
    errors = (model(past, calendar) - future).flatten(1)
    return {"mse": errors.square().mean(dim=1), "mae": errors.abs().mean(dim=1)}


def schedule(progress):
    """Two epochs at the full rate, and then half as much in each."""
    return 0.5 ** max(0, int(progress * EPOCHS) - 1)


def workload(data: Path):
    frame = pd.read_csv(data / "ETTh2.csv.gz", index_col="date", parse_dates=True)
    seen, time = frame.iloc[: 12 * MONTH], frame.index
    readings = ((frame - seen.mean()) / seen.std(ddof=0)).to_numpy(np.float32)
    shares = [time.hour / 23, time.dayofweek / 6, (time.day - 1) / 30, (time.dayofyear - 1) / 365]
    calendar = np.column_stack(shares).astype(np.float32) - 0.5

    def months(first, last):
        hours = slice(max(0, first * MONTH - PAST), last * MONTH)
        return Windows(torch.tensor(readings[hours]), torch.tensor(calendar[hours]))

    return rampup.Workload(
        model=ITransformer,
        train=months(0, 12),
        valid=months(12, 16),
        test=months(16, 20),
        loss=loss,
        metrics=metrics,
        higher_is_better=False,
        schedule=schedule,
        margin="2%",
        recipe=rampup.Recipe(optimizer="adam", lr=0.0001, batch_size=32, epochs=EPOCHS),
    )
