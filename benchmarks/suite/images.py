"""A small CNN with batch norm for CIFAR-10, whose `Dataset` decodes, crops and flips one photo at a time.

The augmentation and the recipe are those of kuangliu/pytorch-cifar. To fit a minute, the network is much smaller than
any of its own, and trains on half the photos for 3 epochs in place of 200. `--data` is a folder with `train.tar.gz` and
`test.tar.gz`, which hold class folders.

Quality is the accuracy on 10,000 test photos. The margin of 0.025 is about three times the noise between seeds.
"""

import io
import random
import tarfile
from pathlib import Path

import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import Dataset
from torchvision import transforms

import rampup

NORMALIZE = [transforms.ToTensor(), transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))]
AUGMENT = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]


class Photos(Dataset):
    def __init__(self, files, classes, steps):
        self.files, self.classes, self.transform = files, classes, transforms.Compose(steps)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        name, jpeg = self.files[index]
        return self.transform(Image.open(io.BytesIO(jpeg)).convert("RGB")), self.classes.index(name)


def network():
    layers = []
    for inputs, outputs in [(3, 16), (16, 32), (32, 64)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64 * 2 * 2, 10))


def loss(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def metrics(model, batch):
    images, labels = batch
    return {"accuracy": model(images).argmax(dim=1) == labels}


def read(path):
    """Each photo's class and bytes."""
    with tarfile.open(path) as archive:
        return [(each.name.split("/")[-2], archive.extractfile(each).read()) for each in archive if each.isfile()]


def workload(data: Path):
    files = read(data / "train.tar.gz")
    random.Random(0).shuffle(files)
    classes = sorted({name for name, _ in files})
    return rampup.Workload(
        model=network,
        train=Photos(files[:25_000], classes, AUGMENT + NORMALIZE),
        valid=Photos(files[-5000:], classes, NORMALIZE),
        test=Photos(read(data / "test.tar.gz"), classes, NORMALIZE),
        loss=loss,
        metrics=metrics,
        margin=0.025,
        recipe=rampup.Recipe(
            optimizer="sgd", lr=0.1, momentum=0.9, weight_decay=5e-4, batch_size=128, epochs=3, decay="cosine"
        ),
    )
