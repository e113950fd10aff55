"""Digests of a workload's data, of all its content and of nothing about where it lies."""

import glob
import hashlib
import inspect
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from functools import cache, cached_property
from numbers import Number
from pathlib import Path
from types import FunctionType, NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from rampup.buckets import address_of, objects_at, root_of
from rampup.digests import digest
from rampup.engine.context import RunContext
from rampup.engine.identity.functions import captured, changed_by, function_of, is_users, names_in, writes_files
from rampup.loader.data_loaders import is_data_loader
from rampup.loader.feed import Feed
from rampup.loader.iterables import Stream
from rampup.loader.order import Span
from rampup.loader.parquet.source import Parquet
from rampup.loader.ragged import Ragged
from rampup.loader.sources import Arrays, Items, Source
from rampup.readers.cache import files_digest
from rampup.runs.folder import RunFolder

_CHUNK_BYTES = 2**24  # A guess. An array that is mapped, or not contiguous, is copied this much at a time.
_ARROW_ROWS = 1024  # copied at a time, so that neither chunks nor slices count
_LONGEST_PATH = 4096  # Linux's PATH_MAX
_PATH_LIKE = re.compile(r"/|\.\w+$")
_ABSOLUTE = re.compile(r"/[\w.]")
_NOT_DATA = (".py", "lock.mdb", "-lock", ".lock", ".log")  # LMDB changes its lock file when it is read.
_ROW_READERS = ("__getitem__", "__len__")


def data_digests(run: RunContext) -> dict[str, dict[str, str]]:
    """The identity's `data` and `folders`, by split.

    Where rows are made by code, from what cannot be seen, the files of `--data` count as a folder that it reads.
    """
    workload, digests, folders, all_seen = run.workload, {}, {}, True
    for split, feed in run.feeds.items():
        if getattr(workload, split) is None:  # It is held back from the validation rows.
            continue
        content = _Content()
        content.add_source(feed.source, [workload.transform, feed.collate])
        if is_data_loader(getattr(workload, split)):
            content.add_order(feed)
        digests[split] = content.digest()
        all_seen &= content.holds_rows
        for name, places in content.places.items():
            folders[f"{split}'s {name}"] = " ".join(map(_tree_digest, places))
    if workload.periods:  # A checkpoint has the digests of the period that it is in.
        digests["the periods' names"] = digest(list(workload.periods), 16)
    if run.spec.data and not all_seen:
        folders["--data"] = _tree_digest(run.spec.data)
    return {"data": digests, "folders": folders}


