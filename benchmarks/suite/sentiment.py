"""A bidirectional LSTM that tells good film reviews from bad ones. Each batch is padded to its longest sentence.

The sizes and the recipe are those of the Keras example "Bidirectional LSTM on IMDB". `--data` is a folder with
SST-2's `stsa.binary.train`, `.dev` and `.test`.

Quality is the AUC, since accuracy on 1,821 test sentences has a sampling error of a whole point. The margin of 0.025 is
three times the noise between seeds, which is large because 872 validation sentences pick the checkpoint only roughly.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import Dataset

import rampup

PADDING, UNKNOWN = 0, 1


class Sentences(Dataset):
    def __init__(self, rows, ids):
        self.rows, self.ids = rows, ids

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        label, words = self.rows[index]
        return torch.tensor([self.ids.get(word, UNKNOWN) for word in words]), label


def collate(rows):
    sentences, labels = zip(*rows, strict=True)
    return {
        "words": pad_sequence(sentences, batch_first=True, padding_value=PADDING),
        "lengths": torch.tensor([len(each) for each in sentences]),
        "label": torch.tensor(labels),
    }


class Classifier(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.embedding = nn.Embedding(words, 128)
        nn.init.uniform_(self.embedding.weight, -0.05, 0.05)  # as in Keras
        self.lstm = nn.LSTM(128, 64, num_layers=2, bidirectional=True, batch_first=True)
        self.output = nn.Linear(128, 1)

    def forward(self, words, lengths):
        packed = pack_padded_sequence(self.embedding(words), lengths.cpu(), batch_first=True, enforce_sorted=False)
        _, (hidden, _) = self.lstm(packed)
        return self.output(torch.cat([hidden[-2], hidden[-1]], dim=1)).squeeze(1)


def loss(model, batch):
    return F.binary_cross_entropy_with_logits(model(batch["words"], batch["lengths"]), batch["label"])


def metrics(model, batch):
    logits = model(batch["words"], batch["lengths"])
    return {"auc": rampup.Pooled(roc_auc_score, batch["label"], logits), "accuracy": (logits > 0) == batch["label"]}


def read(path):
    lines = path.read_text(encoding="utf-8").splitlines()
    return [(float(label), words) for label, *words in map(str.split, lines)]


def workload(data: Path):
    train, valid, test = (read(data / f"stsa.binary.{part}") for part in ("train", "dev", "test"))
    vocabulary = sorted({word for _, words in train for word in words})
    ids = {word: n for n, word in enumerate(vocabulary, start=2)}
    return rampup.Workload(
        model=lambda: Classifier(len(ids) + 2),
        train=Sentences(train, ids),
        valid=Sentences(valid, ids),
        test=Sentences(test, ids),
        collate=collate,
        loss=loss,
        metrics=metrics,
        margin=0.025,
        recipe=rampup.Recipe(optimizer="adam", lr=0.001, batch_size=32, epochs=2),
    )
