"""Digests of a workload's data, of all its content and of nothing about where it lies."""

import glob
import hashlib
import os
from collections.abc import Iterator, Mapping
from numbers import Number
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from rampup.data.parquet.source import Parquet
from rampup.data.ragged import Ragged
from rampup.data.sources import Arrays, Items, Source
from rampup.datasets.cache import files_digest
from rampup.engine.identity.functions import captured, changed_by, function_of, is_users, names_in
from rampup.engine.job import Job
from rampup.runs.folder import RunFolder

_CHUNK_BYTES = 2**24  # An array that is mapped from a file, or not contiguous, is copied this much at a time.
_LONGEST_PATH = 4096  # Linux's PATH_MAX


def data_digests(job: Job) -> dict[str, dict[str, str]]:
    """The identity's `data` and `folders`, by split.

    Where rows are made by code, from what cannot be seen, the files of `--data` count as a folder that it reads.
    """
    workload, digests, folders, all_seen = job.workload, {}, {}, True
    for split, feed in job.feeds.items():
        if getattr(workload, split) is None:  # It is held back from the validation rows.
            continue
        content = _Content()
        content.add_source(feed.source, [workload.transform, workload.collate])
        digests[split] = content.digest()
        all_seen &= content.holds_rows
        if content.folders:
            folders[f"a folder that {split} reads"] = " ".join(map(_tree_digest, content.folders))
    if workload.periods:  # A checkpoint has the digests of the period that it is in.
        digests["the periods' names"] = hashlib.sha256(repr(list(workload.periods)).encode()).hexdigest()[:16]
    if job.spec.data and not all_seen:
        folders["--data"] = _tree_digest(job.spec.data)
    return {"data": digests, "folders": folders}


