"""Workloads with what scripts have: loaders, samplers, streams and hooks. All data is synthetic and in float64."""

import random

import torch
import torch.nn.functional as F
import toys
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

import rampup


def rows(count=100, seed=0):
    return TensorDataset(*map(torch.as_tensor, toys.classes(count, seed).values()))


def network():
    return toys.network().double()


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def workload_of(train, epochs=3, **members):
    members = {"recipe": rampup.Recipe(lr=0.01, epochs=epochs)} | members
    return rampup.Workload(model=network, train=train, loss=loss, **members)


class Shuffled(IterableDataset):
    """It has no length, and shuffles with Python's global generator."""

    def __iter__(self):
        dataset = rows(41)
        return (dataset[number] for number in random.sample(range(41), 41))


def keep_an_average(model, moment):
    weight = model[0].weight
    moment.state["average"] = 0.5 * moment.state.get("average", weight) + 0.5 * weight


def pull_to_the_average(model, moment):
    model[0].weight.copy_(moment.state["average"])


def workload(kind: str):
    if kind == "stream":
        return workload_of(DataLoader(Shuffled(), 8))
    if kind == "weighted":
        sampler = WeightedRandomSampler(1 + 5 * rows().tensors[1], 70)
        return workload_of(DataLoader(rows(), 16, sampler=sampler, drop_last=True))
    contrary = TensorDataset(rows().tensors[0], (rows().tensors[1] + 1) % 3)
    return workload_of(
        DataLoader(rows(), 16, shuffle=True),
        valid=DataLoader(contrary, 64),
        evaluate=lambda model, batches: {"steps_accuracy": model[4].bias.abs().sum()},
        epochs=6,
        schedule=rampup.from_scheduler(
            lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5),
            lr=0.01,
            steps=6,
        ),
        after_step=keep_an_average,
        after_validation=pull_to_the_average,
    )
