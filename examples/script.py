r"""An ordinary training script, which knows nothing of rampup. It reads the four gzipped IDX files of MNIST.

rampup scale --valid 'valid accuracy (\S+)' --test 'test accuracy (\S+)' -- python examples/script.py \
    --data path/to/mnist --lr {lr=0.01} --batch-size {batch_size=64} --epochs {epochs=14} --seed {seed}
"""

import argparse
import gzip
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def read(folder, name):
    images, labels = (folder / f"{name}-{part}-ubyte.gz" for part in ("images-idx3", "labels-idx1"))
    pixels = torch.frombuffer(bytearray(gzip.decompress(images.read_bytes())), dtype=torch.uint8, offset=16)
    digits = torch.frombuffer(bytearray(gzip.decompress(labels.read_bytes())), dtype=torch.uint8, offset=8)
    return pixels.reshape(-1, 784) / 255, digits.long()


@torch.no_grad()
def accuracy(model, images, labels):
    return (model(images).argmax(dim=1) == labels).float().mean().item()


parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--epochs", type=int, default=14)
parser.add_argument("--seed", type=int, default=1)
arguments = parser.parse_args()

torch.manual_seed(arguments.seed)
images, labels = read(arguments.data, "train")
held = len(labels) // 12
loader = DataLoader(TensorDataset(images[held:], labels[held:]), arguments.batch_size, shuffle=True)
model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.SGD(model.parameters(), arguments.lr, momentum=0.5)

for epoch in range(arguments.epochs):
    for batch, truth in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(batch), truth).backward()
        optimizer.step()
    print(f"epoch {epoch + 1}: valid accuracy {accuracy(model, images[:held], labels[:held]):.4f}")
print(f"test accuracy {accuracy(model, *read(arguments.data, 't10k')):.4f}")