class _Content:
    """Adds up what a source holds. No row of a `Dataset` is asked for, since that could change it."""

    def __init__(self) -> None:
        self.holds_rows = False  # Whether any arrays or files were found
        # By the attribute or variable that names them, the files and folders from which code reads what it will.
        self.places: dict[str, list[str]] = defaultdict(list)
        self._digest = hashlib.sha256()
        self._files: list[str] = []
        self._seen: dict[int, object] = {}
        self._reading: Callable[..., _Reading] = cache(_reading)
        self._is_users_class: Callable[..., bool] = cache(_is_users_class)
        self._is_in_row = False

    def digest(self) -> str:
        self._note(files_digest([Path(file) for file in dict.fromkeys(self._files)]))
        return self._digest.hexdigest()[:16]

    def add_source(self, source: Source, makers: list[Any]) -> None:
        self._note(len(source))
        if isinstance(source, Parquet):
            self._note([source.files.schema.names, [file.partition for file in source.files.files], source.fill_nulls])
            self._files += [str(file.path) for file in source.files.files if not file.source]
            if source.files.has_objects:  # They go by their versions, so as not to be read an extra time.
                self._note([file.stamp for file in source.files.files if file.source])
            self.holds_rows = True
        elif isinstance(source, Arrays):
            for name in sorted(source.columns, key=str):
                self._note(name)
                self._add(source.columns[name], folders=[], are_paths=any(makers))
        elif isinstance(source, Items):
            self._add_dataset(source.dataset)
        elif isinstance(source, Stream):
            self._note(source.fingerprint())
            self._add_attributes(source.dataset, ("__iter__", "__len__"), folders=[])
        else:
            self._note(source.fingerprint())
        for maker in makers:
            self._add_captured(maker)

    def add_order(self, feed: Feed) -> None:
        """What a `DataLoader` adds to its dataset. A sampler goes by the rows that it draws in one epoch."""
        self._note([feed.shuffle and feed.training, feed.drop_last])
        if feed.sampler:
            self._add(feed.sampler.rows_at(Span(0, 0, feed.drawn), feed.drawn, 0), folders=[])

    def _note(self, value: object) -> None:
        self._digest.update(repr(value).encode(errors="backslashreplace"))

    def _add(self, value: Any, folders: list[str], are_paths: bool = True) -> None:
        """Adds a value by its type. Text that names a file, by itself or within `folders`, stands for its content."""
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
            self._add_each(value, folders, are_paths)
        elif isinstance(value, Mapping):
            self._add_each([*value.keys(), *value.values()], folders, are_paths)
        elif hasattr(type(value), "to_numpy"):  # a data frame, or a column of one
            columns = [value[name] for name in value.columns] if hasattr(type(value), "columns") else [value]
            self._add([column.to_numpy() for column in columns], folders, are_paths)
        elif hasattr(type(value), "tocoo"):  # SciPy's sparse matrices
            matrix = value.tocoo()
            self._add([matrix.row, matrix.col, matrix.data], folders)
        elif type(value).__module__.startswith("h5py") and hasattr(value, "shape"):
            self._add([value.name, value.file.filename], folders)
        elif type(value).__module__.startswith("PIL") and hasattr(value, "getbands"):
            self._add(getattr(value, "filename", "") or np.asarray(value), folders)
        elif isinstance(value, FunctionType):
            self._add_captured(value)
        elif all(hasattr(type(value), name) for name in _ROW_READERS):
            self._add_dataset(value)
        elif self._is_users_class(type(value)) and not self._is_in_row:  # Rows may point to each other.
            self._add_row(value, folders)

    def _add_row(self, row: Any, folders: list[str]) -> None:
        """An object that stands for a row: its attributes, but for those that its methods change."""
        slots = getattr(row, "__slots__", ())
        attributes = getattr(row, "__dict__", None) or {name: getattr(row, name, None) for name in slots}
        changed = self._reading(type(row), tuple(vars(type(row)))).changed
        self._is_in_row = True
        self._add_each([each for name, each in attributes.items() if name not in changed], folders, are_paths=True)
        self._is_in_row = False

    def _add_each(self, values: Sequence[Any], folders: list[str], are_paths: bool) -> None:
        if set(map(type, values)) <= {int, float, bool, NoneType}:  # Lists of tokens can be very long.
            self._note(list(values))
            return
        for each in values:
            self._add(each, folders, are_paths)

    def _add_text(self, text: str, folders: list[str]) -> None:
        if file := _file_named(text, folders):
            self._files.append(file)
            self._note(len(self._files))
            self.holds_rows = True
        elif not _ABSOLUTE.match(text):
            self._note(text)
        elif not os.path.isdir(text):  # noqa: PTH112
            self._note(text.rpartition(os.sep)[2])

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
        if (mapped := _mapping_of(array)) is not None:  # The digest of a file is remembered.
            self._note([mapped.offset + array.ctypes.data - mapped.ctypes.data, array.strides])
            return self._add(mapped.filename, folders=[])
        array = np.atleast_1d(array)
        rows = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
        for start in range(0, len(array), rows):
            self._digest.update(array[start : start + rows].tobytes())
        return None

    def _add_arrow(self, value: Any) -> None:
        self.holds_rows = True
        table = value if isinstance(value, pa.Table) else pa.table({"values": value})
        for column in table.flatten().columns:
            if len(column) and isinstance(first := column[0].as_py(), str) and _file_named(first, []):
                self._add(column.to_pylist(), folders=[])
                continue
            for start in range(0, len(column), _ARROW_ROWS):
                values = pa.concat_arrays(column.slice(start, _ARROW_ROWS).chunks)
                self._digest.update(pa.record_batch({"values": values}).serialize())

    def _add_dataset(self, dataset: Any) -> None:
        """What its reading of a row looks at: attributes, and arrays around its class. It may say so itself instead."""
        if id(dataset) in self._seen:
            return None
        self._seen[id(dataset)] = dataset
        if callable(getattr(type(dataset), "fingerprint", None)):
            return self._note(dataset.fingerprint())
        if isinstance(dataset, list | tuple | np.ndarray | torch.Tensor):
            return self._add(dataset, folders=[])
        return self._add_attributes(dataset, _ROW_READERS, folders=[])

    def _add_attributes(self, owner: Any, used: tuple[str, ...], folders: list[str]) -> None:
        """The attributes that are `used`, or that methods which are used read, unless those change them."""
        reading = self._reading(type(owner), used)
        held = getattr(owner, "__dict__", {})
        attributes = {name: each for name, each in held.items() if name not in reading.changed}
        read = {name: attributes[name] for name in sorted(attributes.keys() & reading.names)}
        folders = [*folders, *(os.fspath(each) for each in attributes.values() if _is_folder(each))]
        files_before = len(self._files)
        for value in read.values():
            if self._is_users_class(type(value)):
                self._add_helper(value, reading, folders)
            elif not (isinstance(value, bool) or _is_path(value)):  # A switch says how to read the rows.
                self._add(value, folders)
        for method in reading.methods:
            self._add_captured(method)
        if not any(map(writes_files, reading.methods)):  # Otherwise a path may well be its cache or its log.
            for name, path in read.items():
                if _is_path(path) and not (_is_folder(path) and len(self._files) > files_before):
                    self._add_place(name, os.fspath(path), folders)

    def _add_helper(self, helper: Any, by: "_Reading", folders: list[str]) -> None:
        """Of an object that a `Dataset` holds, such as a store or its settings, only what the `Dataset` uses."""
        if id(helper) not in self._seen:
            self._seen[id(helper)] = helper
            self._add_attributes(helper, tuple(name for name in by.names if name not in by.changed), folders)

    def _add_place(self, name: str, path: str, folders: list[str]) -> None:
        file = _file_named(path, folders)
        self.holds_rows |= bool(file)
        if file or _holds_only_data(path):
            self.places[name].append(file or path)

    def _add_captured(self, function: Any) -> None:
        """The arrays and the files that one of the user's functions takes from around it, but no folder of code."""
        if not isinstance(function, FunctionType) or not is_users(function) or id(function) in self._seen:
            return
        self._seen[id(function)] = function
        for name, value in captured(function).items():
            if isinstance(value, np.ndarray | torch.Tensor | pa.Table | FunctionType):
                self._add(value, folders=[])
            elif isinstance(value, Path) and not (writes_files(function) or any(value.glob("*.py"))):
                self._add_place(name, str(value), folders=[])


