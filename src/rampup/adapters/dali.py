"""A DALI pipeline as a transform: rampup says which rows, and DALI decodes and augments them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from rampup.errors import InputError, unknown
from rampup.extras import require
from rampup.loader.randomness import RowRandom
from rampup.world import World

_GIVEN_BY_NAME = ("device", "training")


class Dali:
    """A `transform` from a function that builds a DALI graph, as one under `pipeline_def` would.

    In place of a reader, its parameters name the columns that it takes. Two names are special: `device` is
    "mixed" where there is a GPU and otherwise "cpu", as decoders want it, and `training` is False in evaluation. It
    returns a dict of the columns that it makes. They replace those that it took, and all others pass through.

        def augment(image, device):
            decoded = fn.decoders.image(image, device=device)
            return {"image": fn.resize(decoded, size=(224, 224))}

        transform=rampup.Dali(augment)
    """

    def __init__(self, graph: Callable[..., Mapping[str, Any]], threads: int | None = None) -> None:
        self._dali, self._graph, self._threads = require("nvidia.dali"), graph, threads
        self._parameters = list(inspect.signature(graph).parameters)
        self._columns = [name for name in self._parameters if name not in _GIVEN_BY_NAME]
        self._built: dict[bool, tuple[Any, list[str]]] = {}

    def __call__(self, batch: Mapping[str, Any], rng: RowRandom, training: bool) -> dict[str, Any]:
        for name in self._columns:
            if name not in batch:
                raise unknown("column for the DALI pipeline", name, batch)
        inputs = {name: _samples(batch[name]) for name in self._columns}
        rows = len(inputs[self._columns[0]])
        if training not in self._built or self._built[training][0].max_batch_size < rows:
            self._built[training] = self._build(rows, training, int(rng.integers(2**31)[0]))
        pipeline, names = self._built[training]
        made = {name: _tensor(name, each) for name, each in zip(names, pipeline.run(**inputs), strict=True)}
        return {name: column for name, column in batch.items() if name not in inputs} | made

    def _build(self, rows: int, training: bool, seed: int) -> tuple[Any, list[str]]:
        world, gpus = World.launched(), torch.cuda.device_count()
        pipeline = self._dali.Pipeline(
            rows,
            self._threads or world.cores,
            world.local_rank % gpus if gpus else None,
            (seed + world.rank) % 2**31,
            prefetch_queue_depth=1,  # The feed reads ahead, and gives it one batch at a time.
        )
        given = {"device": "mixed" if gpus else "cpu", "training": training}
        with pipeline:
            source = self._dali.fn.external_source
            arguments = {name: given[name] if name in given else source(name=name) for name in self._parameters}
            outputs = self._graph(**arguments)
            if not isinstance(outputs, Mapping):
                raise InputError('The DALI function must return its columns by name, as in {"image": decoded}.')
            pipeline.set_outputs(*outputs.values())
        return pipeline, list(outputs)


def _samples(column: Any) -> list[Any]:
    return [np.frombuffer(row, np.uint8) if isinstance(row, bytes) else np.asarray(row, order="C") for row in column]


def _tensor(name: str, output: Any) -> Any:
    """A copy, since DALI reuses its buffers. What is on a GPU stays there."""
    if len({tuple(shape) for shape in output.shape()}) > 1:
        raise InputError(
            f"The rows of {name!r} that DALI made differ in shape. Resize, crop or pad them in the pipeline."
        )
    if not type(output).__name__.endswith("GPU"):
        return np.stack([np.asarray(sample) for sample in output])
    copy = from_dlpack(output.as_tensor()).clone()
    torch.cuda.current_stream(copy.device).synchronize()  # Another stream will read it.
    return copy
