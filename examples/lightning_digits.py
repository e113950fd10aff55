"""A `LightningModule` that stays as it is.

It reads the four gzipped IDX files of MNIST, and needs the `lightning` extra:

    rampup scale examples/lightning_digits.py --data path/to/mnist
"""

import gzip
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Accuracy

import rampup


class Classifier(lightning.LightningModule):
    def __init__(self, width=64):
        super().__init__()
        hidden = [
            nn.Linear(784, width),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Dropout(0.1),
        ]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 10))
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self.layers(images), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.accuracy.update(self.layers(images), labels)
        self.log("val_acc", self.accuracy)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-4)


def read(folder, name):
    images, labels = (folder / f"{name}-{part}-ubyte.gz" for part in ("images-idx3", "labels-idx1"))
    pixels = torch.frombuffer(bytearray(gzip.decompress(images.read_bytes())), dtype=torch.uint8, offset=16)
    digits = torch.frombuffer(bytearray(gzip.decompress(labels.read_bytes())), dtype=torch.uint8, offset=8)
    return (pixels.reshape(-1, 784) / 255 - 0.1307) / 0.3081, digits.long()


def workload(data: Path):
    images, labels = read(data, "train")
    held = len(labels) // 12
    train = DataLoader(TensorDataset(images[held:], labels[held:]), batch_size=64, shuffle=True)
    valid = DataLoader(TensorDataset(images[:held], labels[:held]), batch_size=500)
    test = DataLoader(TensorDataset(*read(data, "t10k")), batch_size=500)
    return rampup.from_lightning(Classifier, train=train, valid=valid, test=test, epochs=8, monitor="val_acc")
