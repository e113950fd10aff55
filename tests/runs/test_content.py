"""The digest of a source follows its content, and neither its place nor its use."""

import dataclasses
import tempfile
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from PIL import Image

from rampup.engine.identity.content import data_digests
from rampup.loader.sources import open_source

held = np.zeros(1)  # It only shares its name with an attribute.


class Holding:
    def __init__(self, held, folder=None):
        self.held, self.folder, self.cache = held, folder, {}

    def __len__(self):
        return 8

    def __getitem__(self, row):
        return self.held[row]


class Masking(Holding):
    def __getitem__(self, row):
        held = self.held[row : row + 1].copy()
        held[held < 0] = 0
        return held


class CachingOnDisk(Holding):
    def __getitem__(self, row):
        np.save(self.folder / f"{row}.npy", self.held[row])
        return self.held[row]


class CachingInMemory(Holding):
    @cached_property
    def doubled(self):
        return 2 * self.held

    def __getitem__(self, row):
        cache = self.cache
        cache[row] = self.doubled[row]
        return cache[row]


class Store:
    def __init__(self, values):
        self.values, self.reads = values, 0

    def read(self, row):
        return self.values[row]


class Delegating(Holding):
    def __getitem__(self, row):
        self.held.reads += 1
        return self.held.read(row)


@dataclasses.dataclass
class Example:
    value: float
    neighbours: list


def examples(values, folder):
    rows = []
    rows += [Example(value, rows) for value in values]
    return Holding(rows)


def in_hdf5(values, folder):
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("x", data=values, track_times=False)
    return Holding(h5py.File(folder / "rows.h5")["x"])


def mapped(values, folder):
    np.save(folder / "rows.npy", values)
    return Holding(np.load(folder / "rows.npy", mmap_mode="r"))


def files(values, folder):
    for row, value in enumerate(values):
        (folder / f"{row}.txt").write_text(str(value))
    return [str(folder / f"{row}.txt") for row in range(len(values))]


SOURCES = {
    "records": examples,
    "images": lambda values, folder: Holding([Image.new("L", (2, 2), int(value)) for value in values]),
    "sparse": lambda values, folder: Holding(scipy.sparse.csr_matrix(values[:, None])),
    "series": lambda values, folder: Holding([pd.Series({"columns": value}) for value in values]),
    "comments": lambda values, folder: Holding([f"/* {value} */" for value in values]),
    "arrow slice": lambda values, folder: Holding(pa.array([*values, float(hash(folder))])[:8]),
    "arrow paths": lambda values, folder: Holding(pa.array([{"path": each} for each in files(values, folder)])),
    "hdf5": in_hdf5,
    "memmap": mapped,
    "masking": lambda values, folder: Masking(values),
    "cache on disk": CachingOnDisk,
    "cache in memory": CachingInMemory,
    "helper": lambda values, folder: Delegating(Store(values)),
    "column of paths": lambda values, folder: ({"path": files(values, folder)}, lambda batch, *_: batch),
    "column of numbers": lambda values, folder: ({"row": np.arange(8)}, lambda batch, *_: values[batch["row"]]),
}


def digests(rows, transform=None):
    workload = SimpleNamespace(train=rows, transform=transform, periods=None)
    feeds = {"train": SimpleNamespace(source=open_source(rows), collate=None)}
    return data_digests(SimpleNamespace(workload=workload, feeds=feeds, spec=SimpleNamespace(data=None)))


@pytest.fixture(params=SOURCES)
def make(request, tmp_path):
    def source(fifth=5):
        values = np.array([0.0, 1, 2, 3, 4, fifth, 6, 7])
        made = SOURCES[request.param](values, Path(tempfile.mkdtemp(dir=tmp_path)))
        return made if isinstance(made, tuple) else (made,)

    return source


def test_one_changed_value_changes_it(make):
    assert digests(*make()) != digests(*make(fifth=50))


def test_it_is_the_same_in_another_folder_and_after_use(make):
    before, used = digests(*make()), make()
    held[0] += 1
    if isinstance(used[0], Holding):
        for row in range(8):
            used[0][row]
    assert digests(*used) == before


def test_two_parts_of_one_mapped_file_differ(tmp_path):
    values = mapped(np.arange(16.0), tmp_path).held
    assert digests({"x": values[:8]}) != digests({"x": values[8:]})