class _Content:
    """Adds up what a source holds. No row of a `Dataset` is asked for, since that could change it."""

    def __init__(self) -> None:
        self.holds_rows = False  # Whether any arrays or files were found
        self.folders: list[str] = []  # in which a `Dataset` finds files by names that it does not hold
        self._digest = hashlib.sha256()
        self._files: list[str] = []
        self._seen: dict[int, object] = {}

    def digest(self) -> str:
        self._note(files_digest([Path(file) for file in dict.fromkeys(self._files)]))
        return self._digest.hexdigest()[:16]

    def add_source(self, source: Source, makers: list[Any]) -> None:
        self._note(len(source))
        if isinstance(source, Parquet):
            self._note([source.files.schema.names, [file.partition for file in source.files.files], source.fill_nulls])
            self._files += [str(file.path) for file in source.files.files]
            self.holds_rows = True
        elif isinstance(source, Arrays):
            for name in sorted(source.columns, key=str):
                self._note(name)
                self._add(source.columns[name], folders=[], are_paths=False)
        elif isinstance(source, Items):
            self._add_dataset(source.dataset)
        else:
            self._note(source.fingerprint())
            for maker in makers:
                self._add_captured(maker)

    def _note(self, value: object) -> None:
        self._digest.update(repr(value).encode(errors="backslashreplace"))

    def _add(self, value: Any, folders: list[str], are_paths: bool = True) -> None:
        """Text that names a file, by itself or within one of `folders`, stands for that file's content."""
        if isinstance(value, str | os.PathLike):
            self._add_text(os.fspath(value), folders) if are_paths else self._note(value)
        elif value is None or isinstance(value, Number | bytes | range | np.generic):
            self._note(value.item() if isinstance(value, np.generic) else value)
        elif isinstance(value, np.ndarray | torch.Tensor):
            self._add_array(value, folders, are_paths)
        elif isinstance(value, pa.Array | pa.ChunkedArray | pa.Table):
            self._add_arrow(value)
        elif isinstance(value, Ragged):
            self._add([value.values, value.offsets], folders, are_paths)
        elif isinstance(value, list | tuple):
            for each in value:
                self._add(each, folders, are_paths)
        elif isinstance(value, Mapping):
            self._add([list(value.keys()), list(value.values())], folders, are_paths)
        elif hasattr(value, "to_numpy"):  # a data frame, or a column of one
            columns = [value[name] for name in value.columns] if hasattr(value, "columns") else [value]
            self._add([column.to_numpy() for column in columns], folders, are_paths)
        elif isinstance(value, FunctionType):
            self._add_captured(value)
        elif hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__"):
            self._add_dataset(value)

    def _add_text(self, text: str, folders: list[str]) -> None:
        could_be_file = len(text) < _LONGEST_PATH and ("." in text or os.sep in text)
        places = [text, *(os.path.join(folder, text) for folder in folders)] if could_be_file else []  # noqa: PTH118
        if file := next(filter(os.path.isfile, places), None):
            self._files.append(file)
            self._note(len(self._files))
            self.holds_rows = True
        elif not text.startswith(os.sep) and text not in folders:
            self._note(text)

    def _add_array(self, array: Any, folders: list[str], are_paths: bool) -> None:
        if isinstance(array, torch.Tensor):
            tensor = array.detach().cpu()
            if tensor.layout != torch.strided:
                tensor = tensor.to_sparse().coalesce()
                return self._add([tensor.indices(), tensor.values()], folders)
            array = (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        self.holds_rows |= array.ndim > 0
        self._note(array.shape)
        if array.dtype.kind in "OUT":
            return self._add(array.tolist(), folders, are_paths)
        if isinstance(array, np.ma.MaskedArray):
            return self._add([array.filled(), np.ma.getmaskarray(array)], folders)
        self._note(array.dtype.str)
        array = np.atleast_1d(array)
        rows = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
        for start in range(0, len(array), rows):
            self._digest.update(array[start : start + rows].tobytes())
        return None

    def _add_arrow(self, value: Any) -> None:
        self.holds_rows = True
        table = value if isinstance(value, pa.Table) else pa.table({"values": value})
        for batch in table.to_batches():
            self._digest.update(batch.serialize())

    def _add_dataset(self, dataset: Any) -> None:
        """What its reading of a row looks at: attributes, and arrays around its class. It may say so itself instead."""
        if id(dataset) in self._seen:
            return None
        self._seen[id(dataset)] = dataset
        if callable(getattr(type(dataset), "fingerprint", None)):
            return self._note(dataset.fingerprint())
        if isinstance(dataset, list | tuple | np.ndarray | torch.Tensor):
            return self._add(dataset, folders=[])
        methods = _reading_methods(type(dataset))
        read = {name for method in methods for name in names_in(method.__code__)}
        changed = {name for method in methods for name in changed_by(method)}
        attributes = {name: value for name, value in getattr(dataset, "__dict__", {}).items() if name not in changed}
        paths = {name: os.fspath(each) for name, each in attributes.items() if isinstance(each, str | os.PathLike)}
        folders = list(filter(os.path.isdir, paths.values()))
        files_before = len(self._files)
        for name in sorted(attributes.keys() & read):
            if not isinstance(attributes[name], bool):  # A switch says how to read the rows, and not what they are.
                self._add(attributes[name], folders)
        for method in methods:
            self._add_captured(method)
        if len(self._files) == files_before:
            self.folders += [path for name, path in paths.items() if name in read and _holds_only_data(path)]
        return None

    def _add_captured(self, function: Any) -> None:
        """The arrays and the files that one of the user's functions takes from around it."""
        if not isinstance(function, FunctionType) or not is_users(function) or id(function) in self._seen:
            return
        self._seen[id(function)] = function
        for value in captured(function).values():
            if isinstance(value, np.ndarray | torch.Tensor | pa.Table | Path | FunctionType):
                self._add(value, folders=[])


def _reading_methods(kind: type) -> list[FunctionType]:
    """`__getitem__` and `__len__`, with the methods and properties of the class that they name."""
    methods: list[FunctionType] = []
    names = ["__getitem__", "__len__"]
    for name in names:  # It grows meanwhile.
        for owner in kind.__mro__:
            function = function_of(vars(owner).get(name))
            if function and name != "__init__":
                methods.append(function)
                names += [each for each in names_in(function.__code__) if each not in names]
    return methods


def _holds_only_data(path: str) -> bool:
    """Whether it is a folder, but not the working one or one above, which hold much else."""
    return os.path.isdir(path) and not Path.cwd().is_relative_to(Path(path).resolve())  # noqa: PTH112


def _tree_digest(data: str) -> str:
    """Of the files that a path or a pattern names, with their names within a folder."""
    places = [data] if Path(data).exists() else sorted(glob.glob(data, recursive=True))  # noqa: PTH207
    found = [pair for place in places for pair in _files_in(Path(place), "")]
    names, files = [name for name, _ in found], [file for _, file in found]
    return hashlib.sha256(repr((names, files_digest(files))).encode()).hexdigest()[:16]


def _files_in(path: Path, name: str) -> Iterator[tuple[str, Path]]:
    """Hidden files, code and the folders of runs are not data."""
    if path.is_file():
        yield name, path
    elif path.is_dir() and not RunFolder(path).spec.exists():
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith((".", "__pycache__")) and entry.suffix != ".py":
                yield from _files_in(entry, f"{name}/{entry.name}")
