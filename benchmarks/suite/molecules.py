"""SchNet in JAX and Flax, which predicts a molecule's atomization energy from its atoms' positions.

The recipe (Adam at 0.001, batch 32, an exponential decay) is that of SchNet's authors, Schütt et al. 2017, in
atomistic-machine-learning/SchNet. To fit a minute, the network is half as wide and deep, its cutoff is 5 Å, and the run
and its decay are far shorter. `--data` is a folder with QM7's `qm7-xyz.tar.gz` and `hof_qm7.txt`.

Quality is the mean absolute error in kcal/mol, on 1,601 molecules. The error of so short a run depends on the seed by
an estimated few percent, so the margin is 10%.
"""

import tarfile
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import rampup

ELEMENTS = ["", "H", "C", "N", "O", "S"]  # The first is padding.
MOST_ATOMS = 23
CUTOFF = 5.0  # Å


def shifted_softplus(x):
    return nn.softplus(x) - np.log(2)


class SchNet(nn.Module):
    width: int = 32
    gaussians: int = 20

    @nn.compact
    def __call__(self, elements, positions):
        real = elements > 0
        distances = jnp.linalg.norm(positions[:, :, None] - positions[:, None], axis=-1, keepdims=True)
        centers = np.linspace(0, CUTOFF, self.gaussians)
        expanded = jnp.exp(-0.5 * ((distances - centers) / centers[1]) ** 2)
        neighbors = real[:, None, :, None] & (distances > 0) & (distances < CUTOFF)
        envelope = neighbors * (1 + jnp.cos(jnp.pi * distances / CUTOFF)) / 2

        x = nn.Embed(len(ELEMENTS), self.width)(elements)
        for _ in range(3):
            filters = nn.Dense(self.width)(shifted_softplus(nn.Dense(self.width)(expanded))) * envelope
            messages = (filters * nn.Dense(self.width, use_bias=False)(x)[:, None]).sum(axis=2)
            x += nn.Dense(self.width)(shifted_softplus(nn.Dense(self.width)(messages)))
        energies = nn.Dense(1)(shifted_softplus(nn.Dense(self.width // 2)(x)))
        return (energies[..., 0] * real).sum(axis=1)


def model(key):
    return jax.jit(SchNet().init)(key, jnp.zeros((1, MOST_ATOMS), int), jnp.zeros((1, MOST_ATOMS, 3)))


def read(folder):
    lines = map(str.split, (folder / "hof_qm7.txt").read_text().splitlines())
    energies = {name: float(energy) for name, energy, _ in lines}
    with tarfile.open(folder / "qm7-xyz.tar.gz") as archive:
        texts = {each.name: archive.extractfile(each).read().decode() for each in archive if each.isfile()}
    elements = np.zeros((len(energies), MOST_ATOMS), np.int32)
    positions = np.zeros((len(energies), MOST_ATOMS, 3), np.float32)
    for row, name in enumerate(energies):
        for atom, (symbol, *xyz) in enumerate(map(str.split, texts[name].splitlines()[2:])):
            elements[row, atom], positions[row, atom] = ELEMENTS.index(symbol), xyz
    return elements, positions, np.array(list(energies.values()))


def workload(data: Path):
    elements, positions, energy = read(data)
    train, valid, test = np.split(np.random.default_rng(0).permutation(len(energy)), [4500, 5500])

    # The network learns what a sum of one energy for each element leaves over.
    counts = (elements[:, :, None] == np.arange(1, len(ELEMENTS))).sum(axis=1)
    residual = (energy - counts @ np.linalg.lstsq(counts[train], energy[train])[0]).astype(np.float32)
    unit = float((residual / counts.sum(axis=1))[train].std())

    def errors(params, batch):
        return unit * SchNet().apply(params, batch["elements"], batch["positions"]) - batch["energy"]

    def rows(chosen):
        return {"elements": elements[chosen], "positions": positions[chosen], "energy": residual[chosen]}

    return rampup.Workload(
        model=model,
        train=rows(train),
        valid=rows(valid),
        test=rows(test),
        loss=lambda params, state, batch, key: (errors(params, batch) ** 2, state),
        metrics=lambda params, state, batch: {"mae": abs(errors(params, batch))},
        higher_is_better=False,
        schedule=lambda progress: 0.1**progress,
        margin="10%",
        recipe=rampup.Recipe(optimizer="adam", lr=0.001, batch_size=32, epochs=4),
    )