class _Reading(NamedTuple):
    methods: list[FunctionType]
    names: tuple[str, ...]  # that they use
    changed: set[str]  # attributes


def _reading(kind: type, used: tuple[str, ...]) -> _Reading:
    """The methods and properties of a class that are used, with those that they name."""
    methods: list[FunctionType] = []
    names, changed = list(used), set()
    for name in names:  # It grows meanwhile.
        for owner in kind.__mro__:
            member = vars(owner).get(name)
            if (function := function_of(member)) and name not in ("__init__", "__post_init__"):
                methods.append(function)
                names += [each for each in names_in(function.__code__) if each not in names]
                changed |= {each[1:] for each in changed_by(function) if each.startswith(".")}
            if isinstance(member, cached_property):
                changed.add(name)
    return _Reading(methods, tuple(names), changed)


def _is_users_class(kind: type) -> bool:
    """Whether it is a record or a helper of the user's, and neither a transform nor a `Dataset`."""
    if issubclass(kind, Callable | Enum) or hasattr(kind, "__getitem__"):  # type: ignore[arg-type]
        return False
    initializer = function_of(inspect.getattr_static(kind, "__init__"))
    return is_dataclass(kind) or bool(initializer and is_users(initializer))


def _mapping_of(array: Any) -> Any:
    """The read-only `numpy.memmap` that an array is a view of, if any."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_mapped = isinstance(array, np.memmap) and array.mode == "r" and array.filename
    return array if is_mapped and Path(array.filename).is_file() else None


def _file_named(text: str, folders: list[str]) -> str | None:
    if len(text) >= _LONGEST_PATH or not _PATH_LIKE.search(text):
        return None
    return next(filter(os.path.isfile, [text, *(os.path.join(each, text) for each in folders)]), None)  # noqa: PTH118


def _is_path(value: Any) -> bool:
    is_text_of_a_path = isinstance(value, str) and bool(_PATH_LIKE.search(value) or _is_folder(value))
    return is_text_of_a_path or isinstance(value, os.PathLike)


def _is_folder(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isdir(value)  # noqa: PTH112


def _holds_only_data(path: str) -> bool:
    """Whether it is a folder, but not the working one or one above, which hold much else."""
    return _is_folder(path) and not Path.cwd().is_relative_to(Path(path).resolve())


def _tree_digest(data: str) -> str:
    """Of the files that a path or a pattern names, with their names within a folder."""
    if address := address_of(data):
        below = len(root_of(address).parts)
        return digest([(each.address.parts[below:], each.size, each.changed_ns) for each in objects_at(address)], 16)
    places = [data] if Path(data).exists() else sorted(glob.glob(data, recursive=True))  # noqa: PTH207
    found = [pair for place in places for pair in _files_in(Path(place), "")]
    names, files = [name for name, _ in found], [file for _, file in found]
    return digest((names, files_digest(files)), 16)


def _files_in(path: Path, name: str) -> Iterator[tuple[str, Path]]:
    """Each file of data with its name. Hidden files, code, locks, logs and the folders of runs are left out."""
    if path.is_file():
        yield name, path
    elif path.is_dir() and not RunFolder(path).spec.exists():
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith((".", "__pycache__")) and not entry.name.endswith(_NOT_DATA):
                yield from _files_in(entry, f"{name}/{entry.name}")
