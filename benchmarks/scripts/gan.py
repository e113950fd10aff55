"""A small GAN on MNIST, with two optimizers. Its score is the Fréchet distance in the digits' first 32 components."""

import argparse
import gzip
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

NOISE = 32

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--lr", type=float, default=0.0002)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--steps", type=int, default=4000)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

content = bytearray(gzip.decompress((arguments.data / "train-images-idx3-ubyte.gz").read_bytes()))
images = F.avg_pool2d(torch.frombuffer(content, dtype=torch.uint8, offset=16).reshape(-1, 1, 28, 28) / 255, 2).flatten(
    1
)
train, valid, test = images[:50_000], images[50_000:55_000], images[55_000:]
components = torch.linalg.eigh(train.T.cov()).eigenvectors[:, -32:]


@torch.no_grad()
def distance(real):
    ours, theirs = generator(torch.randn(len(real), NOISE)) @ components, real @ components
    one, other = ours.T.cov(), theirs.T.cov()
    roots = torch.linalg.eigvals(one @ other).sqrt().real.sum()
    return float((ours.mean(0) - theirs.mean(0)).square().sum() + one.trace() + other.trace() - 2 * roots)


def descend(optimizer, logits, are_real):
    optimizer.zero_grad()
    F.binary_cross_entropy_with_logits(logits, are_real).backward()
    optimizer.step()


torch.manual_seed(arguments.seed)
generator = nn.Sequential(nn.Linear(NOISE, 128), nn.LeakyReLU(0.2), nn.Linear(128, 196), nn.Sigmoid())
critic = nn.Sequential(nn.Linear(196, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
of_generator, of_critic = (
    torch.optim.Adam(each.parameters(), arguments.lr, (0.5, 0.999)) for each in (generator, critic)
)
ones = torch.ones(arguments.batch_size, 1)
for step in range(1, arguments.steps + 1):
    real, fake = train[torch.randint(len(train), (len(ones),))], generator(torch.randn(len(ones), NOISE))
    descend(of_critic, critic(torch.cat([real, fake.detach()])), torch.cat([ones, 0 * ones]))
    descend(of_generator, critic(fake), ones)
    if step % 500 == 0 or step == arguments.steps:
        print(f"step {step}: valid score {distance(valid):.4f}")
print(f"test score {distance(test):.4f}")
